"""Continuous batching with chunked prefill. It deals in lengths and page numbers, and never sees a tensor."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lmkiln.artifacts.plans import pages_for
from lmkiln.runtime.pages import PageAllocator


@dataclass(eq=False, kw_only=True)
class Job:
    """cached <= length <= max_length"""

    length: int  # the prompt, and every token sampled or about to be
    max_length: int
    cached: int = 0  # tokens whose keys and values are in the cache, or about to be
    pages: list[int] = field(default_factory=list)


AnyJob = TypeVar("AnyJob", bound=Job)


@dataclass(frozen=True, slots=True)
class Turn(Generic[AnyJob]):
    """A job's tokens [start, end) in one step."""

    job: AnyJob
    start: int
    end: int
    samples: bool


class Scheduler(Generic[AnyJob]):
    """First come, first served. When pages run out, the youngest job gives its own back and later starts again."""

    def __init__(self, pages: PageAllocator, page_size: int, max_tokens: int, max_sequences: int) -> None:
        assert max_sequences <= max_tokens
        self.pages = pages
        self._page_size = page_size
        self._max_tokens = max_tokens
        self._max_sequences = max_sequences
        self._waiting: deque[AnyJob] = deque()
        self._running: list[AnyJob] = []  # oldest first; only the last can be part-way through its prompt

    @property
    def jobs(self) -> list[AnyJob]:
        return [*self._running, *self._waiting]

    def add(self, job: AnyJob) -> None:
        assert job.length < job.max_length <= self.pages.count * self._page_size
        self._waiting.append(job)

    def remove(self, job: AnyJob) -> None:
        (self._running if job.pages else self._waiting).remove(job)
        self._release(job)

    def schedule(self) -> list[Turn[AnyJob]]:
        """The next step. Jobs advance as if it had run, so the step after can be planned while it does."""
        turns: list[Turn[AnyJob]] = []
        budget, preempted, index = self._max_tokens, False, 0
        while budget and (index < len(self._running) or (not preempted and self._admit())):
            job = self._running[index]
            if job.length < job.max_length:  # otherwise its last token is on its way
                if self._pages_lacking(job) > self.pages.free:
                    self._preempt_youngest()
                    preempted = True
                    continue
                turns.append(self._advance(job, budget))
                budget -= turns[-1].end - turns[-1].start
            index += 1
        return turns

    def _admit(self) -> bool:
        has_room = bool(self._waiting) and len(self._running) < self._max_sequences
        if not has_room or self._pages_lacking(job := self._waiting[0]) > self.pages.free:
            return False
        job.pages += self.pages.take(self._pages_lacking(job))
        self._running.append(self._waiting.popleft())
        return True

    def _advance(self, job: AnyJob, budget: int) -> Turn[AnyJob]:
        if lacking := self._pages_lacking(job):
            job.pages += self.pages.take(lacking)
        end = min(job.length, job.cached + budget)
        turn = Turn(job, job.cached, end, samples=end == job.length)
        job.cached = end
        job.length += turn.samples
        return turn

    def _preempt_youngest(self) -> None:
        job = self._running.pop()
        self._release(job)
        self._waiting.appendleft(job)

    def _release(self, job: AnyJob) -> None:
        self.pages.give_back(job.pages)
        job.pages, job.cached = [], 0

    def _pages_lacking(self, job: AnyJob) -> int:
        return pages_for(job.length, self._page_size) - len(job.pages)
