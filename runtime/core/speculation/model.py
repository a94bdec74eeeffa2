"""Drafts with the artifact's second graph: a smaller model, or the checkpoint's own MTP layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lmkiln.artifacts.plans import LOGITS, PREVIOUS_STATES, VERIFIED_TOKENS
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.core.speculation.proposer import Proposer
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch, SeqSlice


@dataclass
class _Progress:
    pages: list[int]  # the request's own list, which preemption replaces
    cached: int  # positions that are right in the draft's cache


class ModelProposer(Proposer):
    """Takes the draft's likeliest token at each position.

    The draft's cache has the decoder's page numbers, so the scheduler need not know of it. It is filled only when a
    draft is wanted, so a busy server pays nothing for it but memory.
    """

    depth = 3

    def __init__(self, executor: Executor, vocabulary: int) -> None:
        """`vocabulary` is the sampler's. The draft's embedding may be padded to another size."""
        assert executor.drafter is not None
        self._executor, self._plan = executor, executor.drafter.plan
        self.most_requests = executor.drafter.max_sequences
        # An MTP layer's position holds the decoder's state there, and the token after.
        self._shift = int(PREVIOUS_STATES in self._plan.inputs)
        self._vocabulary = min(int(self._plan.outputs[LOGITS].shape[1]), vocabulary)
        self._progress: WeakKeyDictionary[Request, _Progress] = WeakKeyDictionary()
        self._keys: dict[int, bytes] = {}  # of the pages that the draft has filled

    def is_behind(self, request: Request) -> bool:
        return len(request.token_ids) - self._progress_of(request).cached > 2 * self._plan.page_size

    def propose(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        # The longest drafts go first, so that each step's sequences are the first of the last step's.
        order = sorted(range(len(requests)), key=lambda index: -counts[index])
        for request in requests:
            self._catch_up(request)
        seqs = [self._advance(requests[index], self._end(requests[index]), outputs=1) for index in order]
        chosen = [self._likeliest(Batch(seqs, drafting=True))]
        for drafted in range(1, max(counts)):
            going_on = (seq for seq, index in zip(seqs, order, strict=False) if counts[index] > drafted)
            seqs = [SeqSlice([0], seq.end, seq.pages) for seq in going_on]
            chosen.append(self._likeliest(Batch(seqs, chosen[-1][: len(seqs)], drafting=True)))

        tokens, drafts = iter(torch.cat(chosen).tolist()), [list[int]() for _ in requests]
        for step in chosen:
            for index in order[: len(step)]:
                drafts[index].append(next(tokens))
        return drafts

    def _likeliest(self, batch: Batch) -> Tensor:
        return self._executor.forward(batch)[:, : self._vocabulary].argmax(-1)

    def _end(self, request: Request) -> int:
        return len(request.token_ids) - self._shift

    def _catch_up(self, request: Request) -> None:
        """Runs what is too long to share a step with the other requests."""
        progress, end = self._progress_of(request), self._end(request)
        while end - progress.cached > VERIFIED_TOKENS:
            chunk = self._advance(request, min(progress.cached + self._plan.max_tokens, end - 1), outputs=0)
            self._executor.forward(Batch([chunk], drafting=True))

    def _advance(self, request: Request, end: int, outputs: int) -> SeqSlice:
        progress, size = self._progress_of(request), self._plan.page_size
        start, progress.cached = min(progress.cached, end - 1), end
        for index in range(start // size, len(request.pages)):
            is_full = (index + 1) * size <= end and index < len(request.page_keys)
            self._keys[request.pages[index]] = request.page_keys[index] if is_full else b""
        known = (
            min(token, self._vocabulary - 1) for token in request.token_ids[start + self._shift : end + self._shift]
        )
        return SeqSlice(list(known), start, request.pages, outputs)

    def _progress_of(self, request: Request) -> _Progress:
        progress = self._progress.get(request)
        if progress is None or progress.pages is not request.pages:
            shared = [self._keys.get(page) == key for page, key in zip(request.pages, request.page_keys, strict=False)]
            cached = [*shared, False].index(False) * self._plan.page_size
            progress = self._progress[request] = _Progress(request.pages, cached)
        return progress
