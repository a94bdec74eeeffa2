"""A linear's LoRA update, with an adapter for each row. adapters/low_rank.cuh draws the launches."""

import itertools
import math
from dataclasses import dataclass, replace

from lmkiln.artifacts.plans import TILE_ROWS
from lmkiln.artifacts.programs.cuda import (
    ADAPTER_TILES,
    MAX_ROWS,
    ROWS,
    Extent,
    Launch,
    Routine,
    Variant,
    scratch_after,
)
from lmkiln.plugins.cuda.codegen import Constant, KernelSet
from lmkiln.plugins.ops import elementwise
from lmkiln.plugins.ops.gemm import gemm
from lmkiln.plugins.ops.gemm_configs import GemmConfigs, GemmShape

_WARPS = 8
_STEPS = 2  # of 32 inputs, in each warp of `lora_shrink`
_OPERANDS = ("a", "b", "tiles")
_EACH_TILE = Extent(factors={ADAPTER_TILES: 1})


@dataclass(frozen=True)
class LowRankShape:
    widths: tuple[int, ...]  # of the modules that the linear stacks
    k: int
    rank: int

    @property
    def splits(self) -> int:
        return math.ceil(self.k / (32 * _STEPS * _WARPS))

    @property
    def shrunk_bytes(self) -> int:
        """Of one row's `Shrunk`."""
        return 4 * self.splits * len(self.widths) * self.rank


def low_rank_update(kernels: KernelSet, shape: LowRankShape) -> Routine:
    """For a linear that a library has computed, as y. A step with no adapter only copies that."""
    width = sum(shape.widths)
    [copy] = elementwise.scale_add(kernels, width, 1.0, add=False).variants
    copy = replace(copy, launches=_renamed(copy.launches, "x", "y"), unadapted=True)
    scratch, end = scratch_after(0, {"shrunk": MAX_ROWS * shape.shrunk_bytes})
    adapted = Variant((_shrink(kernels, shape), _expand(kernels, shape, "y")), workspace_bytes=end, scratch=scratch)
    inputs = ("y", "x", *_OPERANDS)
    return Routine(inputs, {"out": width}, {ROWS: (0, 0), ADAPTER_TILES: (len(inputs) - 1, 0)}, (copy, adapted))


def adapted_gemm(kernels: KernelSet, linear: GemmShape, shape: LowRankShape, configs: GemmConfigs | None) -> Routine:
    """A quantised linear with its update. A step with no adapter launches just what the plain linear would.

    A gate must wait for the update. So the GEMM then runs without it, on the same weights.
    """
    plain, product = gemm(kernels, linear, configs), "product" if linear.gate else "out"
    shrink, expand = _shrink(kernels, shape), _expand(kernels, shape, product, linear.gate, linear.gate_limit)
    variants = [replace(variant, unadapted=True) for variant in plain.variants]
    for variant in gemm(kernels, replace(linear, gate=None, gate_limit=0), configs).variants:
        rows = variant.max_rows or MAX_ROWS
        sizes = {"shrunk": rows * shape.shrunk_bytes} | ({product: 2 * rows * linear.n} if linear.gate else {})
        scratch, end = scratch_after(variant.workspace_bytes, sizes)
        launches = (shrink, *_renamed(variant.launches, "out", product), expand)
        variants.append(replace(variant, launches=launches, workspace_bytes=end, scratch=variant.scratch | scratch))
    inputs = (*plain.inputs, *_OPERANDS)
    return Routine(inputs, plain.outputs, plain.sizes | {ADAPTER_TILES: (len(inputs) - 1, 0)}, tuple(variants))


def _shrink(kernels: KernelSet, shape: LowRankShape) -> Launch:
    return kernels.launch(
        "adapters/lora_shrink.cuh",
        _config(shape, K=shape.k, STEPS=_STEPS),
        [_EACH_TILE, len(shape.widths) * shape.rank // 16, shape.splits],
        32 * _WARPS,
        ["x", *_OPERANDS, "shrunk"],
        4 * _WARPS * TILE_ROWS * 16,
    )


def _expand(kernels: KernelSet, shape: LowRankShape, product: str, gate: str | None = None, limit: float = 0) -> Launch:
    ends = tuple(map(float, itertools.accumulate(shape.widths)))
    return kernels.launch(
        "adapters/lora_expand.cuh",
        _config(shape, part_end=ends, IN_PLACE=product == "out", **elementwise.gate_constants(gate, limit)),
        [_EACH_TILE, math.ceil(sum(shape.widths) / (2 if gate else 1) / (32 * _WARPS))],
        32 * _WARPS,
        [product, "shrunk", "b", "tiles", "out"],
        2 * TILE_ROWS * len(shape.widths) * shape.rank,
    )


def _config(shape: LowRankShape, **more: Constant) -> dict[str, Constant]:
    return {"N": sum(shape.widths), "PARTS": len(shape.widths), "RANK": shape.rank, "SPLITS": shape.splits, **more}


def _renamed(launches: tuple[Launch, ...], old: str, new: str) -> tuple[Launch, ...]:
    return tuple(launch.renamed(old, new) for launch in launches)
