"""Paged attention straight from the QKV projection: split-KV for decoding and verifying, and flash for prefill."""

import math
from dataclasses import replace

from lmkiln.artifacts.attention import SMALLEST_STEP, AttentionSpec, mixing_run
from lmkiln.artifacts.plans import VERIFIED_TOKENS
from lmkiln.artifacts.programs.cuda import (
    COUNTER_BYTES,
    COUNTERS,
    EACH_ROW,
    NULL,
    ROWS,
    SEQUENCES,
    TABLE_WIDTH,
    WORKSPACE,
    Extent,
    Launch,
    Routine,
    Variant,
)
from lmkiln.plugins.cuda.codegen import Constant, Constants, KernelSet, define_wgmma

PAGE_SIZE = 64
MAX_HEAD_DIM = 512

_TILE = 16  # rows of a tensor-core tile, and keys of a decode slice
_FEW_SEQUENCES = 8
_PAGING = ("qkv", "cache", "positions", "query_starts", "page_table")


def row_vectors(spec: AttentionSpec) -> int:
    """16-byte vectors in a `Row` of kv_cache.cuh."""
    return math.ceil(spec.head_dim * spec.kv_bits / 128)


def cached_width(spec: AttentionSpec) -> int:
    """16-bit elements that a token takes in each head of the cache, with a quantised head's offset and step."""
    return 8 * row_vectors(spec) + 2 * (spec.kv_bits < 16)


def attention(kernels: KernelSet, spec: AttentionSpec, table_window: int = 0) -> Routine:
    """With a `table_window`, its page table is the `WINDOW_TABLE` of a plan that has that window."""
    table, config = _PAGING.index("page_table"), _config(spec) | {"TABLE_WINDOW": table_window}
    # `wgmma` reads heads in boxes of 64 columns, and the registers hold no more than two.
    prefill = _wgmma_prefill if kernels.architecture.has_wgmma and spec.head_dim in (64, 128) else _mma_prefill
    store = () if spec.shared_kv else (_cache_store(kernels, spec, config),)
    decode, [verify] = (_split_kv(kernels, spec, config, queries) for queries in (1, VERIFIED_TOKENS))
    verify = replace(verify, launches=(*store, *verify.launches), decode_only=False, verify_only=True)
    launches = (*store, prefill(kernels, spec, config), *decode[-1].launches)
    return Routine(
        inputs=(*_PAGING, *(name for name in (_axes(spec), *_gains(spec), _sinks(spec)) if name != NULL)),
        outputs={"out": spec.heads * spec.head_dim},
        sizes={ROWS: (0, 0), SEQUENCES: (table, 0), TABLE_WIDTH: (table, 1)},
        variants=(*decode, verify, replace(decode[-1], launches=launches, decode_only=False)),
    )


