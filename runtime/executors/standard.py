"""The executor of plans of standard ONNX ops, which read the KV cache and leave writing it to us."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch, PackedBatch
from lmkiln.runtime.executors.run_costs import RunCosts
from lmkiln.runtime.executors.runs import RunLimit, divide
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.sessions.base import NamedTensors, Session

# A run's temporaries may take this much, or this share of the free memory if that is less.
_RUN_BYTES, _RUN_SHARE = 1 << 30, 1 / 8
_LEAST_QUERIES = 16  # but always enough for this many tokens at the end of the longest sequence

_SLOTS = "slots"  # int64 [tokens, 2], the page and the row where each token's key and value go
_WINDOW_SLOTS = "window_slots"  # likewise, in the windowed pools


class StandardExecutor(Executor):
    """Runs a batch in groups of like shapes, and writes each group's new keys, values and states to the pools."""

    def __init__(
        self, session: Session, limits: Limits, draft: Session | None = None, decoder: Executor | None = None
    ) -> None:
        super().__init__(session, limits, draft)
        self.costs = RunCosts.of(self.artifact, self.key)
        allowance = min(_RUN_BYTES, int(_RUN_SHARE * session.free_bytes()))
        self._allowance = session.group.minimum(allowance) if session.group else allowance
        self.pools = self.allocate_pools(decoder)
        self.states = self.allocate_states()
        self.run_limit = RunLimit(self.costs, self._run_bytes(self.context), self.plan.profiles)

    def step_bytes(self, context: int) -> int:
        """One run's temporaries, and the logits of a step that scores every token: the run's, and the step's copy."""
        rows = min(self.plan.max_tokens, self.max_sequences * context)
        logits = rows * self.artifact.manifest.dimensions.vocabulary * self.session.dtype.itemsize
        return self._run_bytes(context) + 2 * logits

    def _forward(self, batch: Batch) -> Tensor:
        seqs = batch.seqs
        if batch.prev_token_ids is not None:
            ids = batch.prev_token_ids.tolist()
            seqs = [
                *(replace(seq, token_ids=[token]) for seq, token in zip(seqs, ids, strict=False)),
                *seqs[len(ids) :],
            ]
        logits = self.session.blank_outputs(sum(seq.outputs for seq in seqs))[plans.LOGITS]
        for run in divide(seqs, self.run_limit):
            rows = [first + row for seq, first in run for row in range(seq.outputs)]
            logits[rows] = self._forward_alike(Batch([piece.seq for piece in run]))
        return logits

    def _run_bytes(self, context: int) -> int:
        return max(self._allowance, self.costs.memory(1, _LEAST_QUERIES, context))

    def _forward_alike(self, batch: Batch) -> Tensor:
        inputs = {name: x.to(self.device) for name, x in self._inputs(batch).items()}
        return self._run(inputs)[: batch.shape.outputs]

    def _inputs(self, batch: Batch) -> NamedTensors:
        """What changes from run to run. Most of it is still on the host."""
        longest = max(seq.start for seq in batch.seqs)
        table_width = max(plans.pages_for(longest, self.plan.page_size), 1)  # no plan takes an empty tensor
        tables = self.step_tables(batch.seqs) | batch.page_table
        widths = self.table_widths | {plans.PAGE_TABLE: table_width}
        slots = {_SLOTS: batch.slots(self.plan.page_size)}
        if self.plan.window:
            widths[plans.WINDOW_TABLE], slots[_WINDOW_SLOTS] = self._windows(batch, tables[plans.WINDOW_TABLE])
        shape = batch.shape._replace(tiles=len(tables.get(plans.ADAPTER_TILES, ())))
        packed = PackedBatch(batch, tables, widths, pinned=False, shape=shape)
        inputs = packed.views(packed.host) | batch.image_inputs(self.plan, self.device)
        del inputs[plans.QUERY_STARTS]
        return inputs | {name: torch.tensor(places) for name, places in slots.items()}

    def _windows(self, batch: Batch, table: Iterable[Any]) -> tuple[int, list[tuple[int, int]]]:
        """The width of the window table that holds every history, and each token's slot in the windowed pools."""
        size, width, slots = self.plan.page_size, 1, []
        for seq, pages in zip(batch.seqs, table, strict=True):
            first = plans.first_in_window(seq.start, self.plan.window, size)
            width = max(width, plans.pages_for(seq.start, size) - first)
            slots += [(pages[at // size - first], at % size) for at in range(seq.start, seq.end)]
        return width, slots

    def _run(self, inputs: NamedTensors) -> Tensor:
        """Runs the plan and stores its new rows, all on the device. Returns the logits."""
        inputs = inputs | {name: pool.flatten(0, 2) for name, pool in self.pools.items()} | self.states
        inputs |= self.adapter_pools
        slots = {name: inputs.pop(name).T for name in (_SLOTS, _WINDOW_SLOTS) if name in inputs}
        outputs = self.run_plan(self.session.run, inputs, len(inputs[plans.LOGIT_ROWS]))
        for name, pool in self.pools.items():
            pages, rows = slots[_WINDOW_SLOTS if self.plan.is_windowed(self.plan.caches[name]) else _SLOTS]
            pool[pages, :, :, rows] = outputs[name + plans.NEW_ROWS]
        for name, pool in self.states.items():
            pool[inputs[plans.STATE_SLOTS][:, 1]] = outputs[name + plans.NEW_ROWS]
        return outputs[plans.LOGITS]
