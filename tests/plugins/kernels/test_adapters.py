import pytest
import torch

from lmkiln.artifacts.adapter_slots import tiles_of
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.plans import NO_ADAPTER
from lmkiln.compiler.ir import ops
from lmkiln.plugins.ops.adapters import LowRankShape, adapted_gemm, low_rank_update
from lmkiln.plugins.ops.gemm import choose_config
from lmkiln.plugins.ops.gemm_configs import GemmShape
from tests.plugins.kernels.bench import everywhere, on_gpu, reference
from tests.plugins.kernels.test_gemm import make_problem

# Each sequence's slot and rows: one alone, none with an adapter, and a mix whose tiles are full, ragged and scattered.
STEPS = [[(1, 1)], [(NO_ADAPTER, 3)], [(2, 1), (NO_ADAPTER, 2), (0, 19), (2, 1), (1, 1), (0, 13)]]


def pools(bench, shape):
    a = bench.random(3, len(shape.widths) * shape.rank, shape.k, scale=shape.k**-0.5)
    return a, bench.random(3, sum(shape.widths), shape.rank, scale=shape.rank**-0.5)


def tiles(bench, step):
    """With the blank ones that pad a step, if it has any adapter."""
    found = torch.from_numpy(tiles_of(step))
    return torch.cat([found, found[-1:].repeat(2 * (len(found) > 1), 1)]).to(bench.device)


def check_update(bench, shape, steps):
    run, factors = bench.load(low_rank_update(bench.kernels, shape)), pools(bench, shape)
    for step in steps:
        rows = sum(count for _, count in step)
        inputs = bench.random(rows, sum(shape.widths)), bench.random(rows, shape.k), *factors, tiles(bench, step)
        bench.assert_close(run(*inputs), reference(ops.LowRankUpdate(shape.widths), *inputs))


def check_gemm(bench, linear, widths, steps, limits):
    shape, (stored, laid_out) = LowRankShape(widths, linear.k, 16), make_problem(bench, linear)
    configs = {limit: choose_config(bench.kernels.architecture, linear, limit) for limit in limits}
    run, factors = bench.load(adapted_gemm(bench.kernels, linear, shape, configs)), pools(bench, shape)
    plain, glu = ops.Linear(linear.format, linear.activations), linear.gate and ops.GLU(linear.gate)
    bench.tolerance *= 3 if glu else 1  # gates and ups are rounded before their product
    for step in steps:
        x, adapters = bench.random(sum(count for _, count in step), linear.k), (*factors, tiles(bench, step))
        expected = reference(ops.AdaptedLinear(plain, ops.LowRankUpdate(widths), glu), x, *stored, *adapters)
        bench.assert_close(run(x, *laid_out, *adapters), expected)


@everywhere
def test_modules_that_end_within_a_warps_columns_and_inputs_that_end_within_a_split(bench):
    check_update(bench, LowRankShape((296, 8, 24), k=1064, rank=32), STEPS)


@everywhere
def test_a_gate_waits_for_the_update(bench):
    check_gemm(bench, GemmShape(2 * 264, 128, Int4(64), biased=True, gate="silu"), (264, 264), STEPS, [None])


REAL = {
    "qkv": (GemmShape(6144, 4096, Int4(128)), (4096, 1024, 1024)),
    "gate_up": (GemmShape(28672, 4096, Int4(128), gate="silu"), (14336, 14336)),
    "fused_gate_up": (GemmShape(16384, 3072, Int8(), "int8", gate="silu"), (16384,)),
    "down": (GemmShape(4096, 14336, Int4(128)), (4096,)),
}


@on_gpu
@pytest.mark.parametrize("name", REAL)
def test_real_sizes(bench, name):
    decode, prefill = [(index % 4 - 1, 1) for index in range(16)], [(0, 1), (1, 700), (NO_ADAPTER, 130), (2, 1200)]
    check_gemm(bench, *REAL[name], [*STEPS[:2], decode, prefill], [16, None])
