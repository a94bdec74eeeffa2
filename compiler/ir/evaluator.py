"""Runs a graph with the ops' reference implementations, holding one block's weights at a time.

It calibrates the passes and is the oracle for every backend.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.formats.activations import ACTIVATIONS, INT8
from lmkiln.artifacts.formats.fp4 import Fp4
from lmkiln.artifacts.formats.grouped import GroupedIntegers
from lmkiln.compiler.ir.feeds import Feed, token_feeds
from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, weight_of
from lmkiln.compiler.ir.ops.base import Composite, Op
from lmkiln.compiler.ir.ops.experts import GroupedLinear
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.ops.routing import Route
from lmkiln.compiler.ir.weights import Weight
from lmkiln.errors import UsageError

Block = list[ir.Node]
Observer = Callable[[ir.Node, list[Tensor]], None]
Progress = Callable[[float], None]  # takes the share of the work that is done

_LOW_BITS = (1 << 13) - 1  # those of float32's mantissa that float16 lacks


def part_of(progress: Progress, index: int, count: int) -> Progress:
    """Reports one of `count` equal parts of the work."""
    return lambda share: progress((index + share) / count)


class Float16Overflow(UsageError):
    def __init__(self, where: str) -> None:
        super().__init__(f"{where} overflows float16.")
        self.where = where


def damaged(where: str) -> UsageError:
    return UsageError(f"{where} holds NaN or infinite values. The checkpoint may be damaged.")


@dataclass(frozen=True)
class Arithmetic:
    """An imitation of how a device rounds, which shows how far a correct plan may stray from the exact result."""

    dtype: torch.dtype = torch.float32  # of weights and activations
    jitter: bool = False  # cuts activations to float16's precision, but not to its range
    int8_products: bool = False  # a weight-only linear rounds each group of its input to int8
    ranks: int = 1  # each of which rounds its part of a token's activations with a scale of its own
    rounds_activations: bool = True  # False leaves those of 8-bit linears as they are
    near_tie: float = 0.0  # a router decides the other way wherever it has less than this margin

    def run(self, op: Op, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
        if isinstance(op, Composite):
            return op.compose(self.run, x, *others)
        if isinstance(op, GroupedLinear):
            return op.by_expert(self.run, x, *others)
        if isinstance(op, Linear) and self.int8_products and isinstance(op.format, GroupedIntegers | Fp4):
            x = INT8.round(x.reshape(-1, op.format.group_size)).view(x.shape)
        if isinstance(op, Linear) and self.ranks > 1 and op.rounds_activations:
            x = torch.cat([ACTIVATIONS[op.activations].round(part) for part in x.tensor_split(self.ranks, 1)], 1)
            exact = op.product(x, *others)
        elif isinstance(op, Linear) and not self.rounds_activations:
            exact = op.product(x, *others)
        elif isinstance(op, Route):
            exact = op.with_near_ties_flipped(self.near_tie, x, *others)
        else:
            exact = op.reference(x, *others)
        return [y if index in op.integer_outputs else self._rounded(y) for index, y in enumerate(exact)]

    def held(self, weight: ir.Value, tensor: Tensor) -> Tensor:
        """A weight's tensor as the device holds it, in float32 if it is a float."""
        exact = all(index in op_of(node).float32_inputs for node, index in weight.uses())
        return tensor.to(torch.float32 if exact else self.dtype).float() if tensor.is_floating_point() else tensor

    def _rounded(self, exact: Tensor) -> Tensor:
        y = exact.to(self.dtype).float()
        return (y.view(torch.int32) & ~_LOW_BITS).view(y.dtype) if self.jitter else y


EXACT = Arithmetic()


def split_into_blocks(graph: ir.Graph) -> list[Block]:
    """Cuts wherever a single activation is alive, side inputs apart: around each attention and feed-forward block."""
    blocks: list[Block] = [[]]
    waiting: dict[ir.Value, set[ir.Node]] = {}
    for node in graph:
        blocks[-1].append(node)
        waiting = {value: readers - {node} for value, readers in waiting.items() if readers - {node}}
        waiting |= {value: set(value.consumers()) for value in node.outputs if not _is_side_input(value)}
        if list(waiting) == [node.outputs[-1]]:
            blocks.append([])
    return [block for block in blocks if block]


def _is_side_input(value: ir.Value) -> bool:
    return any(index in op_of(node).side_inputs for node, index in value.uses())


