"""Measures what quantisation cost: KL divergence and top-1 agreement between two graphs' predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.manifest import Quality
from lmkiln.compiler.ir.evaluator import Progress, evaluate_logits, part_of


@dataclass
class QualityMeter:
    """Accumulates KL divergence and top-1 agreement over batches of logits."""

    divergence: float = 0.0
    agreements: int = 0
    tokens: int = 0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """Both are logits, [tokens, vocabulary]."""
        before, after = expected.log_softmax(-1), actual.log_softmax(-1)
        self.divergence += float(F.kl_div(after, before, reduction="sum", log_target=True))
        self.agreements += int((before.argmax(-1) == after.argmax(-1)).sum())
        self.tokens += len(before)

    def quality(self) -> Quality:
        return Quality(max(self.divergence / self.tokens, 0.0), self.agreements / self.tokens, self.tokens)


def measure_quality(
    original: ir.Graph,
    changed: Sequence[ir.Graph],
    sequences: Sequence[Sequence[int]],
    device: torch.device,
    progress: Progress,
) -> list[Quality]:
    """The quality of each changed graph against the original, over every position but a sequence's last."""
    graphs = [original, *changed]

    runs = [
        evaluate_logits(graph, sequences, device, progress=part_of(progress, index, len(graphs)))
        for index, graph in enumerate(graphs)
    ]
    tallies = [QualityMeter() for _ in changed]
    for expected, *actual in zip(*runs, strict=True):
        for tally, logits in zip(tallies, actual, strict=True):
            tally.add(expected[:-1], logits[:-1])
    return [tally.quality() for tally in tallies]
