"""The executor of plans of standard ops whose runs can be captured. It replays a CUDA graph for each decode run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from lmkiln.artifacts.plans import pages_for
from lmkiln.plugins.cuda import driver
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.executors.standard import StandardExecutor
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.sessions.base import NamedTensors, Session

_LEAST_WIDTH = 8  # pages
# Of a run's allowance, since the graphs hold their memory for good. The larger a run, the less its launches matter.
_GRAPHS_SHARE = 1 / 4


class DecodeShape(NamedTuple):
    sequences: int
    table_width: int


class _Graph(NamedTuple):
    inputs: NamedTensors  # where it reads them
    replay: Callable[[], Tensor]


class GraphedStandardExecutor(StandardExecutor):
    """Pads a decode run to a power of two in sequences and in pages. All those graphs are captured as it loads."""

    def __init__(self, session: Session, limits: Limits) -> None:
        super().__init__(session, limits)
        recorder = driver.GraphRecorder()
        # The largest first, so that the others reuse its memory.
        shapes = sorted(self._shapes(), key=lambda shape: shape.sequences * shape.table_width, reverse=True)
        self._graphs = {shape: self._record(recorder, shape) for shape in shapes}

    def step_bytes(self, context: int) -> int:
        return super().step_bytes(context) + self._graph_bytes

    @property
    def _graph_bytes(self) -> int:
        return int(_GRAPHS_SHARE * self._allowance)

    def _shapes(self) -> Iterator[DecodeShape]:
        if not self.plan.profiles:  # an engine of format 1 resizes its memory, which fails for a captured context
            return
        limit = self.run_limit._replace(memory=self._graph_bytes)
        for width in _doubling(_LEAST_WIDTH, pages_for(self.context, self.plan.page_size)):
            most = limit.most_sequences(1, width * self.plan.page_size)
            yield from (DecodeShape(count, width) for count in _doubling(1, self.max_sequences) if count <= most)

    def _record(self, recorder: driver.GraphRecorder, shape: DecodeShape) -> _Graph:
        inputs = {name: x.to(self.device) for name, x in self._padded(Batch([]), shape).items()}
        run = self.session.for_capture()
        return _Graph(inputs, recorder.record(lambda: self._run(run, inputs)))

    def _forward_alike(self, batch: Batch) -> Tensor:
        step, width = batch.shape, self._table_width(batch)
        holding = [shape for shape in self._graphs if shape.sequences >= step.tokens and shape.table_width >= width]
        if not (holding and step.tokens == step.sequences == step.outputs):
            return super()._forward_alike(batch)
        graph = self._graphs[shape := min(holding)]
        for name, x in self._padded(batch, shape).items():
            graph.inputs[name].copy_(x)
        return graph.replay()[: step.outputs]

    def _padded(self, batch: Batch, shape: DecodeShape) -> NamedTensors:
        """Padding sequences write to the spare page."""
        padding = [SeqSlice([0], 0, [self.page_count])] * (shape.sequences - len(batch.seqs))
        return self._inputs(Batch([*batch.seqs, *padding]), shape.table_width)


def _doubling(first: int, last: int) -> Iterator[int]:
    while first < last:
        yield first
        first *= 2
    yield last
