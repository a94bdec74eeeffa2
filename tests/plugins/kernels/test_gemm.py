import pytest
import torch

from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.formats.fp8 import Fp8, Fp8Block
from lmkiln.artifacts.formats.fp8_channel import Fp8Channel
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.formats.int8_groups import Int8Groups
from lmkiln.artifacts.formats.mxfp4 import Mxfp4
from lmkiln.artifacts.formats.nvfp4 import Nvfp4
from lmkiln.artifacts.programs.cuda import ROWS
from lmkiln.compiler.ir import ops
from lmkiln.plugins.ops.gemm import choose_config, gemm, row_limits, with_fastest_instructions
from lmkiln.plugins.ops.gemm_configs import WEIGHT_ONLY_ROWS, GemmShape, MmaConfig, WgmmaConfig
from tests.plugins.kernels.bench import EMULATED, ON_GPU, everywhere, on_gpu, reference
from tests.support.devices import EMULATED_AMPERE, EMULATED_HOPPER, EMULATED_VOLTA, GPU

INT8 = {"format": Int8(), "activations": "int8"}
W4A8 = {"format": Int4(128), "activations": "int8"}
FP8_FORMATS = [Fp8Block(), Fp8Channel()]
FP8 = [{"format": format, "activations": "fp8"} for format in FP8_FORMATS]
WIDENED = [Nvfp4(), Mxfp4(), Int8Groups(32)]


def every_fp8_value(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)


