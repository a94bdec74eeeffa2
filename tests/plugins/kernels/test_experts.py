import pytest
import torch

from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.formats.base import Float
from lmkiln.artifacts.formats.fp8 import Fp8Block
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.formats.int8_groups import Int8Groups
from lmkiln.artifacts.formats.mxfp4 import Mxfp4
from lmkiln.artifacts.formats.nvfp4 import Nvfp4
from lmkiln.artifacts.mixture_probes import by_expert
from lmkiln.compiler.ir import ops
from lmkiln.plugins.ops.experts import ExpertsShape, RouterShape, experts, route
from lmkiln.plugins.ops.gemm_configs import GemmShape
from tests.plugins.kernels.bench import EMULATED, ON_GPU, on_gpu, reference
from tests.plugins.kernels.test_gemm import random_parts
from tests.support.devices import EMULATED_AMPERE, EMULATED_HOPPER, EMULATED_VOLTA

ROUTERS = {
    "qwen": (70, ops.Route(8, normalise=False)),
    "biased": (5, ops.Route(2, biased=True, rescaled=True)),
    "glm": (48, ops.Route(6, "sigmoid", scale=2.5, corrected=True, groups=4, top_groups=2)),
    "one gate": (1, ops.Route(1, "sigmoid", normalise=False)),
}


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED[0]])
def test_route(bench, card, router):
    """Small whole numbers make the logits exact, so there are many ties, and each must fall as the reference's does."""
    (count, op), width = ROUTERS[router], 264
    run = bench.load(route(bench.kernels, RouterShape(width, count, **vars(op))))
    weight = bench.random(count, width).round() / 8
    biases = [(bench.random(count) * 4).round().float() / 16 + 1 / 32] * (op.biased + op.corrected + op.rescaled)
    for rows in (1, 16, 21) if card.kind == "emulated" else (1, 16, 21, 2048):
        x = bench.random(rows, width).round() * (bench.random(rows, width) > 1)
        choices, weights = run(x, weight, *biases)
        expected_choices, expected_weights = reference(op, x, weight, *biases)
        if op.ranks_by_logits:
            assert torch.equal(choices.view(torch.int32), expected_choices)
            bench.assert_close([weights], [expected_weights])
        else:  # sums of sigmoids that tie on paper need not do so in floats
            clear = (
                (
                    op.with_near_ties_flipped(1e-3, x.float(), weight.float(), *biases)[0].sort().values
                    == expected_choices.sort().values
                )
                .all(1)
                .cpu()
            )
            assert clear.float().mean() > 0.5
            actual, expected = (
                by_expert(choices.view(torch.int32), weights, count),
                by_expert(expected_choices, expected_weights, count),
            )
            bench.assert_close([actual[clear]], [expected[clear]])


