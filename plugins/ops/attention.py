"""Paged attention straight from the QKV projection: one kernel to decode, two for any other step."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lmkiln.artifacts.formats.kv import SMALLEST_STEP, mixing_run
from lmkiln.artifacts.programs.cuda import (
    COUNTER_BYTES,
    NULL,
    ROWS,
    SEQUENCES,
    WORKSPACE,
    Extent,
    Launch,
    Routine,
    Variant,
)
from lmkiln.plugins.cuda.codegen import Constant, KernelSet, wgmma_macros

PAGE_SIZE = 64
MAX_HEAD_DIM = 256

_TILE = 16  # rows of a tensor-core tile, and keys of a decode slice
_MAX_SPLITS = 24
_PAGING = ("qkv", "cache", "positions", "query_starts", "page_table")


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    frequencies: tuple[float, ...]
    norm_epsilon: float | None  # None where Q and K are not normalised
    rotary_scale: float = 1.0
    window: int = 0
    kv_bits: int = 16

    @property
    def head_dim(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def gains(self) -> tuple[str, str]:
        return (NULL, NULL) if self.norm_epsilon is None else ("q_gain", "k_gain")

    @property
    def row_vectors(self) -> int:
        """16-byte vectors in a `Row` of kv_cache.cuh."""
        return math.ceil(self.head_dim * self.kv_bits / 128)

    @property
    def cached_width(self) -> int:
        """16-bit elements that a token takes in each of the cache's heads, its grid included."""
        return 8 * self.row_vectors + 2 * (self.kv_bits < 16)

    def shared_rows(self, count: int) -> int:
        """Bytes of that many `SharedRow`s."""
        return count * 16 * (self.row_vectors + 1)

    def shared_heads(self, count: int) -> int:
        """Bytes of that many `SharedHead`s."""
        return count * (2 * self.head_dim + 16)

    def constants(self, **more: Constant) -> dict[str, Constant]:
        run = mixing_run(self.head_dim)
        return {
            "HEADS": self.heads,
            "KV_HEADS": self.kv_heads,
            "HEAD_DIM": self.head_dim,
            "PAGE": PAGE_SIZE,
            "FREQUENCIES": self.frequencies,
            "ROTARY_SCALE": float(self.rotary_scale),
            "WINDOW": self.window,
            "KV_BITS": self.kv_bits,
            "MIX_RUN": run,
            "MIX_SCALE": 1 / math.sqrt(2 * run),
            "SMALLEST_STEP": SMALLEST_STEP,
            "NORMALISED": self.norm_epsilon is not None,
            "EPSILON": self.norm_epsilon or 0.0,
            "SCORE_SCALE": math.log2(math.e) / math.sqrt(self.head_dim),
            **more,
        }


def attention(kernels: KernelSet, shape: AttentionShape) -> Routine:
    table = _PAGING.index("page_table")
    return Routine(
        inputs=(*_PAGING, *(gain for gain in shape.gains if gain != NULL)),
        outputs={"out": shape.heads * shape.head_dim},
        sizes={ROWS: (0, 0), SEQUENCES: (table, 0), "table_width": (table, 1)},
        variants=(*_decode_variants(kernels, shape), _prefill_variant(kernels, shape)),
    )


