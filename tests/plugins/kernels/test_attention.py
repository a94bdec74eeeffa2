import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.plans import first_in_window
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.kv import mixing_matrix, round_heads
from lmkiln.plugins.ops.attention import PAGE_SIZE, attention, row_vectors
from tests.plugins.kernels.bench import everywhere, on_gpu, reference
from tests.support.devices import EMULATED_HOPPER, GPU


def spec_of(heads, kv_heads, head_dim, normalised=False, rotated=None, scale=None, **more):
    width = head_dim if rotated is None else rotated
    frequencies = tuple((1e4 ** -(torch.arange(0, width, 2) / width)).tolist())
    epsilon = 1e-6 if normalised else None
    return AttentionSpec(
        heads, kv_heads, head_dim, scale or head_dim**-0.5, frequencies=frequencies, norm_epsilon=epsilon, **more
    )


def unpack(spec, cache):
    """float32 [..., head_dim], from the layout that kv_cache.cuh describes."""
    if spec.kv_bits == 16:
        return cache.float()
    elements, params = cache.flatten(-2).split([PAGE_SIZE * 8 * row_vectors(spec), 2 * PAGE_SIZE], dim=-1)
    shifts = torch.arange(0, 16, spec.kv_bits, device=cache.device)[:, None]
    codes = elements.view(torch.int16).unflatten(-1, (PAGE_SIZE, -1, 1, 8)) >> shifts & (2**spec.kv_bits - 1)
    offset, step = params.view(torch.half).unflatten(-1, (PAGE_SIZE, 2)).float().chunk(2, dim=-1)
    return offset + step * codes.flatten(-3)[..., : spec.head_dim]


def random_cache(bench, spec, unused):
    """`unused` [pages, PAGE_SIZE] marks the slots that get NaN."""
    slabs, unused = (len(unused), 2, spec.kv_heads), unused[:, None, None, :, None]
    if spec.kv_bits == 16:
        return bench.random(*slabs, PAGE_SIZE, spec.head_dim).masked_fill(unused, torch.nan)
    elements = torch.randint(-(2**15), 2**15, (*slabs, PAGE_SIZE * 8 * row_vectors(spec)), dtype=torch.int16)
    params = (0.75 + 0.5 * torch.rand(*slabs, PAGE_SIZE, 2)) * torch.tensor([-2, 4 / (2**spec.kv_bits - 1)])
    params = params.half().masked_fill(unused.cpu(), torch.nan).flatten(-2).view(torch.int16)
    return torch.cat([elements, params], dim=-1).unflatten(-1, (PAGE_SIZE, -1)).view(bench.dtype).to(bench.device)


