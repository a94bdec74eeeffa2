"""Quantised linears as routines: which GEMM config serves which row counts."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from lmkiln.artifacts.formats.fp4 import Fp4
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.layouts import CHUNK
from lmkiln.artifacts.programs.cuda import MAX_ROWS, ROWS, Routine, Variant, scratch_after
from lmkiln.plugins.cuda.architectures import Architecture
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.ops.elementwise import quantise_rows
from lmkiln.plugins.ops.gemm_configs import GemmConfig, GemmConfigs, GemmShape, MmaConfig, WgmmaConfig

_ROW_LIMITS = (1, 4, 8, 16, 32, 64, 128, 256, 512)
# `wgmma` takes any multiple of 8 rows, so on Hopper more configs can follow a step's size more closely.
_FINER_ROW_LIMITS = (24, 48, 96, 192, 384, 640, 768, 896, 1024, 1280, 1536, 1792)
_FEWEST_WEIGHTS_FOR_FINER = 2**22  # a smaller linear would gain too little to pay for their compile

_TILE_HEIGHTS = (8, 16, 24, *range(32, 161, 16))  # that `wgmma` takes in every type, int8 included
_MOST_TILES = 7  # per warp, for the registers' sake
_RESERVED_BYTES = 1024  # of shared memory, per block


def gemm(kernels: KernelSet, shape: GemmShape, configs: GemmConfigs | None = None) -> Routine:
    """The routine of a quantised linear."""
    architecture = kernels.architecture
    configs = configs or {limit: choose_config(architecture, shape, limit) for limit in row_limits(architecture, shape)}
    return Routine(
        inputs=("x", *shape.layouts),
        outputs={"out": shape.n // 2 if shape.gate else shape.n},
        sizes={ROWS: (0, 0)},
        variants=tuple(_variant(kernels, shape.for_rows(limit), config, limit) for limit, config in configs.items()),
    )


def row_limits(architecture: Architecture, shape: GemmShape) -> list[int | None]:
    """The largest row count of each of a linear's configs. The last takes any."""
    finer = architecture.has_wgmma and shape.n * shape.k >= _FEWEST_WEIGHTS_FOR_FINER
    return [*sorted(_ROW_LIMITS + _FINER_ROW_LIMITS * finer), None]


def _variant(kernels: KernelSet, shape: GemmShape, config: GemmConfig, max_rows: int | None) -> Variant:
    """The GEMM, after the quantisation of its activations if it takes 8-bit ones.

    Their scales and codes go in the workspace, behind the GEMM's own part.
    """
    product = config.variant(kernels, shape, max_rows)
    if not shape.rounds_activations:
        return product
    stride = shape.chunks * CHUNK
    # A block also reads the scales of its rows that lie past the last.
    sizes = {"row_scales": 4 * 2 * MAX_ROWS, "row_codes": stride * (product.max_rows or MAX_ROWS)}
    scratch, end = scratch_after(product.workspace_bytes, sizes)
    quantise = quantise_rows(kernels, shape.k, stride, shape.activations, interleaved=shape.kernel.requantises)
    return replace(product, launches=(quantise, *product.launches), workspace_bytes=end, scratch=scratch)


def choose_config(architecture: Architecture, shape: GemmShape, max_rows: int | None) -> GemmConfig:
    """The config for that many rows, by rules from `benchmarks/gemm_configs.py` on an H200.

    Other cards are unmeasured.
    """
    shape = shape.for_rows(max_rows)
    if max_rows is not None and max_rows <= _most_rows_for_mma(architecture, shape):
        config = _one_block_per_sm(architecture, shape, max_rows)
    elif architecture.has_wgmma:
        config = _wgmma(architecture, shape, max_rows)
    else:
        config = _mma(architecture, shape, max_rows)
    return with_deepest_pipeline(architecture, shape, config)


