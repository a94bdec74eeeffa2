"""The W4A16 linear: which tiling serves which row counts."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lmkiln.plugins.architectures import Architecture
from lmkiln.plugins.launches import ROWS, Routine
from lmkiln.plugins.layouts import TILE, record_bytes
from lmkiln.plugins.routines.tilings import GemmShape, MmaTiling, Tiling, WgmmaTiling
from lmkiln.plugins.sources import KernelSet

ROW_LIMITS = (1, 4, 8, 16, 32, 64, 128, 256, 512, None)

_MOST_TILES = 7  # per warp, for the registers' sake
_RESERVED_BYTES = 1024  # of shared memory, per block


def w4a16(kernels: KernelSet, shape: GemmShape, tilings: Mapping[int | None, Tiling] | None = None) -> Routine:
    """`tilings` maps a largest row count, rising and ending in None, to the tiling for it."""
    tilings = tilings or {limit: choose_tiling(kernels.architecture, shape, limit) for limit in ROW_LIMITS}
    return Routine(
        inputs=("x", "weights", "bias") if shape.biased else ("x", "weights"),
        outputs={"out": shape.features // 2 if shape.gated else shape.features},
        sizes={ROWS: (0, 0)},
        variants=tuple(tiling.variant(kernels, shape, limit) for limit, tiling in tilings.items()),
    )


def choose_tiling(architecture: Architecture, shape: GemmShape, max_rows: int | None) -> Tiling:
    """Rules drawn from `benchmarks/tilings.py` on an H200. Other cards get the same reasoning, unmeasured."""
    if max_rows is not None and max_rows <= 16:
        tiling = _one_block_per_sm(architecture, shape, max_rows)
    elif architecture.has_wgmma:
        tiling = _wgmma(architecture, shape, max_rows)
    else:
        tiling = _mma(architecture, shape, max_rows)

    steps = math.ceil(shape.chunks / tiling.parts)
    budget = (architecture.shared_bytes + _RESERVED_BYTES) // tiling.blocks_per_sm - _RESERVED_BYTES
    deepest_first = (replace(tiling, stages=stages) for stages in range(min(tiling.stages, max(steps, 2)), 0, -1))
    return next(choice for choice in deepest_first if choice.shared_bytes(shape) <= budget)


def _one_block_per_sm(architecture: Architecture, shape: GemmShape, rows: int) -> Tiling:
    """Memory sets the pace, and the slowest SM the time, so each gets an equal share of the weights."""
    tiles = shape.features // TILE
    # Every block reads all of its inputs. Where those would outweigh its weights, two blocks halve them.
    splits = 2 if rows > 8 and shape.chunks >= 64 and tiles <= 3 * architecture.processors else 1
    share = math.ceil(tiles * splits / architecture.processors)
    most = min(4 * _MOST_TILES, architecture.shared_bytes // (5 * record_bytes(shape.group_size)))
    share = math.ceil(share / math.ceil(share / most))
    team_warps = max(splits, math.ceil(share / _MOST_TILES))
    per_warp = math.ceil(share / team_warps)
    warps = 16 if per_warp * math.ceil(rows / 8) <= 4 else 8  # as the registers allow
    tiling = MmaTiling(rows=rows, tiles=per_warp, team_warps=team_warps, teams=1, splits=splits, stages=2)
    teams = min(warps // team_warps, shape.chunks, architecture.shared_bytes // tiling.shared_bytes(shape))
    return replace(tiling, teams=max(teams, 1), stages=6)


def _wgmma(architecture: Architecture, shape: GemmShape, max_rows: int | None) -> Tiling:
    """Large patches where there are enough to fill the card; otherwise small ones, two to an SM, split to fill it."""
    rows = min(max_rows or 128, 128)
    small = WgmmaTiling(rows=rows, tiles=1, warpgroups=1, stages=8, blocks_per_sm=2)
    patches, slots = small.patches(shape, max_rows or 1024), 2 * architecture.processors
    if patches > slots:
        return replace(small, warpgroups=2) if rows < 128 else replace(small, tiles=2, warpgroups=2, blocks_per_sm=1)
    if max_rows is None:
        return small
    # A cluster must lie within one group of SMs, so clusters of more than two cannot use every slot.
    splits = max(min(slots // patches, 2), 3 * slots // 4 // patches)
    return replace(small, splits=_worthwhile(splits, shape))


def _mma(architecture: Architecture, shape: GemmShape, max_rows: int | None) -> Tiling:
    rows = min(max_rows or 64, 64)
    tiling = MmaTiling(rows=rows, tiles=2, team_warps=4, teams=2 if rows < 64 else 1, stages=4)
    splits = architecture.processors // tiling.patches(shape, max_rows) if max_rows else 1
    return replace(tiling, splits=_worthwhile(splits, shape))


def _worthwhile(splits: int, shape: GemmShape) -> int:
    """Adding up the splits costs about as much as multiplying four chunks."""
    return max(1, min(splits, 6, shape.chunks // 4))