def random_parts(bench, shape):
    n, k = shape.n, shape.k
    if isinstance(shape.format, Int8):
        return [torch.randint(-128, 128, (n, k), dtype=torch.int8), (0.5 + torch.rand(n)) / 74 / k**0.5]
    if isinstance(shape.format, Fp8):
        # Hopper sums FP8 products with some 14 bits, which hold those of small integers exactly.
        values = torch.randint(-3, 4, (n, k)) if shape.rounds_activations else every_fp8_value(n, k)
        scales = torch.randint(5, 16, shape.format.parts(n, k)["scales"].shape) / 2.0 ** (k.bit_length() // 2)
        return [values.to(torch.float8_e4m3fn).view(torch.uint8), scales / (16 if shape.rounds_activations else 1024)]
    groups = (n, k // shape.format.group_size)
    if isinstance(shape.format, Nvfp4 | Mxfp4):
        return shape.format.quantise(torch.randn(n, k) * (0.5 + torch.rand(n, 1)) / k**0.5)
    if isinstance(shape.format, Int8Groups):  # whose weights are exact in bfloat16 only under powers of two
        scales = (2.0 ** -(torch.randint(6, 9, groups) + k.bit_length() // 2)).to(bench.dtype)
        return [torch.randint(256, (n, k), dtype=torch.uint8), scales, torch.randint(256, groups, dtype=torch.uint8)]
    return [
        torch.randint(256, (n, k // 2), dtype=torch.uint8),
        # Scales of four bits make every weight exact in 16, which leaves only the output's own rounding.
        (torch.randint(5, 16, groups) * 2.0 ** -(6 + k.bit_length() // 2)).to(bench.dtype),
        torch.randint(16, groups, dtype=torch.uint8),
    ]


def make_problem(bench, shape):
    """The linear's operands after x, and those as the kernels take them."""
    stored = [part.to(bench.device) for part in random_parts(bench, shape)] + [bench.random(shape.n)] * shape.biased
    named = dict(zip((*shape.format.part_names, "bias"), stored, strict=False))
    laid_out = [LAYOUTS[layout](bench.dtype, *map(named.get, parts)) for layout, parts in shape.layouts.values()]
    return stored, [x.contiguous() for x in laid_out]


def op_of(shape):
    op = ops.Linear(shape.format, shape.activations)
    return ops.GatedLinear(op, ops.GLU(shape.gate, shape.gate_limit)) if shape.gate else op


def check_gemm(bench, shape, row_counts, configs=None):
    if shape.activations == "fp8" and not bench.kernels.architecture.has_fp8:
        pytest.skip("needs FP8 tensor cores")
    if shape.kernel.requantises and bench.kernels.architecture.is_volta:
        pytest.skip("needs int8 tensor cores")
    bench.tolerance /= 3
    stored, laid_out = make_problem(bench, shape)
    routine = gemm(bench.kernels, shape, configs)
    run = bench.load(routine)
    for count in row_counts:
        x = bench.random(count, shape.k)
        if shape.rounds_activations:  # with a step that is a power of two, no code depends on how a device divides
            x = (2 * x).round().clamp(-3, 3) / 2 if shape.activations == "fp8" else x
            x[:, count % shape.k] = -448 / 64 if shape.activations == "fp8" else -127 / 16
            x *= 2.0 ** -torch.randint(3, (count, 1)).to(x)
        [first], [second] = run(x, *laid_out), run(x, *laid_out)
        op = op_of(shape.for_rows(routine.variant_for({ROWS: count}).max_rows))
        bench.assert_close([first], reference(op, x, *stored))
        assert torch.equal(first, second), "the result depends on timing"


@everywhere
@pytest.mark.parametrize(
    "shape", [GemmShape(43, 1120, Int4(32), biased=True), GemmShape(40, 1128, Int8(), "int8", biased=True)], ids=str
)
def test_ragged_features_and_depth(bench, card, shape):
    few = card.kind == "emulated" and (shape.rounds_activations or card.arch == "sm_70")
    check_gemm(bench, shape, [1, 9, 17, 129] if few else [1, 3, 7, 9, 17, 33, 65, 129, 257, 513])


@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, *EMULATED[:2]])
def test_one_row_in_fixed_point_keeps_small_inputs_beside_large_ones_and_hides_no_nan(bench):
    """An identity weight shows what is left of each input."""
    shape, codes = GemmShape(384, 384, Int4(128)), torch.eye(384, dtype=torch.uint8) + 9
    configs = {1: choose_config(bench.kernels.architecture, shape, 1)}
    if not configs[1].fixed_point:
        pytest.skip("needs sm_80")
    parts = codes[:, ::2] | codes[:, 1::2] << 4, torch.ones(384, 3).to(bench.dtype), torch.full((384, 3), 9).byte()
    weights = LAYOUTS["w4_records"](bench.dtype, *parts).contiguous().to(bench.device)
    run = bench.load(gemm(bench.kernels, shape, configs))
    x = bench.random(3, 128) * torch.tensor([[1.0], [0.0], [2.0**-12]]).to(bench.device, bench.dtype)
    x[0, 77] = -1000
    [out], sizes = run(x.view(1, -1), weights), x.float().abs()
    allowed = 2**-18 * sizes.amax(1, keepdim=True) + torch.finfo(bench.dtype).eps * sizes
    assert ((out.view_as(x).float() - x.float()).abs() <= allowed).all()
    for bad in (torch.nan, torch.inf):
        x[1, 5] = bad
        assert not run(x.view(1, -1), weights)[0].isfinite().any()
    check_gemm(bench, GemmShape(43, 1152, Int4(128), biased=True), [1], configs)


@pytest.mark.parametrize(("format", "stages", "team_warps"), [(Nvfp4(), 1, 1), (Mxfp4(), 2, 2)], ids=str)
@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED_HOPPER.param("float16")])
def test_one_row_by_columns_survives_the_refill_of_its_stage(bench, format, stages, team_warps):
    """Each team goes round its ring twice or more, and one has no chunk in the last round."""
    outline = MmaConfig(rows=1, tiles=2, team_warps=team_warps, teams=3, stages=stages)
    shape = GemmShape(43, 13 * 128 + 32, format, biased=True)
    check_gemm(bench, shape, [1], {1: with_fastest_instructions(bench.kernels.architecture, shape, outline)})


@everywhere
def test_ragged_w4a8(bench, card):
    counts = [65, 129] if card.kind == "emulated" else [1, 9, 17, 33, 65, 129, 257, 513]
    check_gemm(bench, GemmShape(43, 1120, Int4(32), "int8", biased=True), counts)


@pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, EMULATED_AMPERE.param("bfloat16")])
def test_w4a8_rounds_each_weight_to_int8_but_only_in_steps_of_many_rows(bench):
    """An identity for x shows the weights themselves. Some importers give negative scales, or a zero point of 16."""
    if bench.kernels.architecture.is_volta:
        pytest.skip("needs int8 tensor cores")
    shape, eye = GemmShape(24, 128, Int4(32), "int8"), torch.eye(128).to(bench.device, bench.dtype)
    codes = torch.randint(256, (24, 64), dtype=torch.uint8)
    scales = (torch.randn(24, 4) * 2.0 ** torch.randint(-9, 3, (24, 1))).to(bench.dtype)
    zeros = torch.randint(17, (24, 4), dtype=torch.uint8)
    scales[0] = 0
    parts = {"codes": codes, "scales": scales, "zeros": zeros}
    laid_out = [LAYOUTS[layout](bench.dtype, *map(parts.get, names)) for layout, names in shape.layouts.values()]
    run, operands = bench.load(gemm(bench.kernels, shape)), [x.contiguous().to(bench.device) for x in laid_out]

    exact, steps = shape.format.dequantise(*parts.values()).T, laid_out[1][:24]
    few, many = (run(x, *operands)[0].float().cpu() for x in (eye[:WEIGHT_ONLY_ROWS], eye))
    assert torch.equal(few, exact[:WEIGHT_ONLY_ROWS].to(bench.dtype).float())
    levels = (many / steps).round()
    assert torch.equal(levels, (shape.format.as_multiplied("int8", *parts.values()).T / steps).round())
    assert (levels - exact / steps).abs().max() <= 0.5 + 127 * 2**-11  # a float16 ratio of the scales adds that


@everywhere
@pytest.mark.parametrize("activations", ["fp8", "float"])
@pytest.mark.parametrize("format", FP8_FORMATS, ids=str)
def test_ragged_fp8(bench, card, format, activations):
    counts = [1, 9, 33] if card.kind == "emulated" else [1, 3, 7, 9, 17, 33, 65, 129, 257, 513]
    check_gemm(bench, GemmShape(43, 1128, format, activations, biased=True), counts)


@pytest.mark.parametrize("format", WIDENED, ids=str)
@pytest.mark.parametrize(
    ("card", "dtype"), [*ON_GPU, EMULATED_HOPPER.param("bfloat16"), EMULATED_VOLTA.param("float16")]
)
def test_ragged_fp4_and_8_bit_groups(bench, card, format):
    """The depth is an odd number of groups."""
    on_the_emulator = [9] if card.arch == "sm_70" else [1, 33]
    counts = on_the_emulator if card.kind == "emulated" else [1, 3, 7, 9, 17, 33, 65, 129, 257, 513]
    check_gemm(bench, GemmShape(46, 384 + format.group_size, format, biased=True, gate="silu"), counts)


@pytest.mark.parametrize("format", WIDENED, ids=str)
@pytest.mark.parametrize(
    ("card", "dtype"), [*ON_GPU, EMULATED_HOPPER.param("float16"), EMULATED_AMPERE.param("bfloat16")]
)
def test_every_code_is_exact_under_every_scale(bench, format):
    """An identity for x shows the weights themselves. Each row has one of NVFP4's scales, or one zero point."""
    shape, byte = GemmShape(256, 128, format), torch.arange(256, dtype=torch.uint8)[:, None]
    parts = {name: torch.randint(256, part.shape).to(part.dtype) for name, part in format.parts(256, 128).items()}
    if format == Nvfp4():
        parts["scales"][:, ::2] = byte
        parts["scales"] *= parts["scales"] & 127 != 127  # which is NaN
        parts["divisors"] = (2.0 ** torch.randint(-3, 4, (256,))).view(torch.int32)
    elif format == Mxfp4():  # 2^24 is the widest range within a row that is exact
        parts["scales"] = parts["scales"] % 25 + 114
    else:
        parts |= {"scales": 2.0 ** -(parts["scales"] % 9), "zeros": byte.expand(-1, 4)}
    laid_out = [LAYOUTS[layout](bench.dtype, *map(parts.get, names)) for layout, names in shape.layouts.values()]
    run = bench.load(gemm(bench.kernels, shape))
    [out] = run(torch.eye(128).to(bench.device, bench.dtype), *(x.contiguous().to(bench.device) for x in laid_out))
    assert torch.equal(out.float().cpu(), format.dequantise(*parts.values()).T)


@pytest.mark.parametrize(
    ("card", "dtype"), [GPU.param("float16"), GPU.param("bfloat16"), EMULATED_HOPPER.param("float16")]
)
def test_activations_round_to_the_nearest_fp8(bench):
    """An identity weight shows the codes themselves."""
    if not bench.kernels.architecture.has_fp8:
        pytest.skip("needs FP8 tensor cores")
    shape, eye = GemmShape(128, 128, Fp8Block(), "fp8"), torch.eye(128, device=bench.device)
    parts = eye.to(torch.float8_e4m3fn).view(torch.uint8), torch.ones(128, 1, device=bench.device)
    weights = LAYOUTS["fp8_block_records"](bench.dtype, *parts).contiguous()
    run = bench.load(gemm(bench.kernels, shape))
    for count in (3, 40):
        x = (bench.random(count, 128) * 2.0 ** torch.randint(-12, 7, (128,)).to(bench.device)).to(bench.dtype)
        x[:, 0] = 448
        assert torch.equal(run(x, weights)[0], x.to(torch.float8_e4m3fn).to(bench.dtype))


@on_gpu
@pytest.mark.parametrize(
    "shape",
    [
        GemmShape(16, 32, Int4(32)),
        GemmShape(960, 576, Int4(64)),
        GemmShape(4096, 14336, Int4(128)),
        GemmShape(28672, 1024, Int4(128), gate="silu"),
        GemmShape(9728, 896, Int4(128), biased=True, gate="gelu_tanh"),
        GemmShape(960, 576, Int8(), "int8"),
        GemmShape(4096, 14336, Int8(), "int8"),
        GemmShape(9728, 896, Int8(), "int8", biased=True, gate="silu"),
        GemmShape(960, 576, Int4(64), "int8"),
        GemmShape(4096, 14336, **W4A8),
        GemmShape(9728, 896, **W4A8, biased=True, gate="silu"),
        *(GemmShape(4096, 14336, **weights) for weights in FP8),
        *(GemmShape(9728, 896, **weights, biased=True, gate="silu") for weights in FP8),
        GemmShape(9728, 896, Fp8Block(), biased=True, gate="silu"),
        *(GemmShape(4096, 14336, format) for format in (Nvfp4(), Mxfp4(), Int8Groups(128))),
        *(GemmShape(9728, 896, format, biased=True, gate="silu") for format in (Nvfp4(), Int8Groups(64))),
    ],
    ids=str,
)
def test_every_row_count(bench, shape):
    limits = row_limits(bench.kernels.architecture, shape)[:-1]
    check_gemm(bench, shape, [*limits, *(limit + 1 for limit in limits), 2047])


@pytest.mark.parametrize(("card", "dtype"), [GPU.param("float16"), EMULATED_HOPPER.param("float16")])
@pytest.mark.parametrize(
    "config",
    [
        MmaConfig(rows=2, tiles=3, team_warps=1, teams=3, stages=1),
        MmaConfig(rows=16, tiles=1, team_warps=3, teams=2, split_k=3, stages=2),
        MmaConfig(rows=8, tiles=3, team_warps=2, teams=2, stages=2, bulk=True),
        MmaConfig(rows=32, tiles=2, team_warps=2, teams=1, stages=3),
        WgmmaConfig(rows=8, tiles=1, warpgroups=1, stages=2),
        WgmmaConfig(rows=24, tiles=2, warpgroups=2, split_k=3, stages=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("weights", [{"format": Int4(64)}, INT8, *FP8], ids=str)
def test_short_pipelines_and_uneven_splits(bench, config, weights):
    if (isinstance(config, WgmmaConfig) or config.bulk) and not bench.kernels.architecture.has_wgmma:
        pytest.skip("needs Hopper")
    check_gemm(bench, GemmShape(272, 1344, **weights, biased=True, gate="silu"), [1, 35], {40: config})


@pytest.mark.parametrize(("card", "dtype"), [GPU.param("float16"), EMULATED_HOPPER.param("float16")])
@pytest.mark.parametrize("weights", [{"format": Int4(128)}, W4A8, INT8, FP8[1]], ids=str)
def test_tall_tiles(bench, weights):
    """The rules choose them only for layers too wide to emulate."""
    if not bench.kernels.architecture.has_wgmma:
        pytest.skip("needs Hopper")
    config = WgmmaConfig(rows=256, tiles=1, warpgroups=2, stages=3)
    check_gemm(bench, GemmShape(144, 512, **weights, gate="silu"), [129, 256], {256: config})


@pytest.mark.parametrize(("card", "dtype"), [GPU.param("bfloat16"), EMULATED_HOPPER.param("float16")])
@pytest.mark.parametrize("weights", [INT8, FP8[0]], ids=str)
def test_w8a8_keeps_zeros_and_does_not_hide_a_nan(bench, weights):
    if weights != INT8 and not bench.kernels.architecture.has_fp8:
        pytest.skip("needs FP8 tensor cores")
    shape = GemmShape(16, 64, **weights)
    x = bench.random(3, 64)
    x[0], x[1, 5] = 0, torch.nan
    [out] = bench.load(gemm(bench.kernels, shape))(x, *make_problem(bench, shape)[1])
    assert [not out[0].any(), out[1].isnan().all(), out[2].isfinite().all()] == [True] * 3
