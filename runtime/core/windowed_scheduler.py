"""The scheduler of a plan whose windowed layers have pools of their own, where a sequence holds only its last pages."""

from lmkiln.artifacts.plans import first_in_window, pages_for, window_span
from lmkiln.runtime.core.block_manager import BlockManager
from lmkiln.runtime.core.scheduler import AnySequence, ScheduledSeq, Scheduler


class WindowedScheduler(Scheduler[AnySequence]):
    """Takes back each of a sequence's windowed pages once it has left the window.

    A prompt holds enough for a whole window and its largest chunk from its admission on, so it is not admitted only to
    run out. Full pages are published under the same keys in both pools. One that was given back stays in the prefix
    cache until it is evicted, and a prefix is reused as far as the window at its end is still there.
    """

    _drafts_cross_pages = False  # the window's pages change there

    def __init__(
        self,
        window: int,
        windows: BlockManager,
        pages: BlockManager,
        page_size: int,
        max_tokens: int,
        max_sequences: int,
        max_prefill_tokens: int | None = None,
    ) -> None:
        super().__init__(pages, page_size, max_tokens, max_sequences, max_prefill_tokens)
        self.windows = windows
        self._window = window
        self._span = window_span(self.max_prefill_tokens, window, page_size)
        self._held: dict[AnySequence, dict[int, int]] = {}  # each running sequence's pages, by their index in it

    @property
    def pools(self) -> dict[str, BlockManager]:
        return super().pools | {"window_pages": self.windows}

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self.windows.unpublish_all()

    def accept(self, entry: ScheduledSeq[AnySequence], count: int) -> None:
        super().accept(entry, count)
        self._slide(entry.sequence, entry.end)

    def _extend_pages(self) -> None:
        super()._extend_pages()
        for sequence in self._unfinished() + self._prefilling:
            wanted = self._wanted(sequence, sequence.cached)
            while sequence.slot is not None and len(held := self._held[sequence]) < len(wanted):
                if self.windows.free:
                    [held[wanted[len(held)]]] = self.windows.take(1)
                else:
                    self._preempt_most_expendable()

    def _shared_pages(self, sequence: AnySequence) -> list[int]:
        pages = super()._shared_pages(sequence)
        while (end := self._first(len(pages) * self._page_size) + len(self._found(sequence, len(pages)))) < len(pages):
            del pages[end:]  # the window of any longer prefix has the missing page too
        return pages

    def _has_pages_for(self, sequence: AnySequence, shared: list[int]) -> bool:
        count, found = len(self._wanted(sequence, len(shared) * self._page_size)), self._found(sequence, len(shared))
        return super()._has_pages_for(sequence, shared) and self.windows.can_take(count, found)

    def _admit(self, sequence: AnySequence, is_first: bool) -> bool:
        if admitted := super()._admit(sequence, is_first):
            wanted, found = self._wanted(sequence, sequence.cached), self._found(sequence, sequence.published)
            self._held[sequence] = dict(zip(wanted, self.windows.take(len(wanted), found), strict=True))
        return admitted

    def _advance(self, sequence: AnySequence, tokens: int) -> ScheduledSeq[AnySequence]:
        """What is given back here is still read by this step, but by now nothing more is taken for it."""
        held, published = self._held[sequence], sequence.published
        entry = super()._advance(sequence, tokens)
        entry.window_pages = dict(held)
        for index in range(max(published, self._first(entry.start)), sequence.published):
            self.windows.publish(held[index], sequence.page_keys[index])
        self._slide(sequence, entry.start)
        return entry

    def _slide(self, sequence: AnySequence, start: int) -> None:
        """Gives back the pages that have left the window since it was at `start`."""
        for index in range(self._first(start), self._first(sequence.cached)):
            self.windows.release([self._held[sequence].pop(index)])
            self._stalled = False  # a prompt may have been waiting for it

    def _release(self, sequence: AnySequence) -> None:
        super()._release(sequence)
        self.windows.release([*self._held.pop(sequence).values()])

    def _first(self, position: int) -> int:
        return first_in_window(position, self._window, self._page_size)

    def _wanted(self, sequence: AnySequence, start: int) -> range:
        """The indices of the pages that it holds for a step that begins there."""
        first = self._first(start)
        return range(first, min(first + self._span, pages_for(sequence.length, self._page_size)))

    def _found(self, sequence: AnySequence, pages: int) -> list[int]:
        """The cached pages of the window that ends after that many, up to the first that is missing."""
        return self.windows.find(sequence.page_keys[self._first(pages * self._page_size) : pages])