def check_experts(bench, linear, sizes, row_counts, biased=False, permuted=False, first=None):
    """`sizes` are the experts on this rank, the choices, the hidden size and an expert's width."""
    if linear.activations == "fp8" and not bench.kernels.architecture.has_fp8:
        pytest.skip("needs FP8 tensor cores")
    count, top_k, hidden, width = sizes
    kind = linear.format, linear.activations, biased
    shape = ExpertsShape(
        count,
        top_k,
        GemmShape(2 * width, hidden, *kind, "silu"),
        GemmShape(hidden, width, *kind),
        permuted,
        first is not None,
    )
    stored, laid_out = [], []
    for one in shape.linears.values():
        if linear.quantised:
            parts = [x.to(bench.device) for x in random_parts(bench, GemmShape(count * one.n, one.k, *kind))]
        else:
            parts = [bench.random(count * one.n, one.k, scale=one.k**-0.5)]
        stored.append(parts + [bench.random(count * one.n)] * biased)
        named = dict(zip((*linear.format.part_names, "bias"), stored[-1], strict=False))
        laid_out += [
            LAYOUTS[name](bench.dtype, *map(named.get, parts)).contiguous() for name, parts in one.layouts.values()
        ]
    orders = [bench.integers([torch.randperm(hidden).tolist() for _ in range(count)])] * permuted
    offset = [] if first is None else [bench.integers([first])]

    op = ops.Experts(count, linear, linear, biased=biased, permuted=permuted)
    limits = sorted({next(limit for limit in (1, 4, 16, 64, 256, 2048) if rows <= limit) for rows in row_counts})
    run, total = bench.load(experts(bench.kernels, shape, limits)), count + 2 * (first or 0)
    for rows in row_counts:
        spread = torch.rand(rows, total).argsort(1)[:, :top_k]
        all_on_the_same = spread[:1].expand(rows, -1)  # which leaves the other experts with no tokens
        for choices in (bench.integers(each.tolist()) for each in (spread, all_on_the_same)):
            x, weights = bench.random(rows, hidden), bench.random(rows, top_k)
            [out], [again] = (run(x, choices, weights, *laid_out, *orders, *offset) for _ in range(2))
            assert torch.equal(out, again), "the result depends on timing"
            inputs = (x, choices, weights, *stored[0], *orders, *stored[1], *offset)
            [expected] = reference(op, *inputs)
            if linear.rounds_activations:  # a hidden value on the edge between two codes may go either way
                assert ((out - expected).norm(dim=1) <= 0.05 * expected.norm(dim=1)).all()
            else:
                held = expected.any(1)
                assert not out[~held].any()
                bench.assert_close([out[held]] * int(held.any()), [expected[held]] * int(held.any()))


W4A16, W8A8, FP8 = ops.Linear(Int4(32)), ops.Linear(Int8(), "int8"), ops.Linear(Fp8Block(), "fp8")
RAGGED = (5, 2, 160, 96)


@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED_HOPPER.param("float16")])
def test_four_bit_experts_in_fixed_point_and_in_tiles(bench):
    check_experts(bench, ops.Linear(Int4(128)), (5, 2, 256, 128), [1, 3, 15, 70], biased=True)


@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED_AMPERE.param("bfloat16")])
def test_float_experts_dealt_to_a_middle_rank(bench):
    check_experts(bench, ops.Linear(), (3, 3, 144, 40), [4, 50], first=2)


@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED_VOLTA.param("float16")])
def test_act_order_experts(bench):
    check_experts(bench, W4A16, RAGGED, [40], permuted=True)


@pytest.mark.parametrize("linear", [W8A8, FP8], ids=["int8", "fp8"])
@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED_HOPPER.param("float16")])
def test_eight_bit_activations(bench, linear):
    check_experts(bench, linear, RAGGED, [5, 13], biased=True)


@pytest.mark.parametrize(("format", "rows"), [(Nvfp4(), 3), (Mxfp4(), 13), (Int8Groups(32), 3)], ids=str)
@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED_HOPPER.param("float16")])
def test_fp4_and_8_bit_groups(bench, format, rows):
    check_experts(bench, ops.Linear(format), RAGGED, [rows], biased=True)


@on_gpu
@pytest.mark.parametrize(
    ("linear", "sizes"),
    [
        (ops.Linear(Int4(128)), (128, 8, 2048, 768)),
        (ops.Linear(Int4(64)), (32, 4, 2880, 704)),
        (ops.Linear(Float()), (32, 8, 1024, 512)),
        (ops.Linear(Fp8Block()), (8, 2, 4096, 1792)),
        (ops.Linear(Nvfp4()), (128, 8, 2048, 768)),
        (ops.Linear(Mxfp4()), (32, 4, 2880, 704)),
        (ops.Linear(Int8Groups(128)), (8, 2, 4096, 1792)),
        (FP8, (160, 8, 1024, 384)),
        (W8A8, (1, 1, 2048, 5632)),
    ],
    ids=str,
)
def test_real_sizes(bench, linear, sizes):
    check_experts(bench, linear, sizes, [1, 4, 5, 17, 65, 257, 2048])
