"""Executors whose plans take any step as it is, and whose decode steps are replayed as CUDA graphs."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import TOKEN_IDS, pages_for
from lmkiln.artifacts.reader import Artifact
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.runtime.executors.base import Executor, Limits, SeqSlice
from lmkiln.runtime.executors.batch import StepInputs
from lmkiln.runtime.executors.images import image_inputs

Forward = Callable[[dict[str, Tensor]], Tensor]


@dataclass(frozen=True)
class _CapturedStep:
    buffer: Tensor
    inputs: dict[str, Tensor]  # the graph reads them, so they must live
    replay: Callable[[], Tensor]


class GraphedExecutor(Executor):
    def __init__(self, artifact: Artifact, entry: PlanEntry, limits: Limits, group: Communicator | None = None) -> None:
        super().__init__(artifact, entry, limits, driver.current_device(), group)
        driver.unload_unused_kernels()
        self._graphs = driver.GraphRecorder()
        self._captured: dict[int, _CapturedStep] = {}
        self._table_width = pages_for(artifact.manifest.dimensions.context, self.plan.page_size)

    @abstractmethod
    def launcher(self, for_capture: bool) -> Forward:
        """What enqueues a step on the current stream. One that is for capture sees a single shape."""

    def forward(self, seqs: Sequence[SeqSlice], prev_token_ids: Tensor | None = None) -> Tensor:
        capturable = self.group is None or self.group.capturable
        if capturable and all(len(seq.token_ids) == seq.outputs == 1 and not seq.images for seq in seqs):
            return self._decode(seqs, prev_token_ids)
        inputs = self._pack(seqs)
        views = inputs.views(inputs.host.to(self.device, non_blocking=True)) | self._images(seqs)
        _feed_back(views[TOKEN_IDS], prev_token_ids)
        return self.launcher(for_capture=False)(views)[: inputs.outputs]

    def _decode(self, seqs: Sequence[SeqSlice], prev_token_ids: Tensor | None) -> Tensor:
        rows = min(_padded_batch(len(seqs)), self.plan.max_sequences)
        inputs = self._pack([*seqs, *[SeqSlice([0], 0, [self.page_count])] * (rows - len(seqs))])
        if rows not in self._captured:
            self._captured[rows] = self._capture(rows)
        step = self._captured[rows]
        step.buffer.copy_(inputs.host, non_blocking=True)
        _feed_back(step.inputs[TOKEN_IDS], prev_token_ids)
        return step.replay()[: len(seqs)]

    def _capture(self, rows: int) -> _CapturedStep:
        seqs = [SeqSlice([0], 0, [self.page_count])] * rows
        padding = self._pack(seqs)
        buffer = padding.host.to(self.device)
        views, launch = padding.views(buffer) | self._images(seqs), self.launcher(for_capture=True)
        return _CapturedStep(buffer, views, self._graphs.record(lambda: launch(views)))

    def _images(self, seqs: Sequence[SeqSlice]) -> dict[str, Tensor]:
        return image_inputs(seqs, self.plan.image_width, self.dtype, self.device)

    def _pack(self, seqs: Sequence[SeqSlice]) -> StepInputs:
        return StepInputs(seqs, self._table_width, pinned=self.device.type == "cuda")


def _padded_batch(size: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96...: few graphs, and at most a third of a large batch wasted."""
    power = 1 << (size - 1).bit_length()
    return 3 * power // 4 if 8 < size <= 3 * power // 4 else power


def _feed_back(token_ids: Tensor, prev_token_ids: Tensor | None) -> None:
    if prev_token_ids is not None:
        token_ids[: len(prev_token_ids)].copy_(prev_token_ids)