def config_for_tiles(architecture: Architecture, shape: GemmShape, average: float) -> GemmConfig:
    """For a grouped GEMM whose experts have that many rows on average. A tile has room for somewhat more.

    The tiles are enough to fill the card, so K is not split.
    """
    config: GemmConfig
    if architecture.has_wgmma:
        wanted = average + 3 * math.sqrt(average)
        rows = next((rows for rows in _TILE_HEIGHTS if rows >= wanted), _TILE_HEIGHTS[-1])
        config = WgmmaConfig(rows=rows, tiles=1, warpgroups=2, stages=8, blocks_per_sm=2 if rows <= 64 else 1)
        if not config.fits_registers(shape):
            config = replace(config, blocks_per_sm=1)
    else:
        rows = min(max(2 ** math.ceil(math.log2(1.5 * average)), 8), 64)
        config = replace(_mma(architecture, shape, rows), teams=1, split_k=1)
    return with_deepest_pipeline(architecture, shape, config)


def _most_rows_for_mma(architecture: Architecture, shape: GemmShape) -> int:
    """Where the few-row kernel ends. Each of its blocks reads all of x, which at 16 rows outweighs a narrow weight."""
    narrow = _is_small(shape) or shape.tiles <= 3 * architecture.processors
    return 8 if architecture.has_wgmma and shape.is_w4a16 and narrow else 16


def _is_small(shape: GemmShape) -> bool:
    """Whether reading its 4-bit weights takes only a few microseconds, so that starting and ending count for more."""
    return shape.n * shape.k <= 2**25


def with_deepest_pipeline(architecture: Architecture, shape: GemmShape, config: GemmConfig) -> GemmConfig:
    """The config with as many pipeline stages as are of use and fit in shared memory, and at least one."""
    steps = math.ceil(shape.chunks / config.parts)
    budget = (architecture.shared_bytes + _RESERVED_BYTES) // config.blocks_per_sm - _RESERVED_BYTES
    deepest_first = (replace(config, stages=stages) for stages in range(min(config.stages, max(steps, 2)), 1, -1))
    return next((choice for choice in deepest_first if choice.shared_bytes(shape) <= budget), replace(config, stages=1))


def with_fastest_instructions(architecture: Architecture, shape: GemmShape, config: MmaConfig) -> MmaConfig:
    """The config with TMA and a product made for one row, where the card and the format allow them."""
    whole_groups = shape.kernel.zero_points and shape.format == Int4(CHUNK)
    fixed_point = config.rows == 1 and whole_groups and architecture.number >= 80
    by_columns = config.rows == 1 and isinstance(shape.format, Fp4) and not architecture.is_volta
    return replace(config, bulk=architecture.has_wgmma, fixed_point=fixed_point, by_columns=by_columns)


