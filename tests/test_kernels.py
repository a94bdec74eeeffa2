"""Each kernel against its op's reference, at awkward sizes, on outputs poisoned with NaN."""

import itertools

import pytest
import torch

from lmkiln.artifacts.int4 import Int4Weight
from lmkiln.artifacts.plans import DTYPES
from lmkiln.compiler.ir import fused, ops
from lmkiln.plugins import driver, layouts
from lmkiln.plugins.dispatch import Dispatcher
from lmkiln.plugins.launches import COUNTER_BYTES, ROWS
from lmkiln.plugins.routines import rows
from lmkiln.plugins.routines.attention import PAGE_SIZE, AttentionShape, attention
from lmkiln.plugins.routines.tilings import GemmShape, MmaTiling, WgmmaTiling
from lmkiln.plugins.routines.w4a16 import w4a16
from lmkiln.plugins.sources import KernelSet
from tests.devices import EMULATED_AMPERE, EMULATED_HOPPER, GPU, OLDER

# Per element, as a share of its row's RMS plus its own size: a few roundings of the dtype.
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2}
GUARD_ROWS = 3

ON_GPU = [GPU.param("float16"), GPU.param("bfloat16"), OLDER[0].param("float16"), OLDER[1].param("bfloat16")]
everywhere = pytest.mark.parametrize(
    ("card", "dtype"), [*ON_GPU, EMULATED_HOPPER.param("float16"), EMULATED_AMPERE.param("bfloat16")]
)


class Bench:
    def __init__(self, card, dtype, monkeypatch):
        architecture, self.device = card.enter(monkeypatch)
        self.kernels, self.dtype, self.tolerance = KernelSet(architecture, dtype), DTYPES[dtype], TOLERANCE[dtype]
        torch.manual_seed(0)

    def random(self, *shape, scale=1.0):
        return (scale * torch.randn(shape)).to(self.device, self.dtype)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def load(self, routine):
        dispatcher = Dispatcher(routine, self.kernels.build().__getitem__)
        workspace = torch.full(
            [max(routine.workspace_bytes, COUNTER_BYTES)], 0xFF, dtype=torch.uint8, device=self.device
        )
        workspace[:COUNTER_BYTES] = 0

        def run(*inputs):
            sizes = dispatcher.sizes([x.shape for x in inputs])
            count = sizes[ROWS]
            outputs = [self.random(count + GUARD_ROWS, width, scale=torch.nan) for width in routine.outputs.values()]
            addresses = [x.data_ptr() for x in (*inputs, *outputs)]
            dispatcher.run(addresses, sizes, workspace.data_ptr(), driver.current_stream())
            assert all(output[count:].isnan().all() for output in outputs), "it wrote past its last row"
            assert not workspace[:COUNTER_BYTES].any(), "it left its counters set"
            return [output[:count] for output in outputs]

        return run

    def assert_close(self, actual, expected):
        for mine, theirs in zip(actual, expected, strict=True):
            allowed = self.tolerance * (theirs.square().mean(-1, keepdim=True).sqrt() + theirs.abs())
            excess = ((mine.float() - theirs).abs() / allowed).nan_to_num(torch.inf)
            assert excess.max() <= 1, f"wrong at {(excess > 1).nonzero()[:4].tolist()} of {list(mine.shape)}"


@pytest.fixture
def bench(card, dtype, monkeypatch):
    return Bench(card, dtype, monkeypatch)


def reference(op, *inputs):
    return op.reference(*(x.float() if x.is_floating_point() else x for x in inputs))


@everywhere
@pytest.mark.parametrize("width", [8, 2312])
def test_row_kernels(bench, width):
    x, y, gain, wide = bench.random(5, width), bench.random(5, width), bench.random(width), bench.random(5, 2 * width)
    for routine, op, inputs in [
        (rows.gather(bench.kernels, width), ops.Gather(), [x, bench.integers([4, 0, 4])]),
        (rows.swiglu(bench.kernels, width), ops.SwiGLU(), [wide]),
        (rows.rms_norm(bench.kernels, width, 0.5, add=False), ops.RMSNorm(0.5), [x, gain]),
        (rows.rms_norm(bench.kernels, width, 1e-6, add=True), fused.AddRMSNorm(1e-6), [x, y, gain]),
    ]:
        bench.assert_close(bench.load(routine)(*inputs), reference(op, *inputs))


