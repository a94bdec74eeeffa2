"""Continuous batching with chunked prefill. It deals in lengths and page numbers, and never sees a tensor."""

import heapq
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from lmkiln.artifacts.plans import pages_for
from lmkiln.runtime.core.block_manager import BlockManager

MAX_OVERTAKES = 16  # how many later requests may pass one that waits for pages, before all must wait behind it
_SCORED_TOKENS = 256  # in one step, since each takes a row of logits


@dataclass(eq=False)
class Caller:
    """The sequences that were added together, such as one request's `n` choices. They are admitted in order."""

    running: list[Any] = field(default_factory=list)
    waiting: deque[Any] = field(default_factory=deque)


@dataclass(eq=False, kw_only=True)
class SequenceState:
    """What the scheduler knows of a sequence. Always, published * page size <= cached <= length <= max_length."""

    length: int  # the prompt, and every token sampled or about to be
    max_length: int
    cached: int = 0  # tokens whose keys and values are in the cache, or about to be; while it waits, an estimate
    slot: int | None = None  # its row of the executor's tables, from admission until it gives its pages back
    pages: list[int] = field(default_factory=list)
    known_pages: int = 0  # how many of them the executor has been given
    page_keys: list[bytes] = field(default_factory=list)  # of its leading full pages; with none, it shares nothing
    published: int = 0  # pages
    reused: int | None = None  # tokens that it found in the cache when it was first admitted
    scoring: bool = False  # every token of the prompt has yet to give logits, so none may be reused
    caller: Caller = field(default_factory=Caller, repr=False)
    arrival: int = 0  # its number among all the sequences added
    overtaken: int = 0  # times, while it was first in line and lacked pages


AnySequence = TypeVar("AnySequence", bound=SequenceState)


@dataclass(slots=True)
class ScheduledSeq(Generic[AnySequence]):
    """A sequence's tokens [start, end) in one step."""

    sequence: AnySequence
    start: int
    end: int
    samples: bool
    scores: bool
    known_pages: int  # how many pages it had at its previous step since admission
    state_slots: tuple[int, ...] = ()  # as in `SeqSlice`
    window_pages: dict[int, int] = field(default_factory=dict)  # likewise
    draft: Sequence[int] = ()  # guesses at the tokens from `end` on, which the step runs too

    @property
    def outputs(self) -> int:
        return self.end - self.start if self.scores else self.samples + len(self.draft)


@dataclass
class _Planning(Generic[AnySequence]):
    """What has been decided of the step being planned."""

    budget: int = 0  # prompt tokens not yet granted
    scored_budget: int = _SCORED_TOKENS
    chunks: dict[AnySequence, int] = field(default_factory=dict)  # the tokens granted to each prompt
    filling: set[bytes] = field(default_factory=set)  # keys of the pages that those chunks complete
    preempted: set[AnySequence] = field(default_factory=set)