def _decode_variants(kernels: KernelSet, shape: AttentionShape) -> Iterator[Variant]:
    """The fewer the sequences, the more blocks share each one's context."""
    blocks_per_sequence = shape.kv_heads * math.ceil(shape.group / _TILE)
    partial_bytes = min(shape.group, _TILE) * 4 * (shape.head_dim + 4)
    arguments = ["qkv", "cache", "positions", "page_table", *shape.gains, "out", WORKSPACE, "table_width"]

    def shared_bytes(warps: int, stages: int) -> int:
        pipeline = max(stages * shape.shared_rows(2 * _TILE), partial_bytes)
        return shape.shared_heads(_TILE) + shape.shared_rows(2) + warps * pipeline

    limit = kernels.architecture.shared_bytes
    warps, stages = next(choice for choice in [(4, 2), (4, 1), (2, 1)] if shared_bytes(*choice) <= limit)

    def division(rows: int) -> tuple[int, int]:
        """Splits, and warps in each. Two blocks to an SM fill the card."""
        splits = max(1, min(_MAX_SPLITS, 2 * kernels.architecture.processors // (rows * blocks_per_sequence)))
        if splits == 1 or shared_bytes(2 * warps, stages) > limit:
            return splits, warps
        if splits == 2:  # one block will do, and spares a merge
            return 1, 2 * warps
        return splits, warps if shape.kv_bits == 16 else 2 * warps  # unpacking makes each warp slower

    for (splits, block_warps), row_counts in itertools.groupby((2**power for power in range(11)), division):
        rows = max(row_counts)
        launch = kernels.launch(
            "attention_decode.cu",
            shape.constants(WARPS=block_warps, STAGES=stages),
            [blocks_per_sequence, Extent(factors={ROWS: 1}), splits],
            32 * block_warps,
            arguments,
            shared_bytes(block_warps, stages),
        )
        workspace = COUNTER_BYTES + rows * blocks_per_sequence * splits * partial_bytes if splits > 1 else 0
        yield Variant((launch,), rows, decode_only=True, workspace_bytes=workspace)


def _prefill_variant(kernels: KernelSet, shape: AttentionShape) -> Variant:
    warps = min(shape.kv_heads, 8)
    store = kernels.launch(
        "cache_store.cu",
        shape.constants(WARPS=warps),
        [Extent(factors={ROWS: 1})],
        32 * warps,
        [*_PAGING, shape.gains[1], SEQUENCES, "table_width"],
    )
    # `wgmma` reads heads in boxes of 64 columns, and the registers hold no more than two.
    attend = _wgmma_prefill if kernels.architecture.has_wgmma and shape.head_dim in (64, 128) else _mma_prefill
    return Variant((store, attend(kernels, shape)))


def _mma_prefill(kernels: KernelSet, shape: AttentionShape) -> Launch:
    # Two tiles a warp halve the reads of K and V from shared memory, where the registers allow it.
    tiles = 2 if shape.head_dim <= 128 and kernels.architecture.number >= 80 else 1

    def shared_bytes(warps: int, keys: int) -> int:
        return shape.shared_heads(warps * tiles * _TILE) + shape.shared_rows(4 * keys)

    choices = [(4, 64 if shape.kv_bits == 16 else 32), (4, 32), (4, 16), (2, 16)]  # grids take registers too
    warps, keys = next(choice for choice in choices if shared_bytes(*choice) <= kernels.architecture.shared_bytes)
    return kernels.launch(
        "attention_prefill.cu",
        shape.constants(WARPS=warps, TILES=tiles, KEYS=keys),
        _prefill_grid(shape, warps * tiles * _TILE),
        32 * warps,
        _prefill_arguments(shape),
        shared_bytes(warps, keys),
    )


def _wgmma_prefill(kernels: KernelSet, shape: AttentionShape) -> Launch:
    """Two warpgroups of queries share an SM. Where two rings fit, each is a block, and hides the other's start."""
    warps, stages, blocks_per_sm = (8, 6, 1) if shape.head_dim == 128 else (4, 8, 2)
    keys = shape.head_dim
    ring_bytes = stages * (2 * keys * shape.head_dim + 16)
    return kernels.launch(
        "attention_wgmma.cu",
        shape.constants(WARPS=warps, TILES=1, KEYS=keys, STAGES=stages, BLOCKS_PER_SM=blocks_per_sm),
        _prefill_grid(shape, warps * _TILE),
        32 * warps + 128,
        _prefill_arguments(shape),
        ring_bytes + shape.shared_heads(warps * _TILE),
        macros=wgmma_macros(keys, kernels.dtype if shape.kv_bits == 16 else "float16"),
    )


def _prefill_grid(shape: AttentionShape, block_rows: int) -> list[Extent | int]:
    return [shape.kv_heads, Extent(factors={ROWS: shape.group, SEQUENCES: block_rows}, divisor=block_rows)]


def _prefill_arguments(shape: AttentionShape) -> list[str]:
    return [*_PAGING, shape.gains[0], "out", SEQUENCES, "table_width"]
