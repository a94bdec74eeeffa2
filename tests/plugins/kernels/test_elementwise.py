import pytest
import torch

from lmkiln.compiler.ir import ops
from lmkiln.plugins.ops import elementwise
from tests.plugins.kernels.bench import everywhere, reference


@everywhere
@pytest.mark.parametrize("width", [8, 2312])
def test_row_kernels(bench, width):
    x, y, gain, wide = bench.random(5, width), bench.random(5, width), bench.random(width), bench.random(5, 2 * width)
    order = bench.integers(torch.randperm(2 * width)[:width].tolist())
    for routine, op, inputs in [
        (elementwise.gather(bench.kernels, width), ops.Gather(), [x, bench.integers([4, 0, 4])]),
        (elementwise.permute(bench.kernels, 2 * width, width), ops.Permute(), [wide, order]),
        (elementwise.concat(bench.kernels, [width, 2 * width, width]), ops.Concat(), [x, wide, y]),
        (elementwise.glu(bench.kernels, width, "silu"), ops.GLU("silu"), [wide]),
        (elementwise.glu(bench.kernels, width, "gelu_tanh"), ops.GLU("gelu_tanh"), [wide]),
        (elementwise.glu(bench.kernels, width, "silu", limit=0.7), ops.GLU("silu", 0.7), [wide]),
        (elementwise.gate(bench.kernels, width, "gelu_tanh"), ops.Gate("gelu_tanh"), [x, y]),
        (elementwise.columns(bench.kernels, 2 * width, 8, 8 + width), ops.LayerInput(8, 8 + width), [wide]),
        (elementwise.soft_cap(bench.kernels, width - 1, 0.7), ops.SoftCap(0.7), [x[:, 1:].contiguous()]),
        (elementwise.learnt_scale(bench.kernels, width), ops.LearntScale(), [x, bench.random(1).float()]),
        (elementwise.rms_norm(bench.kernels, 2 * width, 0.5, add=False, runs=2), ops.RMSNorm(0.5), [wide, gain]),
        (elementwise.scale_add(bench.kernels, width, 12.0, add=False), ops.Scale(12.0), [x]),
        (elementwise.scale_add(bench.kernels, width, 0.22, add=True), ops.Add(0.22), [x, y]),
        (elementwise.rms_norm(bench.kernels, width, 0.5, add=False), ops.RMSNorm(0.5), [x, gain]),
        (
            elementwise.rms_norm(bench.kernels, width, 1e-6, add=True, scale=0.5),
            ops.AddRMSNorm(1e-6, 0.5),
            [x, y, gain],
        ),
    ]:
        bench.assert_close(bench.load(routine)(*inputs), reference(op, *inputs))


@everywhere
def test_a_shard_gives_zeros_for_the_rows_of_other_ranks(bench):
    table = bench.random(3, 24)
    [out] = bench.load(elementwise.gather_shard(bench.kernels, 24, 3))(
        table, bench.integers([6, 7, 9, 10]), bench.integers([7])
    )
    assert torch.equal(out, torch.stack([0 * table[0], table[0], table[2], 0 * table[0]]))