def _one_block_per_sm(architecture: Architecture, shape: GemmShape, rows: int) -> GemmConfig:
    """For few rows, where the GEMM is memory-bound: every SM gets an equal share of the weights."""
    tiles, row_tiles = shape.tiles, math.ceil(rows / 8)
    most_per_warp = 4 // row_tiles if architecture.is_volta else _MOST_TILES
    # Every block reads all of its inputs. Where those would outweigh its weights, two blocks halve them.
    split_k = 2 if rows > 8 and shape.chunks >= 64 and tiles <= 3 * architecture.processors else 1
    share = math.ceil(tiles * split_k / architecture.processors)
    most = min(4 * most_per_warp, architecture.shared_bytes // (5 * shape.kernel.record_bytes))
    share = math.ceil(share / math.ceil(share / most))
    team_warps = max(split_k, math.ceil(share / most_per_warp))
    per_warp = math.ceil(share / team_warps)
    warps = 16 if per_warp * row_tiles <= (2 if architecture.is_volta else 4) else 8  # as the registers allow
    config = MmaConfig(rows=rows, tiles=per_warp, team_warps=team_warps, teams=1, split_k=split_k, stages=2)
    config = with_fastest_instructions(architecture, shape, config)
    if rows > 1 and shape.chunks <= 32:  # adding up more teams' sums would take longer than they save
        warps = 8
    teams = min(warps // team_warps, shape.chunks, architecture.shared_bytes // config.shared_bytes(shape))
    config = replace(config, teams=max(teams, 1), stages=4)
    if config.by_columns and architecture.has_dependent_launch and share <= 3:
        # Registers hold one chunk, so a narrow block needs fewer stages, and other kernels can share its SM.
        if not _is_small(shape):  # three stages keep a second block of this GEMM off that SM
            return replace(config, stages=3)
        return replace(config, stages=2, blocks_per_sm=2) if share <= 2 else replace(config, stages=1)
    return config


def _wgmma(architecture: Architecture, shape: GemmShape, max_rows: int | None) -> GemmConfig:
    """For Hopper: large output tiles if they fill the card; otherwise small ones, several to an SM, with split-K."""
    rows = max_rows or MAX_ROWS
    height = 8 * math.ceil(rows / math.ceil(rows / 128) / 8)  # equal blocks of up to 128 rows
    small = WgmmaConfig(rows=height, tiles=1, warpgroups=1, stages=8, blocks_per_sm=2)
    if rows <= 32 and shape.is_w4a16:  # unpacking bounds these, so an SM needs more of it under way
        small = replace(small, blocks_per_sm=4, stages=6) if _is_small(shape) else replace(small, tiles=2, stages=6)
    elif rows <= 64 and small.output_tiles(shape, rows) > 2 * architecture.processors:
        return replace(small, warpgroups=2)
    output_tiles, slots = small.output_tiles(shape, rows), small.blocks_per_sm * architecture.processors
    if rows > 64 and 2 * output_tiles > slots:
        choices = _large_tiles(architecture, shape, max_rows)
        return min(choices, key=lambda config: _estimate_cycles(architecture, shape, rows, config))
    # A cluster must lie within one group of SMs, so clusters of more than two cannot use every slot.
    split_k = max(min(slots // output_tiles, 2), 3 * slots // 4 // output_tiles) if max_rows else 1
    return replace(small, split_k=_worthwhile(split_k, shape))


def _large_tiles(architecture: Architecture, shape: GemmShape, max_rows: int | None) -> Iterator[WgmmaConfig]:
    """The configs of one block to an SM whose sums fit the registers."""
    for rows, (tiles, warpgroups) in itertools.product(range(96, 257, 32), ((1, 2), (1, 3), (2, 2))):
        config = WgmmaConfig(rows=rows, tiles=tiles, warpgroups=warpgroups, stages=8)
        if config.fits_registers(shape):
            yield config
            if max_rows and warpgroups == 2 and 2 * config.output_tiles(shape, max_rows) <= architecture.processors:
                yield replace(config, split_k=_worthwhile(2, shape))


def _estimate_cycles(architecture: Architecture, shape: GemmShape, rows: int, config: WgmmaConfig) -> float:
    """The time of one block to an SM, by a fit to an H200.

    Output tiles run in waves, and the last wave takes as long as any, however few SMs it fills. So this favours a tile
    that divides the output into whole waves.
    """
    waves = math.ceil(config.output_tiles(shape, rows) * config.split_k / architecture.processors)
    # Both are for a slice of 64 features. 8-bit products are fast enough for the unpacking to show.
    chunk = 150 + 1.35 * config.rows if shape.rounds_activations else 40 + 4 * config.rows
    epilogue = config.rows * (20 if config.split_k > 1 else 8)
    slices = config.block_features / 64
    return waves * (shape.chunks / config.split_k * (slices * chunk + 120) + slices * epilogue)


def _mma(architecture: Architecture, shape: GemmShape, max_rows: int | None) -> MmaConfig:
    rows = min(max_rows or 64, 64)
    config = MmaConfig(rows=rows, tiles=2, team_warps=4, teams=2 if rows < 64 else 1, stages=4)
    if shape.kernel.promotes and rows == 64:  # two sets of sums for two tiles would spill
        config = replace(config, tiles=1, team_warps=8)
    if architecture.is_volta:
        config = replace(config, rows=32, team_warps=8, teams=1, stages=2)
    split_k = architecture.processors // config.output_tiles(shape, max_rows) if max_rows else 1
    return replace(config, split_k=_worthwhile(split_k, shape))


def _worthwhile(split_k: int, shape: GemmShape) -> int:
    """Caps split-K, since its reduction costs about as much as multiplying four chunks."""
    return max(1, min(split_k, 6, shape.chunks // 4))
