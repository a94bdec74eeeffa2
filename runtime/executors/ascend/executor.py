"""Runs an `ascend` plan through pyACL. The weights and the cache stay on the NPU, and logits come back to the host."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import PROGRAM_FILE, pages_for
from lmkiln.artifacts.programs import ascend
from lmkiln.artifacts.programs.ascend import PAGE_SIZE
from lmkiln.artifacts.reader import Artifact
from lmkiln.errors import UsageError
from lmkiln.plugins.ascend import chips
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.runtime.executors.ascend.runner import Runner
from lmkiln.runtime.executors.base import Executor, Limits, SeqSlice
from lmkiln.runtime.executors.batch import StepInputs
from lmkiln.runtime.executors.images import image_inputs


class AscendExecutor(Executor):
    def __init__(self, artifact: Artifact, entry: PlanEntry, limits: Limits, group: Communicator | None = None) -> None:
        super().__init__(artifact, entry, limits, torch.device("cpu"), group)
        rank, files = group.rank if group else 0, artifact.manifest.files
        self._runner = runner = Runner(
            self.record(ascend.AscendProgram, PROGRAM_FILE), group.local_rank if group else 0
        )
        with runner.closing_on_failure():
            runner.load_models(artifact, self.key, lambda key, file: key.find(file, rank, files))
            runner.load_weights(self.laid_out_weights(self.device))
            if group:
                runner.connect(group)
            self._allocate_cache()

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        try:
            chips.require_local_chip()
        except UsageError as error:
            return str(error)
        return None

    @property
    def place(self) -> str:
        return chips.require_local_chip()

    def forward(self, seqs: Sequence[SeqSlice], prev_token_ids: Tensor | None = None) -> Tensor:
        assert prev_token_ids is None  # a step here ends before the next is planned
        return torch.cat([self._run(batch) for batch in self._batches(seqs)])

    def free_bytes(self) -> int:
        return self._runner.memory.free_bytes()

    def close(self) -> None:
        self._runner.close()

    def _allocate_cache(self) -> None:
        memory = self._runner.memory
        memory.upload(ascend.CAUSAL_MASK, torch.ones(ascend.MASK_SIZE, ascend.MASK_SIZE, dtype=torch.bool).triu(1))
        self.size_pools()
        for name, cache in self.plan.caches.items():
            for pool in ascend.pool_names(name):
                memory.zeros(pool, self.page_count * PAGE_SIZE * cache.kv_heads * cache.head_dim * self.dtype.itemsize)

    def _batches(self, seqs: Sequence[SeqSlice]) -> Iterator[list[SeqSlice]]:
        """Each prompt's chunk alone, and neighbours that decode together.

        CANN refuses sequences whose pages outnumber the pool's, even where they share them.
        """
        batch: list[SeqSlice] = []
        pages = 0
        for seq in seqs:
            both_decode = bool(batch) and len(seq.token_ids) == len(batch[0].token_ids) == 1
            if batch and not (both_decode and pages + _pages_of(seq) <= self.page_count):
                yield batch
                batch, pages = [], 0
            batch.append(seq)
            pages += _pages_of(seq)
        yield batch

    def _run(self, batch: list[SeqSlice]) -> Tensor:
        table_width = max(map(_pages_of, batch))
        step = StepInputs(batch, table_width, pinned=False)
        slots = [(c.pages[at // PAGE_SIZE], at % PAGE_SIZE) for c in batch for at in range(c.start, _length(c))]
        inputs = {
            **step.views(step.host),
            **image_inputs(batch, self.plan.image_width, self.dtype, self.device),
            ascend.SLOTS: torch.tensor(slots, dtype=torch.int32),
            ascend.LENGTHS: torch.tensor([_length(seq) for seq in batch], dtype=torch.int64),
            ascend.KEY_POSITIONS: torch.arange(table_width * PAGE_SIZE, dtype=torch.int32),
        }
        route = ascend.DECODE if len(slots) == len(batch) else ascend.PREFILL
        return self._runner.run(route, inputs, {ascend.PAGES: self.page_count}, step.outputs)


def _length(seq: SeqSlice) -> int:
    return seq.start + len(seq.token_ids)


def _pages_of(seq: SeqSlice) -> int:
    return pages_for(_length(seq), PAGE_SIZE)