class Evaluator:
    """Runs some batches through a graph, block by block."""

    def __init__(
        self,
        feeds: Sequence[Feed],
        device: torch.device,
        arithmetic: Arithmetic = EXACT,
        load: Callable[[Weight], Tensor] = lambda weight: weight.load(),
    ) -> None:
        self._feeds = feeds
        self._device = device
        self._arithmetic = arithmetic
        self._load_stored = load
        self._hidden: list[Tensor | None] = [None] * len(feeds)
        self._side_inputs: list[dict[str, Tensor]] = [{} for _ in feeds]  # by name

    @property
    def activations(self) -> list[Tensor]:
        """What the last block gave, [tokens, width] for each batch."""
        return [hidden for hidden in self._hidden if hidden is not None]

    def advance(self, block: Block, observe: Observer | None = None) -> None:
        for index, output in enumerate(self.outputs(block, observe)):
            self._hidden[index] = output

    def run(self, graph: ir.Graph, progress: Progress = lambda share: None) -> Iterator[Tensor]:
        """The graph's float32 output for each batch in turn."""
        *body, last = split_into_blocks(graph)
        for done, block in enumerate(body, start=1):
            self.advance(block)
            progress(done / len(body))
        yield from self.outputs(last)

    def outputs(self, block: Block, observe: Observer | None = None) -> Iterator[Tensor]:
        """What the next block gives for each batch in turn. Unlike `advance`, it keeps none of them."""
        operands = {value for node in block for value in inputs_of(node)}
        weights = {value: self._load(value) for value in operands if value.is_initializer()}
        lasting = [*filter(_is_side_input, {*operands, *(value for node in block for value in node.outputs)})]
        for feed, hidden, kept in zip(self._feeds, self._hidden, self._side_inputs, strict=True):
            values = weights | {value: kept[name_of(value)] for value in lasting if value.name in kept}
            for node in block:
                for value in inputs_of(node):
                    if value not in values:
                        given = feed(value).to(self._device) if value.is_graph_input() else hidden
                        assert given is not None
                        values[value] = given
                inputs = [values[value] for value in inputs_of(node)]
                if observe:
                    observe(node, inputs)
                values |= zip(node.outputs, self._arithmetic.run(op_of(node), *inputs), strict=True)
            kept.update({name_of(value): values[value] for value in lasting})
            output = values[block[-1].outputs[-1]]
            if not output.sum().isfinite():
                raise self._not_finite(values)
            yield output

    def _load(self, value: ir.Value) -> Tensor:
        return self._arithmetic.held(value, self._load_stored(weight_of(value)).to(self._device))

    def _not_finite(self, values: dict[ir.Value, Tensor]) -> UsageError:
        culprit = next((value for value, tensor in values.items() if not tensor.isfinite().all()), [*values][-1])
        if self._arithmetic.dtype == torch.float16:
            return Float16Overflow(name_of(culprit))
        return damaged(name_of(culprit))


def evaluate_logits(
    graph: ir.Graph,
    sequences: Sequence[Sequence[int]],
    device: torch.device,
    arithmetic: Arithmetic = EXACT,
    progress: Progress = lambda share: None,
) -> Iterator[Tensor]:
    """A decoder's float32 logits [tokens, vocabulary] for each sequence in turn."""
    feeds = token_feeds(sequences)
    for feed, logits in zip(feeds, Evaluator(feeds, device, arithmetic).run(graph, progress), strict=True):
        yield from logits.split(feed.lengths)


def evaluate_side_by_side(
    variants: Sequence[tuple[ir.Graph, Arithmetic]],
    sequences: Sequence[Sequence[int]],
    device: torch.device,
    progress: Progress,
) -> Iterator[list[Tensor]]:
    """Each variant's logits in turn, by sequence, for graphs that have the same blocks and differ in their ops.

    All finish a block before any begins the next, so a weight is read and sent to the device only once.
    """
    feeds, load = token_feeds(sequences), functools.cache(lambda weight: weight.load().to(device))
    evaluators = [Evaluator(feeds, device, arithmetic, load) for _, arithmetic in variants]
    *body, heads = zip(*(split_into_blocks(graph) for graph, _ in variants), strict=True)
    for done, blocks in enumerate(body, start=1):
        for evaluator, block in zip(evaluators, blocks, strict=True):
            evaluator.advance(block)
        load.cache_clear()
        progress(done / len(body))
    for evaluator, head in zip(evaluators, heads, strict=True):
        batches = zip(feeds, evaluator.outputs(head), strict=True)
        yield [rows for feed, logits in batches for rows in logits.split(feed.lengths)]


def evaluate_features(tower: ir.Graph, feed: Feed, device: torch.device, arithmetic: Arithmetic = EXACT) -> Tensor:
    """A vision tower's float32 features, on the CPU."""
    [features] = Evaluator([feed], device, arithmetic).run(tower)
    return features.cpu()
