"""The W4A16 linear: which tiling serves which row counts."""

import dataclasses
import math
from collections.abc import Mapping

from lmkiln.plugins.architectures import Architecture
from lmkiln.plugins.launches import ROWS, Routine
from lmkiln.plugins.routines.tilings import GemmShape, MmaTiling, Tiling, WgmmaTiling
from lmkiln.plugins.sources import KernelSet

ROW_LIMITS = (1, 4, 8, 16, 32, 64, 128, 256, 512, None)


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
    tiling: Tiling
    if architecture.has_wgmma and (max_rows is None or max_rows > 8):
        if max_rows is None or max_rows > 128:
            tiling = WgmmaTiling(rows=128, tiles=2, warpgroups=2, stages=4)
        else:
            tiling = WgmmaTiling(rows=max_rows, tiles=1, warpgroups=2, stages=8, blocks_per_sm=1 + (max_rows < 128))
    elif max_rows is not None and max_rows <= 8:
        tiling = MmaTiling(rows=max_rows, tiles=2, team_warps=1, teams=min(8, shape.chunks), stages=5, blocks_per_sm=2)
    else:
        rows = min(max_rows or 64, 64)
        tiling = MmaTiling(rows=rows, tiles=2, team_warps=4, teams=2 if rows < 64 else 1, stages=4)
    if max_rows is not None and max_rows > 8:
        splits = min(4, architecture.processors // tiling.patches(shape, max_rows), math.ceil(shape.chunks / 4))
        tiling = dataclasses.replace(tiling, splits=max(splits, 1))
    budget = architecture.shared_bytes // tiling.blocks_per_sm - 1024
    while tiling.stages > 2 and tiling.shared_bytes(shape) > budget:
        tiling = dataclasses.replace(tiling, stages=tiling.stages - 1)
    while tiling.shared_bytes(shape) > architecture.shared_bytes:
        tiling = dataclasses.replace(tiling, stages=tiling.stages - 1)
    return tiling
