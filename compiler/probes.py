"""Makes the probes, and measures how far from them a correct plan of each dtype may stray."""

from collections.abc import Collection, Sequence

import onnx_ir as ir
import torch

from lmkiln.artifacts.plans import DTYPES
from lmkiln.artifacts.probes import Deviation, Probe, row_errors, sketch
from lmkiln.compiler.ir.evaluator import Evaluator, Progress

PROBE_LENGTHS = (140, 23)  # the first spans three pages of 64; neither fills a tile

# A device rounds in other places than the evaluator does, so its errors are another draw of about the same size.
_MARGINS = Deviation(worst=4, median=3)
_FLOOR = 1e-3  # float32 differs by the order of its sums alone, which rounding the evaluator does not show


def make_probes(
    graph: ir.Graph, sequences: Sequence[list[int]], dtypes: Collection[str], device: torch.device, progress: Progress
) -> tuple[list[Probe], dict[str, Deviation]]:
    """The probes, and a tolerance for each dtype."""
    precisions = sorted({"float32", *dtypes})
    sketches = {}
    for done, dtype in enumerate(precisions):
        evaluator = Evaluator(sequences, device, DTYPES[dtype])
        logits = evaluator.logits(graph, lambda share: progress((done + share) / len(precisions)))  # noqa: B023
        sketches[dtype] = [sketch(rows) for rows in logits]

    exact = torch.cat(sketches["float32"])
    probes = [Probe(*probe) for probe in zip(sequences, sketches["float32"], strict=True)]
    return probes, {dtype: _tolerance(Deviation.of(row_errors(torch.cat(sketches[dtype]), exact))) for dtype in dtypes}


def _tolerance(seen: Deviation) -> Deviation:
    return Deviation(round(_MARGINS.worst * seen.worst + _FLOOR, 4), round(_MARGINS.median * seen.median + _FLOOR, 4))
