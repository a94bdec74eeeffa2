"""The executor of plans that run our kernels. They take any batch as it is, and decode by replaying CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lmkiln.artifacts.plans import LOGITS, TOKEN_IDS, pages_for
from lmkiln.plugins.cuda import driver
from lmkiln.runtime.executors.base import Executor, Limits
from lmkiln.runtime.executors.batch import Batch, PackedBatch
from lmkiln.runtime.sessions.base import KernelSession


@dataclass(frozen=True)
class _CapturedStep:
    buffer: Tensor
    inputs: dict[str, Tensor]  # the graph reads them, so they must live
    replay: Callable[[], Tensor]


class GraphedExecutor(Executor):
    """Launches mixed batches from Python, and replays a captured CUDA graph for each size of decode batch."""

    session: KernelSession

    def __init__(self, session: KernelSession, limits: Limits) -> None:
        super().__init__(session, limits)
        self._graphs = driver.GraphRecorder()
        self._captured: dict[int, _CapturedStep] = {}
        self._capturable = session.group is None or session.group.capturable
        self._table_width = pages_for(self.artifact.manifest.dimensions.context, self.plan.page_size)
        session.attach_state(self.allocate_pools())

    def forward(self, batch: Batch) -> Tensor:
        if self._capturable and (rows := batch.graph_rows):
            return self._replay(batch, min(rows, self.plan.max_sequences))
        packed = self._pack(batch)
        inputs = packed.views(packed.host.to(self.device, non_blocking=True))
        inputs |= batch.image_inputs(self.plan, self.device)
        _take_prev_tokens(inputs, batch)
        if packed.outputs:
            return self.session.run(inputs, packed.outputs)[LOGITS]
        self.session.update_state(inputs)
        return self.session.blank_outputs(0)[LOGITS]

    def _replay(self, batch: Batch, rows: int) -> Tensor:
        if rows not in self._captured:
            self._captured[rows] = self._capture(rows)
        step = self._captured[rows]
        step.buffer.copy_(self._pack(batch.padded(rows, self.page_count)).host, non_blocking=True)
        _take_prev_tokens(step.inputs, batch)
        return step.replay()[: len(batch.seqs)]

    def _capture(self, rows: int) -> _CapturedStep:
        padding = Batch([]).padded(rows, self.page_count)
        packed, run = self._pack(padding), self.session.for_capture()
        buffer = packed.host.to(self.device)
        inputs = packed.views(buffer) | padding.image_inputs(self.plan, self.device)
        return _CapturedStep(buffer, inputs, self._graphs.record(lambda: run(inputs, rows)[LOGITS]))

    def _pack(self, batch: Batch) -> PackedBatch:
        return PackedBatch(batch, self._table_width, pinned=self.device.type == "cuda")


def _take_prev_tokens(inputs: dict[str, Tensor], batch: Batch) -> None:
    if batch.prev_token_ids is not None:
        inputs[TOKEN_IDS][: len(batch.prev_token_ids)].copy_(batch.prev_token_ids)
