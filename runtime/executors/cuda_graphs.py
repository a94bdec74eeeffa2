"""The executor of plans that run our kernels. It pads each step to one of a few shapes, and replays a CUDA graph."""

import bisect
import itertools
import math
from collections.abc import Callable

from torch import Tensor

from lmkiln.artifacts.adapter_slots import most_tiles
from lmkiln.artifacts.plans import ADAPTER_TILES, LOGITS, VERIFIED_TOKENS, pages_for
from lmkiln.plugins.cuda import driver
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch, StepShape
from lmkiln.runtime.executors.step_inputs import StepInputs
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.sessions.base import KernelSession, Session

# A GEMM takes rows in tiles of about these sizes, so padding to them costs little.
_FEW_TOKENS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448)
_MANY_TOKENS_APART = 128
# An empty sequence costs attention a few idle blocks and the head a row, so these can lie far apart.
_MIXED_SEQUENCES = (8, 64)

# These two give the 0.6 GB that an 8B model was measured to take.
_LIVE_HIDDEN_STATES = 8  # a token's activations that are held at once, in hidden sizes
_GRAPH_BYTES_PER_LAYER = 64 * 1024


class GraphShapes:
    """The shapes of step that have a CUDA graph.

    Kernels tell a decode step by its having as many sequences as tokens. A mixed step has fewer, and if any of its
    tokens are padding, the last of its sequences must be padding too: those tokens write to that one's page. A
    verifying step has more sequences than tokens. Where there are adapters, each shape comes without tiles and with.
    """

    def __init__(self, max_tokens: int, max_sequences: int, padded_sequences: int, adapters: int = 0) -> None:
        """`padded_sequences` is how many the session takes, padding included."""
        self._adapters = adapters
        tokens = sorted({*_FEW_TOKENS, *range(_MANY_TOKENS_APART, max_tokens, _MANY_TOKENS_APART)})
        self._decode = [StepShape(count, count, count) for count in _up_to(max_sequences, tokens)]
        self._mixed = [
            StepShape(count, min(outputs + 1, count - 1, padded_sequences), outputs)
            for count in _up_to(max_tokens, [count for count in tokens if count >= _MIXED_SEQUENCES[0]])
            for outputs in _up_to(min(count, max_sequences), list(_MIXED_SEQUENCES))
        ]
        most_verified = min(VERIFIED_TOKENS * max_sequences, padded_sequences - 1, max_tokens)
        self._verifying = [StepShape(count, count + 1, count) for count in _up_to(most_verified, tokens[1:])]
        # A long prompt's chunks want no logits, and so spare the last MLP and the head.
        bisect.insort(self._mixed, StepShape(max_tokens, 2, 0))

    @property
    def all(self) -> list[StepShape]:
        plain = {*self._decode, *self._verifying, *self._mixed}
        return sorted({*plain, *map(self._with_tiles, plain if self._adapters else ())})

    def holding(self, step: StepShape, longest: int) -> StepShape | None:
        """The smallest that holds the step, if any does. `longest` is the most tokens that a sequence brings."""
        verifies = longest <= VERIFIED_TOKENS and step.tokens <= self._verifying[-1].tokens
        shapes = self._decode if step.tokens == step.sequences else self._verifying if verifies else self._mixed
        for shape in itertools.islice(shapes, bisect.bisect_left(shapes, (step.tokens,)), None):
            if shape.sequences >= step.sequences + (shape.tokens > step.tokens) and shape.outputs >= step.outputs:
                return self._with_tiles(shape) if step.tiles > 1 else shape
        return None

    def _with_tiles(self, shape: StepShape) -> StepShape:
        return shape._replace(tiles=most_tiles(shape.tokens, min(self._adapters + 1, shape.sequences, shape.tokens)))


def _up_to(limit: int, sizes: list[int]) -> list[int]:
    return [*(size for size in sizes if size < limit), limit]


class GraphedExecutor(Executor):
    """Captures all of its graphs as it loads, so that no request waits for a capture, or for launches from Python.

    It launches a step itself only if no graph holds it, or if the ranks' collectives cannot be captured.
    """

    session: KernelSession

    def __init__(
        self, session: KernelSession, limits: Limits, draft: Session | None = None, decoder: Executor | None = None
    ) -> None:
        super().__init__(session, limits, draft)
        pools = self.allocate_pools(decoder) | self.allocate_states()
        session.attach_state(pools | self.adapter_pools)
        self._shapes = self._graph_shapes()
        table_width = pages_for(self.artifact.manifest.dimensions.context, self.plan.page_size)
        self._inputs = StepInputs(self.plan, self.device, table_width, self.page_count, self.table_widths)
        self._replays: dict[StepShape, Callable[[], Tensor]] = {}
        if session.group is None or session.group.capturable:
            self._capture()

    def step_bytes(self, context: int) -> int:
        """An estimate of what capturing takes: the largest step twice, since each is rehearsed, and the graphs."""
        model = self.artifact.manifest.dimensions
        hidden = math.isqrt(model.parameters // (12 * model.layers))  # a layer has about 12 * hidden**2 weights
        step = self.plan.max_tokens * _LIVE_HIDDEN_STATES * hidden + self.max_sequences * model.vocabulary
        return (
            2 * step * self.session.dtype.itemsize
            + len(self._graph_shapes().all) * model.layers * _GRAPH_BYTES_PER_LAYER
        )

    def _forward(self, batch: Batch) -> Tensor:
        step, tables = batch.shape, self.step_tables(batch.seqs)
        if ADAPTER_TILES in tables:
            step = step._replace(tiles=len(tables[ADAPTER_TILES]))
        longest = 1 if step.tokens == step.sequences else max(len(seq.token_ids) for seq in batch.seqs)
        shape = self._shapes.holding(step, longest) or step
        if shape not in self._replays and shape.sequences <= shape.tokens:
            shape = step  # with no graph, padding serves only to mark a verifying step
        self._inputs.load(batch, tables, shape)
        if replay := self._replays.get(shape):
            return replay()[: step.outputs]
        return self.run_plan(self.session.run, self._inputs.views(shape), shape.outputs)[LOGITS][: step.outputs]

    def _graph_shapes(self) -> GraphShapes:
        return GraphShapes(
            self.plan.max_tokens, self.max_sequences, self.session.padded_sequences, self.limits.adapters
        )

    def _capture(self) -> None:
        recorder = driver.GraphRecorder()
        for shape in reversed(self._shapes.all):  # the largest first, so that the others reuse its memory
            self._replays[shape] = self._record(recorder, shape)

    def _record(self, recorder: driver.GraphRecorder, shape: StepShape) -> Callable[[], Tensor]:
        self._inputs.load(Batch([]), {}, shape)
        run, inputs = self.session.for_capture(), self._inputs.views(shape)
        return recorder.record(lambda: self.run_plan(run, inputs, shape.outputs)[LOGITS], keep_result=False)
