"""Logits processors: repetition, presence and frequency penalties, biases, a minimum length and grammar masks."""

import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.sampling.sampler import upload


class Penalties:
    """The few tokens whose logits one request changes, kept up as it grows, so a step only has to copy them.

    A logit moves towards -inf by its `scales`, as transformers' repetition penalty does, and then gains its `offsets`.
    """

    def __init__(self, sampling: SamplingParams, prompt: Iterable[int], end_ids: Collection[int]) -> None:
        self.token_ids, self.scales, self.offsets = array("i"), array("f"), array("f")
        self._sampling = sampling
        self._slots: dict[int, int] = {}
        self._counts: Counter[int] = Counter()  # in the answer
        self._length = 0
        self._banned = end_ids if sampling.min_new_tokens else ()
        if sampling.repetition_penalty != 1:
            for token in set(prompt):
                self.scales[self._slot(token)] = sampling.repetition_penalty
        for token in (*sampling.logit_bias, *self._banned):
            self._set_offset(token)

    def count(self, token: int) -> None:
        self._length += 1
        if self._sampling.penalised:
            self._counts[token] += 1
            self.scales[self._slot(token)] = self._sampling.repetition_penalty
            self._set_offset(token)
        if self._length == self._sampling.min_new_tokens:
            allowed, self._banned = self._banned, ()
            for end in allowed:
                self._set_offset(end)

    def _set_offset(self, token: int) -> None:
        sampling, count = self._sampling, self._counts[token]
        penalty = sampling.presence_penalty * (count > 0) + sampling.frequency_penalty * count
        offset = sampling.logit_bias.get(token, 0) - penalty
        self.offsets[self._slot(token)] = -math.inf if token in self._banned else offset

    def _slot(self, token: int) -> int:
        if token not in self._slots:
            self._slots[token] = len(self.token_ids)
            self.token_ids.append(token)
            self.scales.append(1)
            self.offsets.append(0)
        return self._slots[token]


def apply_logits_processors(logits: Tensor, penalties: Mapping[int, Penalties], masks: Mapping[int, bytes]) -> Tensor:
    """A copy of `logits` with penalties and masks applied.

    Both are keyed by row; a mask has a bit for each allowed token.
    """
    penalties = {row: table for row, table in penalties.items() if table.token_ids}
    if not penalties and not masks:
        return logits
    scores = logits.to(torch.float32, copy=True)
    if penalties:
        _adjust(scores, list(penalties), list(penalties.values()))
    if masks:
        _mask(scores, list(masks), list(masks.values()))
    return scores


def _adjust(scores: Tensor, rows: Sequence[int], tables: Sequence[Penalties]) -> None:
    starts = np.repeat(np.multiply(rows, scores.shape[1]), [len(table.token_ids) for table in tables])
    ids = np.frombuffer(b"".join([table.token_ids for table in tables]), np.intc)
    columns = b"".join([*(table.scales for table in tables), *(table.offsets for table in tables)])
    places = upload(starts + ids, torch.int64, scores.device)
    scales, offsets = upload(np.frombuffer(columns, np.float32), torch.float32, scores.device).chunk(2)
    flat = scores.view(-1)
    found = flat.gather(0, places)
    flat.scatter_(0, places, torch.where(found < 0, found * scales, found / scales) + offsets)


def _mask(scores: Tensor, rows: Sequence[int], masks: Sequence[bytes]) -> None:
    device = scores.device
    packed = upload(np.stack([np.frombuffer(mask, np.uint8) for mask in masks]), torch.uint8, device)
    allowed = (packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1).flatten(1)
    indices = upload(rows, torch.int64, device)
    scores.index_copy_(0, indices, scores[indices].masked_fill_(allowed[:, : scores.shape[1]] == 0, -math.inf))