def _split_kv(kernels: KernelSet, spec: AttentionSpec, config: Constants, queries: int) -> list[Variant]:
    """For up to that many tokens in each sequence, with splits enough to fill every SM.

    The last variant takes any number of sequences.
    """
    head_blocks = spec.kv_heads * math.ceil(queries * spec.group / _tile_rows(spec))
    partial_bytes = min(queries * spec.group, _tile_rows(spec)) * 4 * (spec.head_dim + 4)

    def shared_bytes(warps: int, stages: int) -> int:
        pipeline = max(stages * _shared_rows(spec, 2 * _TILE), partial_bytes)
        return _shared_heads(spec, _tile_rows(spec)) + _shared_rows(spec, 2) + warps * pipeline

    def variant(warps: int, stages: int, blocks_per_sm: int, max_rows: int | None = None) -> Variant:
        splits = max(1, blocks_per_sm * kernels.architecture.processors // head_blocks)
        partials = head_blocks * 2 * splits  # rounding at most doubles a sequence's share
        assert partials // 2 <= COUNTERS
        launch = kernels.launch(
            "attention/attention_decode.cuh",
            dict(config, WARPS=warps, STAGES=stages, SPLITS=splits, QUERIES=queries),
            [head_blocks, Extent(splits, {SEQUENCES: 1})],
            32 * warps,
            [*_PAGING, *_gains(spec), "out", WORKSPACE, SEQUENCES, TABLE_WIDTH, _sinks(spec), _axes(spec)],
            shared_bytes(warps, stages),
        )
        return Variant((launch,), max_rows, decode_only=True, workspace_bytes=COUNTER_BYTES + partials * partial_bytes)

    limit = kernels.architecture.shared_bytes
    if queries > 1 and shared_bytes(8, 2) <= limit:  # a verifying step has so few blocks that one may fill an SM
        return [variant(8, 2, 2)]
    if spec.kv_bits < 16 and 2 * shared_bytes(8, 2) <= limit:  # unpacking makes each warp slower
        return [variant(8, 2, 2)]
    if 2 * shared_bytes(4, 3) <= limit:
        # A short step gains more from blocks small enough to start beside the QKV GEMM than from a deep pipeline.
        return [variant(4, 2, 3, _FEW_SEQUENCES), variant(4, 3, 2)]
    warps, stages = next(choice for choice in [(4, 2), (4, 1), (2, 1), (1, 1)] if shared_bytes(*choice) <= limit)
    return [variant(warps, stages, 2)]


def _cache_store(kernels: KernelSet, spec: AttentionSpec, config: Constants) -> Launch:
    warps = min(spec.kv_heads, 8)
    return kernels.launch(
        "attention/cache_store.cuh",
        dict(config, WARPS=warps),
        [EACH_ROW],
        32 * warps,
        [*_PAGING, _gains(spec)[1], SEQUENCES, TABLE_WIDTH, _axes(spec)],
        blocks_per_sm=2 if spec.window else None,  # unbounded, ptxas spills a window's offsets to stay at 32 registers
    )


def _mma_prefill(kernels: KernelSet, spec: AttentionSpec, config: Constants) -> Launch:
    # Two tiles a warp halve the reads of K and V from shared memory, where the registers allow it.
    tiles = 2 if spec.head_dim <= 128 and kernels.architecture.number >= 80 else 1

    def shared_bytes(warps: int, keys: int, buffers: int) -> int:
        return _shared_heads(spec, warps * tiles * _tile_rows(spec)) + _shared_rows(spec, 2 * buffers * keys)

    first = (8, 32, 2) if _tile_rows(spec) < _TILE else (4, 64 if spec.kv_bits == 16 else 32, 2)  # as registers allow
    choices = (first, (4, 32, 2), (4, 16, 2), (2, 16, 2), (2, 16, 1))
    warps, keys, buffers = next(each for each in choices if shared_bytes(*each) <= kernels.architecture.shared_bytes)
    return kernels.launch(
        "attention/attention_prefill.cuh",
        dict(config, WARPS=warps, TILES=tiles, KEYS=keys, BUFFERS=buffers),
        _prefill_grid(spec, warps * tiles * _tile_rows(spec)),
        32 * warps,
        _prefill_arguments(spec),
        shared_bytes(warps, keys, buffers),
        blocks_per_sm=1 if warps > 4 else None,
    )


def _wgmma_prefill(kernels: KernelSet, spec: AttentionSpec, config: Constants) -> Launch:
    """Two warpgroups of queries share an SM. Where two rings fit, each is a block, and hides the other's start."""
    warps, stages, blocks_per_sm = (8, 6, 1) if spec.head_dim == 128 else (4, 8, 2)
    keys = spec.head_dim
    ring_bytes = stages * (2 * keys * spec.head_dim + 16)
    return kernels.launch(
        "attention/attention_wgmma.cuh",
        dict(config, WARPS=warps, TILES=1, KEYS=keys, STAGES=stages, BLOCKS_PER_SM=blocks_per_sm),
        _prefill_grid(spec, warps * _TILE),
        32 * warps + 128,
        _prefill_arguments(spec),
        ring_bytes + _shared_heads(spec, warps * _TILE),
        preamble=[define_wgmma(keys, kernels.dtype if spec.kv_bits == 16 else "float16")],
        blocks_per_sm=blocks_per_sm,
    )


def _prefill_grid(spec: AttentionSpec, block_rows: int) -> list[Extent | int]:
    return [spec.kv_heads, Extent(factors={ROWS: spec.group, SEQUENCES: block_rows}, divisor=block_rows)]


def _prefill_arguments(spec: AttentionSpec) -> list[str]:
    return [*_PAGING, _gains(spec)[0], "out", SEQUENCES, TABLE_WIDTH, _sinks(spec), _axes(spec)]


def _gains(spec: AttentionSpec) -> tuple[str, str]:
    return (NULL, NULL) if spec.norm_epsilon is None else ("q_gain", NULL if spec.shared_kv else "k_gain")


def _sinks(spec: AttentionSpec) -> str:
    return "sinks" if spec.sinks else NULL


def _axes(spec: AttentionSpec) -> str:
    return "axis_positions" if spec.rotary_axes else NULL


def _tile_rows(spec: AttentionSpec) -> int:
    """As flash.cuh has it."""
    return _TILE if spec.head_dim <= 256 else _TILE // 2


def _shared_rows(spec: AttentionSpec, count: int) -> int:
    """Bytes of that many `SharedRow`s."""
    return count * 16 * (row_vectors(spec) + 1)


def _shared_heads(spec: AttentionSpec, count: int) -> int:
    """Bytes of that many `SharedHead`s."""
    return count * (2 * spec.head_dim + 16)


def _config(spec: AttentionSpec) -> dict[str, Constant]:
    run, unrotated = mixing_run(spec.head_dim), spec.head_dim // 2 - len(spec.frequencies)
    first = {part: spec.columns(part).start // spec.head_dim for part in spec.projected}
    return {
        "HEADS": spec.heads,
        "KV_HEADS": spec.kv_heads,
        "HEAD_DIM": spec.head_dim,
        "QKV_HEADS": sum(spec.projected.values()),
        "FIRST_QUERY": first["q"],
        "FIRST_KEY": first.get("k", 0),
        "FIRST_VALUE": first.get("v", first.get("k", 0)),
        "GATED": spec.gated,
        "VALUE_NORM": spec.value_norm and spec.norm_epsilon is not None,
        "SHARED_KV": spec.shared_kv,
        "TILE_ROWS": _tile_rows(spec),
        "PAGE": PAGE_SIZE,
        "frequency": (*spec.frequencies, *[0.0] * unrotated),
        "MULTI_AXIS": bool(spec.rotary_axes),
        "axis": (*map(float, spec.rotary_axes), *[0.0] * unrotated) if spec.rotary_axes else (0.0,),
        "ROTARY_COLUMNS": len(spec.frequencies),
        "ROTARY_SCALE": float(spec.rotary_scale),
        "WINDOW": spec.window,
        "SINKS": spec.sinks,
        "KV_BITS": spec.kv_bits,
        "MIX_RUN": run,
        "MIX_SCALE": 1 / math.sqrt(2 * run),
        "SMALLEST_STEP": SMALLEST_STEP,
        "NORMALISED": spec.norm_epsilon is not None,
        "EPSILON": spec.norm_epsilon or 0.0,
        "SCORE_SCALE": math.log2(math.e) * spec.scale,
    }
