"""Makes the probes, and measures how far from them each correct plan may stray."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.image_inputs import probe_tiles
from lmkiln.artifacts.images import ImageTiling, VisionConfig
from lmkiln.artifacts.plans import DTYPES, PlanKey
from lmkiln.artifacts.probes import Deviation, Probe, row_errors, sketch
from lmkiln.compiler.ir.evaluator import (
    EXACT,
    Arithmetic,
    Progress,
    evaluate_features,
    evaluate_side_by_side,
)
from lmkiln.compiler.ir.feeds import tile_feed
from lmkiln.compiler.ir.graph import op_of
from lmkiln.compiler.ir.linears import linears_of
from lmkiln.compiler.ir.ops.base import Op
from lmkiln.compiler.ir.ops.recurrent import DeltaNet
from lmkiln.compiler.ir.ops.routing import Route

PROBE_LENGTHS = (140, 23)  # the first spans three pages of 64; neither fills a tile

# A device rounds in other places than the evaluator does, so its errors are another draw of about the same size.
_MARGINS = Deviation(worst=4, median=3)
_FLIP_MARGIN = 1.5  # a device flips only some of the near-ties, but perhaps in another company
# What rounding to each type can add to one of a router's logits, over their standard deviation.
_NEAR_TIES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_NONE = Deviation(0, 0)
_PROBE_TILES = 2  # so that a tile that sees its neighbour is caught
_PROBE_SQUARES = (7, 5)  # which fill no whole number of windows
_FLOOR = 1e-3  # float32 differs by the order of its sums alone, which rounding the evaluator does not show


def make_probes(
    exact: Mapping[int, ir.Graph],
    planned: Mapping[PlanKey, ir.Graph],
    sequences: Sequence[list[int]],
    device: torch.device,
    progress: Progress,
) -> tuple[dict[int, list[Probe]], dict[PlanKey, Deviation]]:
    """Probes for each KV precision, from its `exact` graph, and a tolerance for each plan, from the graph it runs."""
    graphs = {_Run.of(graph, EXACT): graph for graph in exact.values()}
    imitations = {key: _Run.of(graph, arithmetic_of(key, graph)) for key, graph in planned.items()}
    graphs |= {run: planned[key] for key, run in imitations.items()}
    doubts = {key: _Run.of(exact[key.kv_bits], _near_ties(run)) for key, run in imitations.items()}
    graphs |= {run: exact[key.kv_bits] for key, run in doubts.items()}
    variants = [(graph, run.arithmetic) for run, graph in graphs.items()]
    logits = zip(graphs, evaluate_side_by_side(variants, sequences, device, progress), strict=True)
    sketches = {run: [sketch(rows) for rows in by_sequence] for run, by_sequence in logits}
    expected = {bits: sketches[_Run.of(graph, EXACT)] for bits, graph in exact.items()}

    def deviation(key: PlanKey, run: _Run) -> Deviation:
        return Deviation.of(row_errors(torch.cat(sketches[run]), torch.cat(expected[key.kv_bits])))

    probes = {bits: [Probe(*pair) for pair in zip(sequences, rows, strict=True)] for bits, rows in expected.items()}
    return probes, {key: tolerance_for(deviation(key, imitations[key]), deviation(key, doubts[key])) for key in planned}


class _Run(NamedTuple):
    """What decides an evaluation's result, so that plans that round alike share one."""

    ops: tuple[Op, ...]
    arithmetic: Arithmetic

    @classmethod
    def of(cls, graph: ir.Graph, arithmetic: Arithmetic) -> "_Run":
        return cls(tuple(map(op_of, graph)), arithmetic)


def arithmetic_of(key: PlanKey, graph: Sequence[ir.Node]) -> Arithmetic:
    # Where activations become integers, the last bit of a float32 sum can tip a code, and that tips others after it.
    jitter = key.dtype == "float32" and any(op_of(node).rounds_activations for node in graph)
    ranks = key.tp if any(linear.op.rounds_activations for linear in linears_of(graph)) else 1
    return Arithmetic(DTYPES[key.dtype], jitter, key.int8_products, ranks)


def _near_ties(imitation: _Run) -> Arithmetic:
    """Exact, but for flipping every choice of experts that the imitated rounding could. With no router, just exact.

    A flip is a jump, and where flips are few the imitation may have none while the device has one.
    """
    if not any(isinstance(op, Route) for op in imitation.ops):
        return EXACT
    arithmetic = imitation.arithmetic
    coarse = arithmetic.int8_products or any(op.rounds_activations for op in imitation.ops)
    if arithmetic.dtype == torch.float16:  # a recurrent head's norm magnifies its rounding several times
        coarse |= any(isinstance(op, DeltaNet) for op in imitation.ops)
    return Arithmetic(near_tie=_NEAR_TIES[torch.bfloat16 if coarse else arithmetic.dtype])


def tolerance_for(seen: Deviation, flipped: Deviation = _NONE) -> Deviation:
    """From what rounding did, and from what flipping every near-tie did."""
    worst = max(_MARGINS.worst * seen.worst, seen.worst + _FLIP_MARGIN * flipped.worst)
    median = max(_MARGINS.median * seen.median, seen.median + _FLIP_MARGIN * flipped.median)
    return Deviation(round(worst + _FLOOR, 4), round(median + _FLOOR, 4))


def make_tower_probes(
    tower: ir.Graph, config: VisionConfig, dtypes: Collection[str], device: torch.device
) -> tuple[Tensor, Tensor, dict[str, Deviation]]:
    """Tiles, the sketch of each one's features, and how far from those a correct plan of each type may stray."""
    pixels = made_up_tiles(config.tiling, *_PROBE_SQUARES)
    feed = tile_feed(probe_tiles(pixels, config.tiling), config)
    sketches = {
        dtype: sketch(evaluate_features(tower, feed, device, Arithmetic(DTYPES[dtype])))
        for dtype in dict.fromkeys(["float32", *dtypes])
    }
    expected = sketches["float32"]
    tolerances = {dtype: tolerance_for(Deviation.of(row_errors(sketches[dtype], expected))) for dtype in dtypes}
    return pixels, expected, tolerances


def made_up_tiles(tiling: ImageTiling, rows: int, columns: int) -> Tensor:
    """Patches of colour with a little grain, so that activations are nearer a photograph's than noise would be.

    At native resolution each has that many squares.
    """
    shape = (rows * tiling.size, columns * tiling.size) if tiling.is_native else (tiling.size, tiling.size)
    generator = torch.Generator().manual_seed(0)
    colours = F.interpolate(torch.rand(_PROBE_TILES, 3, 7, 7, generator=generator), shape, mode="bilinear")
    grain = torch.rand(colours.shape, generator=generator)
    return (224 * colours + 31 * grain).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
