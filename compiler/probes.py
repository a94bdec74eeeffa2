"""Makes the probes, and measures how far from them each correct plan may stray."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.formats.int8 import Int8Weight
from lmkiln.artifacts.plans import DTYPES, PlanKey
from lmkiln.artifacts.probes import Deviation, Probe, row_errors, sketch
from lmkiln.compiler.ir.evaluator import EXACT, Arithmetic, Evaluator, Progress
from lmkiln.compiler.ir.graph import op_of
from lmkiln.compiler.ir.ops import Linear, Op, W8A8Linear

PROBE_LENGTHS = (140, 23)  # the first spans three pages of 64; neither fills a tile

# A device rounds in other places than the evaluator does, so its errors are another draw of about the same size.
_MARGINS = Deviation(worst=4, median=3)
_FLOOR = 1e-3  # float32 differs by the order of its sums alone, which rounding the evaluator does not show


@dataclass(frozen=True)
class _DividedArithmetic(Arithmetic):
    """A rank rounds its part of a token's activations with a scale of its own."""

    ranks: int = 1

    def run(self, op: Op, x: Tensor, *others: Tensor) -> list[Tensor]:
        if not isinstance(op, W8A8Linear):
            return super().run(op, x, *others)
        codes, scales, *bias = others
        rounded = torch.cat([Int8Weight.nearest(part).dequantise() for part in x.tensor_split(self.ranks, 1)], 1)
        return super().run(Linear(), rounded, Int8Weight(codes, scales).dequantise(), *bias)


def make_probes(
    graphs: Mapping[int, ir.Graph],
    sequences: Sequence[list[int]],
    keys: Collection[PlanKey],
    device: torch.device,
    progress: Progress,
) -> tuple[dict[int, list[Probe]], dict[PlanKey, Deviation]]:
    """From a graph for each KV precision: the probes for each, and a tolerance for each plan."""
    imitations = {key: (key.kv_bits, _arithmetic_of(key, graphs[key.kv_bits])) for key in keys}
    runs = list(dict.fromkeys([*((bits, EXACT) for bits in graphs), *imitations.values()]))
    sketches = {}
    for done, (bits, arithmetic) in enumerate(runs):
        evaluator = Evaluator(sequences, device, arithmetic)
        logits = evaluator.logits(graphs[bits], lambda share: progress((done + share) / len(runs)))  # noqa: B023
        sketches[bits, arithmetic] = [sketch(rows) for rows in logits]

    probes = {bits: [Probe(*pair) for pair in zip(sequences, sketches[bits, EXACT], strict=True)] for bits in graphs}
    errors = {
        key: row_errors(torch.cat(sketches[run]), torch.cat(sketches[key.kv_bits, EXACT]))
        for key, run in imitations.items()
    }
    return probes, {key: tolerance_for(Deviation.of(seen)) for key, seen in errors.items()}


def _arithmetic_of(key: PlanKey, graph: ir.Graph) -> Arithmetic:
    # Where activations become integers, the last bit of a float32 sum can tip a code, and that tips others after it.
    jitter = key.dtype == "float32" and any(op_of(node).rounds_activations for node in graph)
    if key.tp > 1 and any(isinstance(op_of(node), W8A8Linear) for node in graph):
        return _DividedArithmetic(DTYPES[key.dtype], jitter, key.int8_products, key.tp)
    return Arithmetic(DTYPES[key.dtype], jitter, key.int8_products)


def tolerance_for(seen: Deviation) -> Deviation:
    return Deviation(round(_MARGINS.worst * seen.worst + _FLOOR, 4), round(_MARGINS.median * seen.median + _FLOOR, 4))
