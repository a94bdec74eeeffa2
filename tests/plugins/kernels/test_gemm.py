import pytest
import torch

from lmkiln.artifacts.formats.int4 import Int4Weight
from lmkiln.artifacts.formats.int8 import Int8Weight
from lmkiln.compiler.ir import fused, ops
from lmkiln.plugins.layouts import LAYOUTS
from lmkiln.plugins.ops.gemm import gemm
from lmkiln.plugins.ops.gemm_configs import GemmShape, MmaConfig, WgmmaConfig
from tests.plugins.kernels.bench import everywhere, on_gpu, reference
from tests.support.devices import EMULATED_HOPPER, GPU


def w4a16_problem(bench, shape):
    groups = (shape.n, shape.k // shape.group_size)
    weight = Int4Weight(
        torch.randint(256, (shape.n, shape.k // 2), dtype=torch.uint8).to(bench.device),
        # Scales of four bits make every weight exact in 16, which leaves only the output's own rounding.
        (torch.randint(5, 16, groups) * 2.0 ** -(6 + shape.k.bit_length() // 2)).to(bench.device, bench.dtype),
        torch.randint(16, groups, dtype=torch.uint8).to(bench.device),
    )
    op = (fused.W4A16SwiGLU if shape.gated else ops.W4A16Linear)(shape.group_size)
    return op, weight, [LAYOUTS["w4_records" + "_gated" * shape.gated](bench.dtype, *weight)]


def w8a8_problem(bench, shape):
    weight = Int8Weight(
        torch.randint(-128, 128, (shape.n, shape.k), dtype=torch.int8).to(bench.device),
        ((0.5 + torch.rand(shape.n)) / 74 / shape.k**0.5).to(bench.device),
    )
    layouts = [LAYOUTS[name + "_gated" * shape.gated] for name in ("w8_records", "w8_scales")]
    laid_out = [layout(bench.dtype, part) for layout, part in zip(layouts, weight, strict=True)]
    return (fused.W8A8SwiGLU if shape.gated else ops.W8A8Linear)(), weight, laid_out


def check_gemm(bench, shape, row_counts, configs=None):
    bench.tolerance /= 3
    op, weight, laid_out = (w8a8_problem if shape.int8 else w4a16_problem)(bench, shape)
    bias = [bench.random(shape.n)] if shape.biased else []
    laid_out += [LAYOUTS["interleaved" if shape.gated else "dense"](bench.dtype, x) for x in bias]
    laid_out = [x.contiguous() for x in laid_out]
    run = bench.load(gemm(bench.kernels, shape, configs))
    for count in row_counts:
        x = bench.random(count, shape.k)
        if shape.int8:  # with a step of 2^-4, no code depends on how a device rounds a division
            x[:, count % shape.k] = -127 / 16
            x *= 2.0 ** -torch.randint(3, (count, 1)).to(x)
        [first], [second] = run(x, *laid_out), run(x, *laid_out)
        bench.assert_close([first], reference(op, x, *weight, *bias))
        assert torch.equal(first, second), "the result depends on timing"


@everywhere
@pytest.mark.parametrize("shape", [GemmShape(43, 1120, 32, biased=True), GemmShape(40, 1128, None, True)], ids=str)
def test_ragged_features_and_depth(bench, card, shape):
    few = card.kind == "emulated" and (shape.int8 or card.arch == "sm_70")
    check_gemm(bench, shape, [1, 9, 17, 129] if few else [1, 3, 7, 9, 17, 33, 65, 129, 257, 513])


@on_gpu
@pytest.mark.parametrize(
    "shape",
    [
        GemmShape(16, 32, 32),
        GemmShape(960, 576, 64),
        GemmShape(4096, 14336, 128),
        GemmShape(28672, 1024, 128, gated=True),
        GemmShape(9728, 896, 128, biased=True, gated=True),
        GemmShape(960, 576, None),
        GemmShape(4096, 14336, None),
        GemmShape(9728, 896, None, biased=True, gated=True),
    ],
    ids=str,
)
def test_every_row_count(bench, shape):
    check_gemm(bench, shape, [1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 2047])


@pytest.mark.parametrize(("card", "dtype"), [GPU.param("float16"), EMULATED_HOPPER.param("float16")])
@pytest.mark.parametrize(
    "config",
    [
        MmaConfig(rows=2, tiles=3, team_warps=1, teams=3, stages=1),
        MmaConfig(rows=16, tiles=1, team_warps=3, teams=2, split_k=3, stages=2),
        MmaConfig(rows=32, tiles=2, team_warps=2, teams=1, stages=3),
        WgmmaConfig(rows=8, tiles=1, warpgroups=1, stages=2),
        WgmmaConfig(rows=24, tiles=2, warpgroups=2, split_k=3, stages=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("group_size", [64, None])
def test_short_pipelines_and_uneven_splits(bench, config, group_size):
    if isinstance(config, WgmmaConfig) and not bench.kernels.architecture.has_wgmma:
        pytest.skip("needs Hopper")
    check_gemm(bench, GemmShape(272, 1344, group_size, biased=True, gated=True), [1, 35], {40: config})


@pytest.mark.parametrize(("card", "dtype"), [GPU.param("float16"), EMULATED_HOPPER.param("float16")])
@pytest.mark.parametrize("group_size", [128, None])
def test_tall_patches(bench, group_size):
    """The rules choose them only for layers too wide to emulate."""
    if not bench.kernels.architecture.has_wgmma:
        pytest.skip("needs Hopper")
    config = WgmmaConfig(rows=256, tiles=1, warpgroups=2, stages=3)
    check_gemm(bench, GemmShape(144, 512, group_size, gated=True), [129, 256], {256: config})


@pytest.mark.parametrize(("card", "dtype"), [GPU.param("bfloat16"), EMULATED_HOPPER.param("float16")])
def test_w8a8_keeps_zeros_and_does_not_hide_a_nan(bench):
    shape = GemmShape(16, 64, None)
    x = bench.random(3, 64)
    x[0], x[1, 5] = 0, torch.nan
    [out] = bench.load(gemm(bench.kernels, shape))(x, *w8a8_problem(bench, shape)[2])
    assert [not out[0].any(), out[1].isnan().all(), out[2].isfinite().all()] == [True] * 3