def check_w4a16(bench, shape, row_counts, tilings=None):
    bench.tolerance /= 3
    groups = (shape.features, shape.depth // shape.group_size)
    weight = Int4Weight(
        torch.randint(256, (shape.features, shape.depth // 2), dtype=torch.uint8).to(bench.device),
        # Scales of four bits make every weight exact in 16, which leaves only the output's own rounding.
        (torch.randint(5, 16, groups) * 2.0 ** -(6 + shape.depth.bit_length() // 2)).to(bench.device, bench.dtype),
        torch.randint(16, groups, dtype=torch.uint8).to(bench.device),
    )
    bias = [bench.random(shape.features)] if shape.biased else []
    records, order = (
        (layouts.w4_records_gated, layouts.interleaved) if shape.gated else (layouts.w4_records, layouts.dense)
    )
    laid_out = [records(bench.dtype, *weight), *(order(bench.dtype, x).contiguous() for x in bias)]
    op = (fused.W4A16SwiGLU if shape.gated else ops.W4A16Linear)(shape.group_size)
    run = bench.load(w4a16(bench.kernels, shape, tilings))
    for count in row_counts:
        x = bench.random(count, shape.depth)
        [first], [second] = run(x, *laid_out), run(x, *laid_out)
        bench.assert_close([first], reference(op, x, *weight, *bias))
        assert torch.equal(first, second), "the result depends on timing"


@everywhere
def test_w4a16_with_ragged_features_and_depth(bench):
    check_w4a16(bench, GemmShape(48, 1120, 32, biased=True), [1, 3, 7, 9, 17, 33, 65, 129, 257, 513])


@pytest.mark.parametrize(("card", "dtype"), ON_GPU)
@pytest.mark.parametrize(
    "shape",
    [
        GemmShape(16, 32, 32),
        GemmShape(960, 576, 64),
        GemmShape(4096, 14336, 128),
        GemmShape(28672, 1024, 128, gated=True),
        GemmShape(9728, 896, 128, biased=True, gated=True),
    ],
    ids=str,
)
def test_w4a16_at_every_row_count(bench, shape):
    check_w4a16(bench, shape, [1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 2047])


@pytest.mark.parametrize(("card", "dtype"), [GPU.param("float16"), EMULATED_HOPPER.param("float16")])
@pytest.mark.parametrize(
    "tiling",
    [
        MmaTiling(rows=2, tiles=3, team_warps=1, teams=3, stages=1),
        MmaTiling(rows=16, tiles=1, team_warps=3, teams=2, splits=3, stages=2),
        MmaTiling(rows=32, tiles=2, team_warps=2, teams=1, stages=3),
        WgmmaTiling(rows=8, tiles=1, warpgroups=1, stages=2),
        WgmmaTiling(rows=24, tiles=2, warpgroups=2, splits=3, stages=2),
    ],
    ids=str,
)
def test_w4a16_with_short_pipelines_and_uneven_splits(bench, tiling):
    if isinstance(tiling, WgmmaTiling) and not bench.kernels.architecture.has_wgmma:
        pytest.skip("needs Hopper")
    check_w4a16(bench, GemmShape(272, 1344, 64, biased=True, gated=True), [1, 35], {40: tiling})


def check_attention(bench, heads, kv_heads, head_dim, normalised, steps):
    """Each step lists its sequences' (cached, new) token counts."""
    frequencies = tuple((1e4 ** -(torch.arange(0, head_dim, 2) / head_dim)).tolist())
    widths = (heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)
    op = fused.RotaryPagedAttention(widths, frequencies, 1e-6)
    run = bench.load(
        attention(bench.kernels, AttentionShape(heads, kv_heads, frequencies, 1e-6 if normalised else None))
    )
    gains = [1 + bench.random(head_dim, scale=0.3) for _ in range(2 * normalised)]
    for step in steps:
        width = max(-(-(cached + new) // PAGE_SIZE) for cached, new in step)
        table = torch.randperm(len(step) * width).view(len(step), width).to(bench.device, torch.int32)
        cache = bench.random(table.numel(), 2, kv_heads, PAGE_SIZE, head_dim)
        for pages, (cached, _) in zip(table, step, strict=True):
            unused = torch.arange(cached, width * PAGE_SIZE, device=bench.device)
            cache[pages[unused // PAGE_SIZE], :, :, unused % PAGE_SIZE] = torch.nan
        positions = bench.integers([at for cached, new in step for at in range(cached, cached + new)])
        starts = bench.integers([0, *itertools.accumulate(new for _, new in step)])
        qkv, expected_cache = bench.random(len(positions), sum(widths)), cache.float()

        expected = reference(op, qkv, expected_cache, positions, starts, table, *gains)
        bench.assert_close(run(qkv, cache, positions, starts, table, *gains), expected)
        written = ~expected_cache[..., 0].isnan()
        bench.assert_close([cache[written]], [expected_cache[written]])
        assert cache[~written].isnan().all(), "it wrote to a slot that is not its token's"


@everywhere
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "normalised"), [(7, 1, 80, True), (2, 2, 16, False), (18, 1, 32, False)]
)
def test_attention(bench, heads, kv_heads, head_dim, normalised):
    decode = [[(0, 1)], [(64, 1)], [(1700, 1)], [(15, 1), (16, 1), (200, 1)], [(5 * i, 1) for i in range(33)]]
    prefill = [[(0, 2)], [(0, 67)], [(130, 1), (61, 9), (0, 1), (64, 20)]]
    check_attention(bench, heads, kv_heads, head_dim, normalised, decode + prefill)


@pytest.mark.parametrize(("card", "dtype"), ON_GPU)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "normalised"), [(32, 8, 128, False), (9, 3, 64, False), (4, 2, 256, True)]
)
def test_attention_at_real_sizes(bench, heads, kv_heads, head_dim, normalised):
    decode = [[(37 * i % 700, 1) for i in range(batch)] for batch in (2, 5, 16, 31, 64, 130)]
    long = [[(40_000, 1)], [(0, 1500)], [(3000, 300), (511, 1), (0, 129)]]
    check_attention(bench, heads, kv_heads, head_dim, normalised, decode + long)