def check_attention(bench, spec, steps):
    """Each step lists its sequences' (cached, new) token counts. A windowed layer gets only its window's pages.

    A step that ends with an empty sequence is padded with more, as a verifying one is.
    """
    op, table_window = ops.Attention(replace(spec, kv_bits=16)), spec.window and spec.window + 30
    run = bench.load(attention(bench.kernels, spec, table_window))
    normalised = [part for part in "qk" if part in spec.projected and spec.norm_epsilon is not None]
    gains = [1 + bench.random(spec.head_dim, scale=0.3) for _ in normalised]
    sinks = [3 + bench.random(spec.heads, scale=3)] * spec.sinks
    for listed in steps:
        step = [(cached, new) for cached, new in listed if new]
        counts = [-(-(cached + new) // PAGE_SIZE) for cached, new in step]
        spare, *owned = torch.randperm(sum(counts) + 1).int().split([1, *counts])
        table = pad_sequence(owned, batch_first=True, padding_value=int(spare)).to(bench.device)
        first = [first_in_window(cached, table_window, PAGE_SIZE) * bool(table_window) for cached, _ in step]
        given = pad_sequence([pages[at:] for pages, at in zip(owned, first, strict=True)], True, int(spare))
        unused = torch.ones(sum(counts) + 1, PAGE_SIZE, dtype=torch.bool)
        for pages, (cached, new) in zip(owned, step, strict=True):
            unused[pages] = torch.arange(len(pages) * PAGE_SIZE).view(len(pages), -1) >= cached + new * spec.shared_kv
        unused = unused.to(bench.device)
        cache = random_cache(bench, spec, unused)
        positions = bench.integers([at for cached, new in step for at in range(cached, cached + new)])
        starts = bench.integers([0, *itertools.accumulate(new for _, new in step)])
        qkv = bench.random(len(positions), spec.head_dim * sum(spec.projected.values()))
        paging, before = (positions, starts, table), unpack(spec, cache)

        lagging = (positions[:, None] * bench.integers([5, 6, 7]) // 8).int()  # as images make positions lag
        axes = [lagging] if spec.rotary_axes else []
        padding = (len(positions) + 1 - len(step)) * (len(step) < len(listed))
        padded = torch.cat([starts, starts[-1:].repeat(padding)]), torch.cat([given, given[:1].repeat(padding, 1)])
        actual = run(qkv, cache, positions, padded[0], padded[1].to(bench.device), *axes, *gains, *sinks)
        after, exact = unpack(spec, cache), before.clone()
        expected = reference(op, qkv, exact, *paging, *axes, *gains, *sinks)
        new = before[..., 0].isnan() & ~exact[..., 0].isnan()
        assert torch.equal(after[~new].nan_to_num(9), before[~new].nan_to_num(9)), "it wrote to another token's slot"
        if spec.kv_bits == 16 and not spec.shared_kv:
            bench.assert_close([after[new]], [exact[new]])
        elif not spec.shared_kv:
            check_rounding(bench, spec, after, exact, new)
        if spec.kv_bits < 16:
            expected = attend_over(spec, op, after.half().float(), qkv, paging, gains, sinks)
        bench.assert_close(actual, expected)


def check_rounding(bench, spec, stored, exact, new):
    """A value near the middle of a step may go either way, so each is held to half a step, and most to the IR's."""
    exact[:, 0] @= mixing_matrix(spec.head_dim).to(exact.device)
    stored, exact = stored[new], exact[new]
    step = (exact.amax(-1, keepdim=True) - exact.amin(-1, keepdim=True)) / (2**spec.kv_bits - 1)
    rounded_first = spec.value_norm * torch.finfo(bench.dtype).eps / 2  # a value's norm gives the model's type
    slack = (2e-3 + rounded_first) * exact.abs().amax(-1, keepdim=True)
    assert ((stored - exact).abs() <= step / 2 + slack).all()
    assert ((stored - round_heads(exact, spec.kv_bits)).abs() <= slack).float().mean() > 0.85


def attend_over(spec, op, cache, qkv, paging, gains, sinks):
    """The reference's attention over the keys and values that the kernel stored, which it unpacks to float16."""
    q, positions = qkv[:, spec.columns("q")].float(), paging[0]
    [q] = reference(ops.RMSNorm(spec.norm_epsilon), q, gains[0]) if gains else [q]
    [q] = reference(ops.Rotary(spec), q, positions)
    q = (q.unflatten(1, (spec.heads, -1)) @ mixing_matrix(spec.head_dim).to(q.device)).flatten(1)
    attended = reference(ops.CachedAttention(op.spec), q, cache, *paging, *sinks)
    return reference(ops.Gate("sigmoid"), *attended, qkv[:, spec.columns("gate")]) if spec.gated else attended


AWKWARD = {
    "normalised": spec_of(7, 1, 80, normalised=True),
    "smallest": spec_of(2, 2, 16),
    "wide-group-window-yarn-sinks": spec_of(18, 1, 32, window=70, rotary_scale=1.14, sinks=True),
    "partial-rotary-scaled": spec_of(4, 2, 32, rotated=22, rotary_scale=1.2, scale=0.1),
    "no-rotary": spec_of(2, 1, 16, rotated=0),
    "int8-window": spec_of(2, 2, 48, window=9, kv_bits=8),
    "int4-sinks": spec_of(3, 1, 80, normalised=True, kv_bits=4, sinks=True),
    "gated": spec_of(3, 1, 48, normalised=True, rotated=12, gated=True),
    "three-axes": spec_of(3, 1, 64, rotated=24, rotary_axes=(0, 1, 2) * 3 + (0, 0, 1)),
    "widest-keys-as-values": spec_of(9, 1, 512, normalised=True, rotated=128, value_norm=True, values_from_keys=True),
    "int8-value-norm": spec_of(2, 1, 32, normalised=True, value_norm=True, kv_bits=8),
    "shared-window": spec_of(2, 1, 32, normalised=True, window=70, shared_kv=True),
}


@everywhere
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes(bench, card, name):
    decode = [[(0, 1)], [(64, 1)], [(1700, 1)], [(15, 1), (16, 1), (200, 1)], [(5 * i, 1) for i in range(33)]]
    decode.append([(3, 1)] * 32 + [(900, 1), (0, 1), (700, 1)])  # long ones among short, past a warp's first count
    prefill = [[(0, 2)], [(0, 67)], [(130, 1), (61, 9), (0, 1), (64, 20)]]
    verify = [[(0, 8), (0, 0)], [(1660, 4), (0, 0)], [(61, 7), (5, 1), (130, 2), (200, 8), (0, 0)]]
    few = card.kind == "emulated" and card.arch != "sm_90"
    check_attention(bench, AWKWARD[name], [decode[3], prefill[2], verify[2]] if few else decode + prefill + verify)


WGMMA = {
    "two-boxes": spec_of(3, 1, 128, normalised=True),
    "one-box-window-sinks": spec_of(2, 2, 64, window=70, sinks=True),
    "int8-window": spec_of(7, 1, 128, window=9, kv_bits=8),
    "int4-gated": spec_of(1, 1, 128, kv_bits=4, gated=True),
    "int4-one-box": spec_of(2, 1, 64, kv_bits=4),
}


@pytest.mark.parametrize(
    ("card", "dtype"), [GPU.param("float16"), GPU.param("bfloat16"), EMULATED_HOPPER.param("bfloat16")]
)
@pytest.mark.parametrize("name", WGMMA)
def test_prefill_at_the_head_sizes_that_wgmma_takes(bench, name):
    """Rounds that end in either page, idle warpgroups, several blocks, and laps of the ring."""
    check_attention(bench, WGMMA[name], [[(0, 2)], [(0, 131)], [(127, 1), (900, 9), (0, 1), (160, 32)]])


REAL = {
    "llama": spec_of(32, 8, 128),
    "smollm": spec_of(9, 3, 64),
    "smollm-int8": spec_of(9, 3, 64, kv_bits=8),
    "qwen": spec_of(28, 4, 128, normalised=True),
    "gpt-oss": spec_of(64, 8, 64, window=128, sinks=True),
    "qwen3.5": spec_of(24, 4, 256, normalised=True, rotated=64, gated=True),
    "qwen3-vl": spec_of(32, 8, 128, normalised=True, rotary_axes=(0, 1, 2) * 20 + (0,) * 4),
    "gemma4-global": spec_of(16, 2, 512, normalised=True, rotated=128, value_norm=True, values_from_keys=True),
    "gemma4-shared-int4": spec_of(8, 1, 512, normalised=True, shared_kv=True, kv_bits=4),
    "llama-int8": spec_of(32, 8, 128, kv_bits=8),
    "mistral-int4": spec_of(32, 8, 128, window=1000, kv_bits=4),
    "gemma4-local-int8": spec_of(4, 2, 256, normalised=True, window=1024, value_norm=True, kv_bits=8),
}


@on_gpu
@pytest.mark.parametrize("name", REAL)
def test_real_sizes(bench, name):
    decode = [[(37 * i % 700, 1) for i in range(batch)] for batch in (2, 5, 16, 31, 64, 130)]
    long = [[(40_000, 1)], [(0, 1500)], [(3000, 300), (511, 1), (0, 129)]]
    uneven = [[(200, 1)] * 40 + [(9000, 1)] + [(70, 1)] * 23, [(6000, 1), (100, 70), (5000, 1), (64, 1)]]
    verify = [[(16_000, 4), (0, 0)], [(40 * i, 1 + i % 8) for i in range(50)] + [(9000, 8), (0, 0)]]
    check_attention(bench, REAL[name], decode + long + uneven + verify)