class Scheduler(Generic[AnySequence]):
    """Shares steps, slots and pages so that short requests are quick and none starves.

    - Every decoding sequence is in every step.
    - Of the step's budget for prompts, half goes to the one that is first in line, and the rest to the shortest.
    - A caller may fill every free slot, but gives slots up to one that holds at least two fewer.
    - When pages run out, the youngest sequence of the caller with the most is preempted, and later recomputed.
    """

    _drafts_cross_pages = True

    def __init__(
        self,
        pages: BlockManager,
        page_size: int,
        max_tokens: int,
        max_sequences: int,
        max_prefill_tokens: int | None = None,
    ) -> None:
        assert max_sequences <= max_tokens
        self.pages = pages
        self.max_prefill_tokens = min(max_prefill_tokens or max_tokens, max_tokens)  # in one step
        self.preemptions = 0
        self.waiting: set[AnySequence] = set()
        self._prefilling: list[AnySequence] = []
        self._decoding: list[AnySequence] = []  # in the order of the last step's logits
        self._queued: set[Caller] = set()  # those with a waiting sequence
        self._free_slots = list(reversed(range(max_sequences)))
        self._page_size = page_size
        self._max_tokens = max_tokens
        self._arrivals = itertools.count()
        self._stalled = False  # no prompt can run until a sequence comes or goes, so none is looked at
        self._planning = _Planning[AnySequence]()

    @property
    def pools(self) -> dict[str, BlockManager]:
        """All that it hands out, by the names of their metrics."""
        return {"cache_pages": self.pages}

    @property
    def running(self) -> list[AnySequence]:
        return self._decoding + self._prefilling

    @property
    def sequences(self) -> list[AnySequence]:
        return [*self.running, *self.waiting]

    def add(self, *sequences: AnySequence) -> None:
        """Queues one caller's sequences."""
        caller = Caller()
        for sequence in sequences:
            assert sequence.length < sequence.max_length <= self.pages.count * self._page_size
            sequence.caller, sequence.arrival = caller, next(self._arrivals)
            caller.waiting.append(sequence)
            self._note_waiting(sequence)

    def remove(self, sequence: AnySequence) -> None:
        self._stalled = False
        if sequence.slot is not None:
            self._release(sequence)
        else:
            self._dequeue(sequence)

    def forget_prefixes(self) -> None:
        self.pages.unpublish_all()

    def schedule(self) -> list[ScheduledSeq[AnySequence]]:
        """Plans the next step: the decoding sequences, and then the prompts' chunks, shortest first.

        Sequences advance as if it had run, so the step after can be planned while it does.
        """
        planning = self._planning = _Planning()
        self._extend_pages()
        if not self._stalled:
            self._share_prefill()
            self._stalled = not planning.chunks and not planning.preempted
        # Only now are pages published, because an executor need not write a step's keys before that step reads them.
        scheduled = [self._advance(sequence, sequence.length - sequence.cached) for sequence in self._unfinished()]
        for sequence, tokens in sorted(planning.chunks.items(), key=lambda chunk: chunk[1]):
            scheduled.append(self._advance(sequence, tokens))
            if scheduled[-1].samples:
                self._prefilling.remove(sequence)
                self._decoding.append(sequence)
        return scheduled

    def steady(self) -> list[AnySequence]:
        """The sequences of the next step, if all of them decode and none has come or gone. Otherwise none."""
        return self._unfinished() if self._stalled else []

    def make_room_for_draft(self, entry: ScheduledSeq[AnySequence], wanted: int) -> int:
        """How many of those tokens may follow it. It gets its next page early, unless another sequence may need it."""
        sequence = entry.sequence
        wanted = min(wanted, sequence.max_length - entry.end - 1)
        lacks_a_page = entry.end + wanted > len(sequence.pages) * self._page_size
        if lacks_a_page and self._drafts_cross_pages and self.pages.free > len(self._decoding):
            sequence.pages += self.pages.take(1)
            sequence.known_pages += 1
        return min(wanted, len(sequence.pages) * self._page_size - entry.end)

    def add_draft(self, entry: ScheduledSeq[AnySequence], tokens: Sequence[int]) -> None:
        """Has the step just planned run those too. `accept` must follow, before the next is planned."""
        entry.draft = tokens

    def accept(self, entry: ScheduledSeq[AnySequence], count: int) -> None:
        """Keeps the first `count` tokens of its draft. The others' keys and values will be written over."""
        entry.sequence.cached += count
        entry.sequence.length += count

    def _unfinished(self) -> list[AnySequence]:
        """The decoding sequences, less those whose last token is already on its way."""
        return [sequence for sequence in self._decoding if sequence.length < sequence.max_length]

    def _extend_pages(self) -> None:
        for sequence in self._unfinished():
            while sequence.slot is not None and sequence.length > len(sequence.pages) * self._page_size:
                if self.pages.free:
                    sequence.pages += self.pages.take(1)
                else:
                    self._preempt_most_expendable()

    def _share_prefill(self) -> None:
        planning = self._planning
        decoded = sum(sequence.length - sequence.cached for sequence in self._unfinished())
        planning.budget = min(self.max_prefill_tokens, self._max_tokens - decoded)
        if not (prompts := self._prompts()):
            return
        first = min(prompts, key=_place_in_line)
        blocked = first.slot is None and not self._admit(first, is_first=True)
        if not blocked:
            self._grant(first, (planning.budget + 1) // 2)

        shortest = [self._by_length(sequence) for sequence in self._prompts()]
        heapq.heapify(shortest)
        admitting = True  # until one does not fit, since the longer ones are unlikely to
        while planning.budget and shortest:
            sequence = heapq.heappop(shortest)[-1]
            if sequence.slot is None:
                may_pass = not blocked or (first.overtaken < MAX_OVERTAKES and not sequence.caller.running)
                if not (admitting and may_pass) or self._should_wait(sequence):
                    continue
                if not (admitting := self._admit(sequence, is_first=False)):
                    continue
                first.overtaken += blocked and sequence is not first
                if sequence.caller.waiting:
                    heapq.heappush(shortest, self._by_length(sequence.caller.waiting[0]))
            self._grant(sequence, planning.budget)

    def _prompts(self) -> list[AnySequence]:
        """Those that may have a chunk: the ones under way, and each caller's next."""
        return self._prefilling + [caller.waiting[0] for caller in self._queued]

    def _by_length(self, sequence: AnySequence) -> tuple[int, int, AnySequence]:
        """A heap entry. A caller's prompts count for longer the more it runs, or its many short ones would all lead."""
        return (sequence.length - sequence.cached) * (1 + _held_beside(sequence)), sequence.arrival, sequence

    def _grant(self, sequence: AnySequence, most: int) -> None:
        planning = self._planning
        granted = planning.chunks.get(sequence, 0)
        start = sequence.cached + granted
        tokens = min(most, sequence.length - start)
        if sequence.scoring:
            tokens = min(tokens, planning.scored_budget)
            planning.scored_budget -= tokens
        if tokens:
            planning.chunks[sequence] = granted + tokens
            planning.budget -= tokens
            planning.filling.update(sequence.page_keys[start // self._page_size : (start + tokens) // self._page_size])

    def _shared_pages(self, sequence: AnySequence) -> list[int]:
        """The pages that it would find in the prefix cache. Its last token must run, to give logits."""
        most = 0 if sequence.scoring else (sequence.length - 1) // self._page_size
        return self.pages.find(itertools.islice(sequence.page_keys, most))

    def _should_wait(self, sequence: AnySequence) -> bool:
        """Whether this step is no time to admit it, even if it fits."""
        if sequence.scoring:
            return not self._planning.scored_budget
        # If the first page that it lacks is being filled, then a step from now it can share that too.
        index = len(self._shared_pages(sequence))
        shareable = min(len(sequence.page_keys), (sequence.length - 1) // self._page_size)
        return index < shareable and sequence.page_keys[index] in self._planning.filling

    def _admit(self, sequence: AnySequence, is_first: bool) -> bool:
        """Gives it a slot and its pages, if need be at the cost of a caller that holds more than its share.

        Only the first in line may take pages that way. Nothing would keep them free for any other until it had enough.
        """
        if sequence in self._planning.preempted:  # its last token may not have reached the host
            return False
        shared, needed = self._shared_pages(sequence), pages_for(sequence.length, self._page_size)
        while not (has_pages := self._has_pages_for(sequence, shared)) or not self._free_slots:
            victim = max(self.running, key=_expendability, default=sequence)
            if len(victim.caller.running) < len(sequence.caller.running) + 2 or not (has_pages or is_first):
                return False
            self._preempt(victim)
        self._dequeue(sequence)
        sequence.slot, sequence.pages = self._free_slots.pop(), self.pages.take(needed, shared)
        sequence.published, sequence.cached = len(shared), len(shared) * self._page_size
        if sequence.reused is None:
            sequence.reused = sequence.cached
        sequence.caller.running.append(sequence)
        self._prefilling.append(sequence)
        return True

    def _has_pages_for(self, sequence: AnySequence, shared: list[int]) -> bool:
        return self.pages.can_take(pages_for(sequence.length, self._page_size), shared)

    def _advance(self, sequence: AnySequence, tokens: int) -> ScheduledSeq[AnySequence]:
        start, end = sequence.cached, sequence.cached + tokens
        entry = ScheduledSeq(sequence, start, end, end == sequence.length, sequence.scoring, sequence.known_pages)
        sequence.cached, sequence.known_pages = end, len(sequence.pages)
        if entry.samples:
            sequence.length, sequence.scoring = end + 1, False
        while sequence.published < end // self._page_size and sequence.published < len(sequence.page_keys):
            self.pages.publish(sequence.pages[sequence.published], sequence.page_keys[sequence.published])
            sequence.published += 1
        return entry

    def _preempt_most_expendable(self) -> None:
        self._preempt(max(self.running, key=_expendability))

    def _preempt(self, sequence: AnySequence) -> None:
        self._release(sequence)
        sequence.caller.waiting.appendleft(sequence)
        self._note_waiting(sequence)
        self._planning.budget += self._planning.chunks.pop(sequence, 0)
        self._planning.preempted.add(sequence)
        self.preemptions += 1

    def _note_waiting(self, sequence: AnySequence) -> None:
        self.waiting.add(sequence)
        self._queued.add(sequence.caller)
        self._stalled = False
        sequence.cached = len(self._shared_pages(sequence)) * self._page_size  # a long chat's next turn is short

    def _dequeue(self, sequence: AnySequence) -> None:
        self.waiting.remove(sequence)
        sequence.caller.waiting.remove(sequence)
        if not sequence.caller.waiting:
            self._queued.remove(sequence.caller)

    def _release(self, sequence: AnySequence) -> None:
        assert sequence.slot is not None
        (self._prefilling if sequence in self._prefilling else self._decoding).remove(sequence)
        sequence.caller.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.pages.release(sequence.pages)
        sequence.slot, sequence.pages = None, []
        sequence.cached = sequence.known_pages = sequence.published = 0


def _held_beside(sequence: SequenceState) -> int:
    """The slots that count against a prompt: its caller's, until it has one of its own."""
    return len(sequence.caller.running) if sequence.slot is None else 0


def _place_in_line(sequence: SequenceState) -> tuple[int, int]:
    return _held_beside(sequence), sequence.arrival


def _expendability(sequence: SequenceState) -> tuple[int, int]:
    """The oldest caller's first sequence is the least expendable, so it always runs to its end."""
    return len(sequence.caller.running), sequence.arrival
