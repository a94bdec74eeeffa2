"""The scheduler of a model with recurrent layers, whose sequences each hold a slot of state beside their pages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lmkiln.runtime.core.block_manager import BlockManager
from lmkiln.runtime.core.scheduler import AnySequence, ScheduledSeq, Scheduler


@dataclass
class _Holding:
    """A running sequence's state."""

    own: int  # the slot that its next step writes
    snapshot: int | None  # the slot that its next step reads, if that is not its own
    stops: list[int]  # in pages, ascending: where its prompt is still to be cut, for a snapshot
    latest: bytes | None = None  # the key of the last snapshot that it left while decoding


class RecurrentScheduler(Scheduler[AnySequence]):
    """Reuses a prefix only as far as a snapshot of the state, which is published under its last page's key.

    Nothing is copied: a sequence publishes its own slot, and its next step reads that and writes another. A state is
    as large as thousands of tokens' pages, so a sequence leaves one only where another is likely to start:

    - at its prompt's last full page, for its other choices, and for a next turn that rewrites the answer;
    - where its prompt parts from the cached pages, as after a system prompt;
    - at the last page that it has decoded, for the next turn, and for itself if it is preempted.

    A step with a draft likewise writes another slot than it reads. If any of the draft is rejected, the sequence keeps
    the state that it had, and its next step runs the accepted tokens again.
    """

    _drafts_cross_pages = False  # snapshots are taken at the pages' ends

    def __init__(
        self,
        states: BlockManager,
        pages: BlockManager,
        page_size: int,
        max_tokens: int,
        max_sequences: int,
        max_prefill_tokens: int | None = None,
    ) -> None:
        assert max_sequences < states.count
        super().__init__(pages, page_size, max_tokens, max_sequences, max_prefill_tokens)
        self.states = states
        self._holdings: dict[AnySequence, _Holding] = {}
        self._readers = Counter[int]()  # of each snapshot that a step has yet to read
        self._most_read = states.count - max_sequences  # so that whoever is admitted finds a slot of its own
        self._read: list[int] = []  # by the step being planned

    @property
    def pools(self) -> dict[str, BlockManager]:
        return super().pools | {"state_slots": self.states}

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self.states.unpublish_all()

    def schedule(self) -> list[ScheduledSeq[AnySequence]]:
        scheduled = super().schedule()
        while self._read:  # only now, or this step might be given one of them to write
            self._let_go(self._read.pop())
        return scheduled

    def make_room_for_draft(self, entry: ScheduledSeq[AnySequence], wanted: int) -> int:
        """None for a step that reads a snapshot, since that is no longer held."""
        source, target = entry.state_slots
        return super().make_room_for_draft(entry, wanted) if source == target else 0

    def add_draft(self, entry: ScheduledSeq[AnySequence], tokens: Sequence[int]) -> None:
        if self.states.free:
            super().add_draft(entry, tokens)
            entry.state_slots = (entry.state_slots[0], *self.states.take(1))

    def accept(self, entry: ScheduledSeq[AnySequence], count: int) -> None:
        super().accept(entry, count)
        before, after = entry.state_slots
        if count == len(entry.draft):
            self._holdings[entry.sequence].own = after
        else:
            entry.sequence.cached = entry.start
        self.states.release([before if count == len(entry.draft) else after])

    def _shared_pages(self, sequence: AnySequence) -> list[int]:
        pages = super()._shared_pages(sequence)
        while pages and not self._snapshot_after(sequence, len(pages)):
            pages.pop()
        return pages

    def _should_wait(self, sequence: AnySequence) -> bool:
        """It also waits for a snapshot that another prompt is on its way to."""
        keys, shared = sequence.page_keys, len(self._shared_pages(sequence))
        return super()._should_wait(sequence) or any(
            shared < stop <= self._last_stop(sequence) and keys[stop - 1] == other.page_keys[stop - 1]
            for other in ([] if sequence.scoring else self._prefilling)
            for stop in self._holdings[other].stops
        )

    def _admit(self, sequence: AnySequence, is_first: bool) -> bool:
        cached, shared = len(super()._shared_pages(sequence)), len(self._shared_pages(sequence))
        snapshot = self._snapshot_after(sequence, shared)
        if snapshot and snapshot[0] not in self._readers and len(self._readers) == self._most_read:
            return False
        if not super()._admit(sequence, is_first):
            return False
        *_, own = self.states.take(len(snapshot) + 1, snapshot)
        self._readers.update(snapshot)
        stops = sorted(stop for stop in {cached, self._last_stop(sequence)} if stop > shared)
        self._holdings[sequence] = _Holding(own, snapshot[0] if snapshot else None, stops)
        return True

    def _grant(self, sequence: AnySequence, most: int) -> None:
        if stops := self._holdings[sequence].stops:
            most = min(most, stops[0] * self._page_size - sequence.cached - self._planning.chunks.get(sequence, 0))
        super()._grant(sequence, most)

    def _advance(self, sequence: AnySequence, tokens: int) -> ScheduledSeq[AnySequence]:
        held = self._holdings[sequence]
        # A decoded page has no key until its last token has reached the host, so its snapshot waits for this next step.
        if sequence.cached % self._page_size == 0 and sequence not in self._planning.chunks:
            held.latest = self._leave_snapshot(sequence, instead_of=held.latest) or held.latest
        entry = super()._advance(sequence, tokens)
        entry.state_slots = (held.own if held.snapshot is None else held.snapshot, held.own)
        if held.snapshot is not None:
            self._read.append(held.snapshot)
            held.snapshot = None
        if held.stops and held.stops[0] * self._page_size == entry.end:
            del held.stops[0]
            self._leave_snapshot(sequence)
        return entry

    def _release(self, sequence: AnySequence) -> None:
        super()._release(sequence)
        held = self._holdings.pop(sequence)
        self.states.release([held.own])
        if held.snapshot is not None:
            self._let_go(held.snapshot)

    def _last_stop(self, sequence: AnySequence) -> int:
        """The most pages that a prompt like it could reuse. Its last token must run, to give logits."""
        return min(len(sequence.page_keys), (sequence.length - 1) // self._page_size)

    def _snapshot_after(self, sequence: AnySequence, pages: int) -> list[int]:
        """The slot that has the state after that many of its pages, if there is one."""
        return self.states.find(sequence.page_keys[pages - 1 : pages]) if pages else []

    def _leave_snapshot(self, sequence: AnySequence, instead_of: bytes | None = None) -> bytes | None:
        """Publishes its state, which is at a page's end, and returns the key. It may have no room, or no need."""
        held, pages = self._holdings[sequence], sequence.cached // self._page_size
        if pages > len(sequence.page_keys) or self._snapshot_after(sequence, pages):
            return None
        if len(self._readers) == self._most_read:
            return None
        if instead_of:
            self.states.unpublish(instead_of)
        self.states.publish(held.own, key := sequence.page_keys[pages - 1])
        self._readers[held.own] += 1
        held.snapshot, [held.own] = held.own, self.states.take(1)
        return key

    def _let_go(self, snapshot: int) -> None:
        self.states.release([snapshot])
        self._readers -= Counter([snapshot])
        self._stalled = False  # a prompt may have been waiting to read another
