"""Continuous batching with chunked prefill. It deals in lengths and page numbers, and never sees a tensor."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lmkiln.artifacts.plans import pages_for
from lmkiln.runtime.core.block_manager import BlockManager

_SCORED_TOKENS = 256  # in one step, since each takes a row of logits


@dataclass(eq=False, kw_only=True)
class SequenceState:
    """What the scheduler knows of a sequence. Always, published * page size <= cached <= length <= max_length."""

    length: int  # the prompt, and every token sampled or about to be
    max_length: int
    cached: int = 0  # tokens whose keys and values are in the cache, or about to be
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)  # of its leading full pages; with none, it shares nothing
    published: int = 0  # pages
    reused: int | None = None  # tokens that it found in the cache when it was first admitted
    scoring: bool = False  # every token of the prompt has yet to give logits, so none may be reused


AnySequence = TypeVar("AnySequence", bound=SequenceState)


@dataclass(frozen=True, slots=True)
class ScheduledSeq(Generic[AnySequence]):
    """A sequence's tokens [start, end) in one step."""

    sequence: AnySequence
    start: int
    end: int
    samples: bool
    scores: bool

    @property
    def outputs(self) -> int:
        return self.end - self.start if self.scores else int(self.samples)


class Scheduler(Generic[AnySequence]):
    """First come, first served. When pages run out, the youngest sequence is preempted, and later recomputed."""

    def __init__(self, pages: BlockManager, page_size: int, max_tokens: int, max_sequences: int) -> None:
        assert max_sequences <= max_tokens
        self.pages = pages
        self.preemptions = 0
        self.waiting: deque[AnySequence] = deque()
        self.running: list[AnySequence] = []  # oldest first; only the last can be part-way through its prompt
        self._page_size = page_size
        self._max_tokens = max_tokens
        self._max_sequences = max_sequences
        self._filling: dict[bytes, int] = {}  # pages that the step being planned completes, by key

    @property
    def sequences(self) -> list[AnySequence]:
        return [*self.running, *self.waiting]

    def add(self, sequence: AnySequence) -> None:
        assert sequence.length < sequence.max_length <= self.pages.count * self._page_size
        self.waiting.append(sequence)

    def remove(self, sequence: AnySequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[ScheduledSeq[AnySequence]]:
        """Plans the next step. Sequences advance as if it had run, so the step after can be planned while it does."""
        scheduled: list[ScheduledSeq[AnySequence]] = []
        budget, preempted, index = self._max_tokens, False, 0
        self._filling = {}
        while budget and (index < len(self.running) or (not preempted and self._admit())):
            sequence = self.running[index]
            if sequence.length < sequence.max_length:  # otherwise its last token is on its way
                if lacking := pages_for(sequence.length, self._page_size) - len(sequence.pages):
                    if lacking > self.pages.free:
                        self._preempt_youngest()
                        preempted = True
                        continue
                    sequence.pages += self.pages.take(lacking)
                if sequence.scoring:
                    budget = min(budget, _SCORED_TOKENS)
                scheduled.append(self._advance(sequence, budget))
                budget -= scheduled[-1].end - scheduled[-1].start
            index += 1
        # Only now, because an executor need not write a step's keys and values before that step reads the cache.
        for key, page in self._filling.items():
            self.pages.publish(page, key)
        return scheduled

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence = self.waiting[0]
        keys = (
            [] if sequence.scoring else sequence.page_keys[: (sequence.length - 1) // self._page_size]
        )  # the last token must run
        shared, needed = self.pages.find(keys), pages_for(sequence.length, self._page_size)
        if len(shared) < len(keys) and keys[len(shared)] in self._filling:
            return False  # a step from now, it can share that page too
        if not self.pages.can_take(needed, shared):
            return False
        sequence.pages, sequence.published = self.pages.take(needed, shared), len(shared)
        sequence.cached = len(shared) * self._page_size
        if sequence.reused is None:
            sequence.reused = sequence.cached
        self.running.append(self.waiting.popleft())
        return True

    def _advance(self, sequence: AnySequence, budget: int) -> ScheduledSeq[AnySequence]:
        end = min(sequence.length, sequence.cached + budget)
        entry = ScheduledSeq(sequence, sequence.cached, end, end == sequence.length, sequence.scoring)
        sequence.cached = end
        if entry.samples:
            sequence.length, sequence.scoring = end + 1, False
        while sequence.published < len(sequence.page_keys) and sequence.published < end // self._page_size:
            self._filling.setdefault(sequence.page_keys[sequence.published], sequence.pages[sequence.published])
            sequence.published += 1
        return entry

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: AnySequence) -> None:
        self.pages.release(sequence.pages)
        sequence.pages, sequence.cached, sequence.published = [], 0, 0
