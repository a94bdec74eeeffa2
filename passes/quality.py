"""What a pass cost: one graph's predictions against another's."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
import torch.nn.functional as F

from lmkiln.artifacts.manifest import Quality
from lmkiln.compiler.ir.evaluator import Evaluator, Progress


def measure_quality(
    original: ir.Graph, changed: ir.Graph, sequences: Sequence[Sequence[int]], device: torch.device, progress: Progress
) -> Quality:
    """Scores each position that predicts a token of its sequence, so all but the last."""
    expected = Evaluator(sequences, device).logits(original, lambda share: progress(share / 2))
    actual = Evaluator(sequences, device).logits(changed, lambda share: progress((1 + share) / 2))
    divergence, agreements, tokens = 0.0, 0, 0
    for before, after in zip(expected, actual, strict=True):
        before, after = before[:-1].log_softmax(-1), after[:-1].log_softmax(-1)
        divergence += float(F.kl_div(after, before, reduction="sum", log_target=True))
        agreements += int((before.argmax(-1) == after.argmax(-1)).sum())
        tokens += len(before)
    return Quality(kl=divergence / tokens, top1_agreement=agreements / tokens, tokens=tokens)
