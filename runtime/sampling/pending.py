"""A step's sampled tokens and their scores, on their way from the device to the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lmkiln.runtime.sampling.base import Row, Sampler, upload
from lmkiln.runtime.sampling.logprobs import PendingScores
from lmkiln.runtime.sampling.scores import TokenScore


class Sampled(NamedTuple):
    token: int
    peak: float  # the row's largest score, which shows NaN and overflow
    score: TokenScore | None  # if its request wants logprobs


class PendingTokens:
    """Starts choosing a token for each row of the logits."""

    def __init__(self, sampler: Sampler, logits: Tensor, rows: Sequence[Row]) -> None:
        self._choices = sampler.choose(logits, rows)
        self.on_device = self._choices.on_device
        wanted = {index: row.params.logprobs for index, row in enumerate(rows) if row.params.logprobs is not None}
        self._scored, self._scores = list(wanted), None
        if wanted:
            chosen = self.on_device[upload(self._scored, torch.int64, logits.device)]
            self._scores = PendingScores(logits, self._scored, chosen, list(wanted.values()))

    def read(self) -> list[Sampled]:
        """Once the device has reached the end of the step."""
        scores = dict(zip(self._scored, self._scores.read(), strict=True)) if self._scores else {}
        pairs = zip(self._choices.tokens.tolist(), self._choices.peaks.tolist(), strict=True)
        return [Sampled(token, peak, scores.get(index)) for index, (token, peak) in enumerate(pairs)]
