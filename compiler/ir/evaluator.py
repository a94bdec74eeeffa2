"""Runs a graph with the ops' reference implementations, holding one block's weights at a time.

It calibrates the passes and is the oracle for every backend.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.formats.int8 import Int8Weight
from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, shape_of, weight_of
from lmkiln.compiler.ir.ops import Op, W4A16Linear
from lmkiln.compiler.ir.vision import IMAGE_INPUTS, image_input
from lmkiln.errors import UsageError

Batch = list[Sequence[int]]
Block = list[ir.Node]
Observer = Callable[[ir.Node, list[Tensor]], None]
Progress = Callable[[float], None]  # takes the share of the work that is done

_BATCH_TOKENS = 1024
_ALL = slice(None)
_LOW_BITS = (1 << 13) - 1  # those of float32's mantissa that float16 lacks


class Float16Overflow(UsageError):
    def __init__(self, where: str) -> None:
        super().__init__(f"{where} overflows float16.")
        self.where = where


def damaged(where: str) -> UsageError:
    return UsageError(f"{where} holds NaN or infinite values. The checkpoint may be damaged.")


@dataclass(frozen=True)
class Arithmetic:
    """The rounding of a device, imitated to show what it costs."""

    dtype: torch.dtype = torch.float32  # of weights and activations
    jitter: bool = False  # cuts activations to float16's precision, but not to its range
    int8_products: bool = False  # a 4-bit linear rounds each group of its input to int8

    def run(self, op: Op, x: Tensor, *others: Tensor) -> list[Tensor]:
        if self.int8_products and isinstance(op, W4A16Linear):
            x = Int8Weight.nearest(x.reshape(-1, op.group_size)).dequantise().view(x.shape)
        outputs = [output.to(self.dtype).float() for output in op.reference(x, *others)]
        return [(y.view(torch.int32) & ~_LOW_BITS).view(y.dtype) for y in outputs] if self.jitter else outputs


EXACT = Arithmetic()


def split_into_blocks(graph: ir.Graph) -> list[Block]:
    """Cuts wherever a single activation is alive: around each attention and each feed-forward block."""
    blocks: list[Block] = [[]]
    waiting: dict[ir.Value, set[ir.Node]] = {}
    for node in graph:
        blocks[-1].append(node)
        waiting = {value: readers - {node} for value, readers in waiting.items() if readers - {node}}
        waiting |= {value: set(value.consumers()) for value in node.outputs}
        if len(waiting) == 1:
            blocks.append([])
    return [block for block in blocks if block]


class Evaluator:
    """Carries whole sequences through a graph, block by block. `batches` picks the batches of them that it takes."""

    def __init__(
        self,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
        arithmetic: Arithmetic = EXACT,
        batches: slice = _ALL,
    ) -> None:
        self._device = device
        self._arithmetic = arithmetic
        self._batches = [*_batches(sequences)][batches]
        self._steps = [_step_inputs(batch, device) for batch in self._batches]
        self._hidden: list[Tensor | None] = [None] * len(self._steps)

    @property
    def activations(self) -> list[Tensor]:
        """What the last block gave, [tokens, width] for each batch."""
        return [hidden for hidden in self._hidden if hidden is not None]

    def advance(self, block: Block, observe: Observer | None = None) -> None:
        for index, output in enumerate(self._outputs(block, observe)):
            self._hidden[index] = output

    def logits(self, graph: ir.Graph, progress: Progress = lambda share: None) -> Iterator[Tensor]:
        """float32 [tokens, vocabulary] for each sequence in turn."""
        *body, head = split_into_blocks(graph)
        for done, block in enumerate(body, start=1):
            self.advance(block)
            progress(done / len(body))
        for step, output in zip(self._steps, self._outputs(head, None), strict=True):
            yield from output.split(step[plans.QUERY_STARTS].diff().tolist())

    def _outputs(self, block: Block, observe: Observer | None) -> Iterator[Tensor]:
        operands = {value for node in block for value in inputs_of(node)}
        weights = {value: self._load(value) for value in operands if value.is_initializer()}
        for batch, step, hidden in zip(self._batches, self._steps, self._hidden, strict=True):
            values = dict(weights)
            for node in block:
                for value in inputs_of(node):
                    if value not in values:
                        values[value] = self._feed(value, batch, step, hidden)
                inputs = [values[value] for value in inputs_of(node)]
                if observe:
                    observe(node, inputs)
                values |= zip(node.outputs, self._arithmetic.run(op_of(node), *inputs), strict=True)
            output = values[block[-1].outputs[-1]]
            if not output.sum().isfinite():
                raise self._not_finite(values)
            yield output

    def _load(self, value: ir.Value) -> Tensor:
        tensor = weight_of(value).load().to(self._device)
        return tensor.to(self._arithmetic.dtype).float() if tensor.is_floating_point() else tensor

    def _feed(self, value: ir.Value, batch: Batch, step: dict[str, Tensor], hidden: Tensor | None) -> Tensor:
        if not value.is_graph_input():
            assert hidden is not None
            return hidden
        if value.name in step:
            return step[name_of(value)]
        if value.name in IMAGE_INPUTS:
            return image_input(value, batch).to(self._device)
        _, pair, kv_heads, _, head_dim = shape_of(value)  # a cache: one page per sequence
        longest = int(step[plans.POSITIONS].max()) + 1
        return torch.zeros(len(step[plans.PAGE_TABLE]), pair, kv_heads, longest, head_dim, device=self._device)

    def _not_finite(self, values: dict[ir.Value, Tensor]) -> UsageError:
        culprit = next((value for value, tensor in values.items() if not tensor.isfinite().all()), [*values][-1])
        if self._arithmetic.dtype == torch.float16:
            return Float16Overflow(name_of(culprit))
        return damaged(name_of(culprit))


def _batches(sequences: Sequence[Sequence[int]]) -> Iterator[Batch]:
    batch: Batch = []
    for sequence in sequences:
        if batch and sum(map(len, batch)) + len(sequence) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(sequence)
    yield batch


def _step_inputs(sequences: Batch, device: torch.device) -> dict[str, Tensor]:
    starts = [0, *itertools.accumulate(map(len, sequences))]
    inputs = {
        plans.TOKEN_IDS: [token for sequence in sequences for token in sequence],
        plans.POSITIONS: [position for sequence in sequences for position in range(len(sequence))],
        plans.QUERY_STARTS: starts,
        plans.PAGE_TABLE: [[page] for page in range(len(sequences))],
        plans.LOGIT_ROWS: list(range(starts[-1])),
    }
    return {name: torch.tensor(values, device=device) for name, values in inputs.items()}
