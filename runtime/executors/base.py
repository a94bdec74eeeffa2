"""The executor interface."""

import bisect
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lmkiln.artifacts.plans import STATE_SLOTS, WINDOW_TABLE, first_in_window, pages_for, window_span
from lmkiln.errors import UsageError
from lmkiln.runtime.executors.batch import Batch, SeqSlice, Tables
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.sessions.base import Session

log = logging.getLogger(__name__)

_STATES_PER_SEQUENCE = 3  # its own, and snapshots of its prompt and of its answer
_LEAST_STATES = 4  # the probes take two each
_SNAPSHOT_SHARE = 4  # at least one state slot in this many is kept for snapshots
_SHORT_SHARE = 2 / 3  # of the room that undivided pools would give, what sequences within the window keep at least


class Executor(ABC):
    """Runs a decoder's steps through a session, over a KV cache that it sizes and owns."""

    page_count: int
    window_count = 0  # pages of the windowed pools, in a plan that has a window
    state_count = 0  # slots of recurrent state, in a plan that has any

    def __init__(self, session: Session, limits: Limits) -> None:
        self.session = session
        self.limits = limits
        self.artifact = session.files.artifact
        self.key = session.key
        self.plan = session.plan
        self.device = session.device

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Logits [outputs, vocabulary] on the device, which are valid until the next step. It may return early."""

    def confirm(self) -> None:  # noqa: B027
        """Raises if it has failed in the background. Results that have reached the host are good only after this."""

    def after_probes(self) -> None:
        self.session.after_probes()

    def close(self) -> None:
        self.session.close()

    @property
    def context(self) -> int:
        """The longest sequence that it can hold."""
        return min(self._wanted_context, self.page_count * self.plan.page_size)

    @property
    def cache_tokens(self) -> int:
        """What the pools of the layers with no window hold. Where every layer has one, what theirs hold."""
        return self.plan.page_size * (self.page_count if self.plan.page_bytes(self.key, False) else self.window_count)

    @property
    def max_sequences(self) -> int:
        most = min(self.plan.max_sequences, self.limits.sequences or self.plan.max_sequences)
        return min(most, self.state_count - self.state_count // _SNAPSHOT_SHARE) if self.state_count else most

    @property
    def spare_windows(self) -> int:
        """How many pages the windowed pools have after `window_count`, for work that the scheduler never sees."""
        return self._window_span(self.page_count)

    @property
    def _wanted_context(self) -> int:
        compiled = self.artifact.manifest.dimensions.context
        return min(compiled, self.limits.context or compiled)

    def step_bytes(self, context: int) -> int:
        """The memory to keep free of the KV cache, for the temporaries of a step whose sequences are that long."""
        return 0

    def size_pools(self) -> None:
        """Sets `page_count`, `window_count` and `state_count`, alike on every rank. It leaves room for their spares."""
        plan, context, sequences, group = self.plan, self._wanted_context, self.max_sequences, self.session.group
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # repacking leaves its temporaries in torch's cache
        if group:
            group.exchange("weights are in")
        free = self.session.free_bytes()
        allowed = self._allowed_bytes() if self.limits.device_share else free

        def budget(pages: int) -> float:
            """A small cache cuts the context short, and with it what a step needs."""
            reserved = self.step_bytes(min(context, pages * plan.page_size))
            return min(self.limits.cache_share * (free - reserved), allowed - reserved)

        def agreed(count: int) -> int:
            return group.minimum(count) if group else count

        whole_budget = budget(pages_for(context, plan.page_size))
        self.state_count = agreed(self._states_within(whole_budget)) if plan.states else 0
        windows = agreed(self._windows_within(whole_budget)) if plan.window else 0
        state_bytes = (self.state_count + 1) * plan.state_bytes(self.key)
        page_bytes, window_bytes = (plan.page_bytes(self.key, windowed) for windowed in (False, True))

        def window_pages(pages: int) -> int:
            """With the spare ones. There are always enough for one sequence beside those."""
            return max(windows, 2 * self._window_span(pages))

        def too_many(pages: int) -> bool:
            return (pages + 1) * page_bytes + window_pages(pages) * window_bytes + state_bytes > budget(pages)

        useful = plan.max_sequences * pages_for(context, plan.page_size)
        count = bisect.bisect_left(range(1, min(useful + 1, plan.max_pages or useful + 1)), True, key=too_many)
        self.page_count = agreed(count)
        self.window_count = window_pages(self.page_count) - self.spare_windows
        if self.page_count < 1:
            raise UsageError(f"The weights leave no memory for the KV cache on {self.session.place}.")
        if self.context < context:
            log.warning("Memory holds a context of %d tokens, not %d.", self.context, context)
        if self.max_sequences < sequences:
            log.info("Memory holds the recurrent state of %d sequences at once.", self.max_sequences)

    def allocate_pools(self) -> dict[str, Tensor]:
        """Zeroed pools of `page_count` pages and one more, where the padding of a batch may write."""
        self.size_pools()
        pools, counts = {}, {False: self.page_count + 1, True: self.window_count + self.spare_windows}
        for name, cache in self.plan.caches.items():
            shape = self.plan.pool_shape(cache, counts[self.plan.is_windowed(cache)])
            pools[name] = self._zeros(shape, cache.element(self.key))
        return pools

    def allocate_states(self) -> dict[str, Tensor]:
        """After `allocate_pools`: pools of `state_count` slots, and a spare for work that the scheduler never sees."""
        return {
            name: self._zeros((self.state_count + 1, *state.shape), state.element(self.key))
            for name, state in self.plan.states.items()
        }

    def state_tables(self, seqs: Sequence[SeqSlice]) -> Tables:
        """Each sequence's `STATE_SLOTS` and `WINDOW_TABLE`, if the plan takes them. One with none gets spares."""
        tables: Tables = {}
        if self.state_count:
            tables[STATE_SLOTS] = [seq.state_slots or (self.state_count,) * 2 for seq in seqs]
        if self.window_count:
            tables[WINDOW_TABLE] = [self._window_pages(seq) for seq in seqs]
        return tables

    def _window_pages(self, seq: SeqSlice) -> list[int]:
        size, held = self.plan.page_size, seq.window_pages
        indices = range(first_in_window(seq.start, self.plan.window, size), pages_for(seq.end, size))
        return [held[index] if held else self.window_count + index % self.spare_windows for index in indices]

    def _states_within(self, budget: float) -> int:
        """The slots that fit in half the budget, and in whatever the pages have no use for."""
        plan, sequences = self.plan, self.max_sequences
        share = min(max(budget / 2, budget - sequences * self._context_bytes), self._left_by_context(budget))
        return max(min(int(share // plan.state_bytes(self.key)) - 1, _STATES_PER_SEQUENCE * sequences), _LEAST_STATES)

    def _windows_within(self, budget: float) -> int:
        """The windowed pools' pages: their share if every sequence filled the context, or what short ones need.

        They stop at two windows for each sequence: its own, and one to reuse.
        """
        plan, window_bytes = self.plan, self.plan.page_bytes(self.key, windowed=True)
        span = self._window_span(pages_for(self._wanted_context, plan.page_size))
        if_long = span * budget / (self._context_bytes + span * window_bytes)
        if_short = _SHORT_SHARE * budget / plan.page_bytes(self.key)
        most = min(self._left_by_context(budget) / window_bytes, 2 * plan.max_sequences * span)
        return max(int(min(max(if_long, if_short), most)), 0)

    @property
    def _context_bytes(self) -> int:
        """Of the pages that a sequence keeps when it fills the context, and the spare one."""
        pages = pages_for(self._wanted_context, self.plan.page_size) + 1
        return pages * self.plan.page_bytes(self.key, windowed=False)

    def _left_by_context(self, budget: float) -> float:
        """A context that was asked for comes first. The model's own is often so long that it would leave nothing."""
        return budget - self._context_bytes if self.limits.context else budget

    def _window_span(self, pages: int) -> int:
        """The most pages of the windowed pools that one sequence holds, where the others have that many."""
        plan = self.plan
        span = window_span(plan.max_tokens, plan.window, plan.page_size) if plan.window else 0
        return min(span, pages, pages_for(self._wanted_context, plan.page_size))

    def _allowed_bytes(self) -> float:
        """What `device_share` leaves beside the weights. An engine that has them inside loads none by name."""
        weights = sum(self.session.weight_bytes.values()) or self.artifact.weight_bytes // self.key.tp
        return (self.limits.device_share or 1) * self.session.total_bytes() - weights

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
