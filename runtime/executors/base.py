"""The executor interface."""

import bisect
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lmkiln.artifacts.adapter_slots import tiles_of
from lmkiln.artifacts.image_inputs import axis_positions
from lmkiln.artifacts.plans import (
    A_FACTORS,
    ADAPTER_TILES,
    AXIS_POSITIONS,
    B_FACTORS,
    HIDDEN_STATES,
    STATE_SLOTS,
    TILE_ROWS,
    WINDOW_TABLE,
    first_in_window,
    pages_for,
    window_span,
)
from lmkiln.errors import UsageError
from lmkiln.runtime.executors.batch import STATE_ROWS, Batch, SeqSlice, Tables
from lmkiln.runtime.executors.hidden_states import HiddenStates
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.sessions.base import NamedTensors, Run, Session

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

    drafter: "Executor | None" = None  # runs the batches that are `drafting`
    hidden_states: HiddenStates | None = None  # where an MTP layer drafts

    def __init__(self, session: Session, limits: Limits, draft: Session | None = None) -> None:
        """It leaves room for the cache of a `draft`."""
        self._draft = draft
        self.adapter_pools: dict[str, Tensor] = {}
        self.session = session
        self.limits = limits
        self.artifact = session.files.artifact
        self.key = session.key
        self.plan = session.plan
        self.device = session.device

    def forward(self, batch: Batch) -> Tensor:
        """Logits [outputs, vocabulary] on the device, which are valid until the next step. It may return early."""
        return (self.drafter if batch.drafting and self.drafter else self)._forward(batch)

    @abstractmethod
    def _forward(self, batch: Batch) -> Tensor: ...

    def hold_adapter(self, slot: int, factors: Mapping[str, Tensor]) -> None:
        """Puts this rank's part of an adapter's factors, by the names of their pools, into one slot of those."""
        for name, site in self.plan.adapter_sites.items():
            for end in (A_FACTORS, B_FACTORS):
                whole, cut = factors[name + end][None], site.cuts.get(end)
                self.adapter_pools[name + end][slot : slot + 1] = cut.apply(whole) if cut else whole

    def confirm(self) -> None:  # noqa: B027
        """Raises if it has failed in the background. Results that have reached the host are good only after this."""

    def after_probes(self) -> None:
        self.session.after_probes()

    def close(self) -> None:
        self.session.close()
        if self.drafter:
            self.drafter.close()
            self.drafter = None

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
            reserved = self.step_bytes(min(context, pages * plan.page_size)) * (2 if self._draft else 1)
            return min(self.limits.cache_share * (free - reserved), allowed - reserved)

        def agreed(count: int) -> int:
            return group.minimum(count) if group else count

        whole_budget = budget(pages_for(context, plan.page_size))
        self.state_count = agreed(self._states_within(whole_budget)) if plan.states else 0
        windows = agreed(self._windows_within(whole_budget)) if plan.window else 0
        state_bytes = (self.state_count + 1) * plan.state_bytes(self.key)
        page_bytes, window_bytes = self._page_bytes, plan.page_bytes(self.key, windowed=True)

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

    def allocate_pools(self, decoder: "Executor | None" = None) -> dict[str, Tensor]:
        """Zeroed pools of `page_count` pages and one more, where the padding of a batch may write.

        The adapters' pools come first, since the pages take what is left. A draft has as many pages as its `decoder`.
        """
        for name, site in self.plan.adapter_sites.items():
            for end, whole in site.shapes(self.key.lora_rank).items():
                shape: tuple[int, ...] = (max(self.limits.adapters, 1), *whole)
                shape = site.cuts[end].shape(shape) if end in site.cuts else shape
                self.adapter_pools[name + end] = self._zeros(shape, self.session.dtype)
        if decoder:
            self.page_count = decoder.page_count
        else:
            self.size_pools()
        if decoder and decoder.hidden_states:
            self.hidden_states = decoder.hidden_states.for_draft(self.plan.max_tokens)
        elif width := self._hidden_width:
            pool = self._zeros((1 + self.page_count * self.plan.page_size, width), self.session.dtype)
            self.hidden_states = HiddenStates(pool, self.plan.page_size)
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

    @property
    def table_widths(self) -> dict[str, int]:
        """Of those of `step_tables` whose width is fixed."""
        widths = {STATE_SLOTS: 2, AXIS_POSITIONS: 3, ADAPTER_TILES: 2 + TILE_ROWS}
        taken = {name: width for name, width in widths.items() if name in self.plan.inputs}
        return taken | ({STATE_ROWS: 2} if self.hidden_states else {})

    def step_tables(self, seqs: Sequence[SeqSlice]) -> Tables:
        """The tables that only some plans take. A sequence with no state slot or window pages gets the spares."""
        tables: Tables = {}
        if self.adapter_pools:
            tables[ADAPTER_TILES] = tiles_of((seq.adapter, len(seq.token_ids)) for seq in seqs)
        if AXIS_POSITIONS in self.plan.inputs:
            tables[AXIS_POSITIONS] = axis_positions((seq.grids, seq.start, seq.end) for seq in seqs)
        if self.hidden_states:
            tables[STATE_ROWS] = self.hidden_states.rows(seqs)
        if self.state_count:
            tables[STATE_SLOTS] = [seq.state_slots or (self.state_count,) * 2 for seq in seqs]
        if self.window_count:
            tables[WINDOW_TABLE] = [self._window_pages(seq) for seq in seqs]
        return tables

    def run_plan(self, run: Run, inputs: NamedTensors, rows: int) -> NamedTensors:
        if self.hidden_states:
            return self.hidden_states.around(lambda given: run(given, rows), inputs)
        return run(inputs, rows)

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
        return pages * self._page_bytes

    @property
    def _page_bytes(self) -> int:
        """Of one page that is not windowed, with the draft's page of that number and the hidden states."""
        drafted = self._draft.plan.page_bytes(self.key) if self._draft else 0
        states = self.plan.page_size * self._hidden_width * self.session.dtype.itemsize
        return self.plan.page_bytes(self.key, windowed=False) + drafted + states

    @property
    def _hidden_width(self) -> int:
        """0 unless an MTP layer is there to read them."""
        spec = self.plan.outputs.get(HIDDEN_STATES)
        return int(spec.shape[1]) if spec and self._draft else 0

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
        weights += sum(pool.nbytes for pool in self.adapter_pools.values())
        weights += self._draft_bytes
        return (self.limits.device_share or 1) * self.session.total_bytes() - weights

    @property
    def _draft_bytes(self) -> int:
        """Of the weights that the draft does not share."""
        if (draft := self._draft) is None:
            return 0
        shared = set(self.plan.weights.values())
        return sum(size for name, size in draft.weight_bytes.items() if draft.plan.weights[name] not in shared)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
