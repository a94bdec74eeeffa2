"""The executor of `ascend` plans, whose KV cache is in the NPU's memory and whose prompts run one at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lmkiln.artifacts.plans import PAGE_TABLE, pages_for
from lmkiln.artifacts.programs import ascend
from lmkiln.artifacts.programs.ascend import PAGE_SIZE
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch, PackedBatch, SeqSlice
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.sessions.ascend.session import AscendSession


class AscendExecutor(Executor):
    """Runs each batch as prefill and decode routes of an Ascend program."""

    session: AscendSession

    def __init__(self, session: AscendSession, limits: Limits, draft: None = None) -> None:
        super().__init__(session, limits)
        causal_mask = torch.ones(ascend.MASK_SIZE, ascend.MASK_SIZE, dtype=torch.bool).triu(1)
        session.memory.upload(ascend.CAUSAL_MASK, causal_mask)
        self.size_pools()
        for name, cache in self.plan.caches.items():
            size = self.page_count * PAGE_SIZE * cache.kv_heads * cache.head_dim * session.dtype.itemsize
            for pool in ascend.pool_names(name):
                session.memory.zeros(pool, size)

    def _forward(self, batch: Batch) -> Tensor:
        assert batch.prev_token_ids is None  # a step here ends before the next is planned
        return torch.cat([self._run(Batch(seqs)) for seqs in self._divide(batch.seqs)])

    def _divide(self, seqs: Sequence[SeqSlice]) -> Iterator[list[SeqSlice]]:
        """Splits a batch into runs: each prefill chunk alone, and neighbouring decodes together.

        CANN refuses sequences whose pages outnumber the pool's, even where they share them.
        """
        run: list[SeqSlice] = []
        pages = 0
        for seq in seqs:
            both_decode = bool(run) and len(seq.token_ids) == len(run[0].token_ids) == 1
            if run and not (both_decode and pages + _pages_of(seq) <= self.page_count):
                yield run
                run, pages = [], 0
            run.append(seq)
            pages += _pages_of(seq)
        yield run

    def _run(self, batch: Batch) -> Tensor:
        table_width, slots = max(map(_pages_of, batch.seqs)), batch.slots(PAGE_SIZE)
        packed = PackedBatch(batch, batch.page_table, {PAGE_TABLE: table_width}, pinned=False)
        inputs = {
            **packed.views(packed.host),
            **batch.image_inputs(self.plan, self.device),
            ascend.SLOTS: torch.tensor(slots, dtype=torch.int32),
            ascend.LENGTHS: torch.tensor([seq.end for seq in batch.seqs], dtype=torch.int64),
            ascend.KEY_POSITIONS: torch.arange(table_width * PAGE_SIZE, dtype=torch.int32),
        }
        route = ascend.DECODE if len(slots) == len(batch.seqs) else ascend.PREFILL
        return self.session.run_route(route, inputs, {ascend.PAGES: self.page_count}, packed.outputs)


def _pages_of(seq: SeqSlice) -> int:
    return pages_for(seq.end, PAGE_SIZE)
