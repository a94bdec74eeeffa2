"""The linears of a graph, whether each is a node of its own or lies within a mixture's experts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, rewrite_ops, shape_of
from lmkiln.compiler.ir.ops import AdaptedLinear, CappedLinear, Experts, Linear, Op


class GraphLinear(NamedTuple):
    name: str  # which the names of its quantised parts begin with
    op: Linear
    parts: Sequence[ir.Value]
    inputs: int
    experts: int = 1  # whose rows it stacks

    @property
    def outputs(self) -> int:
        return int(shape_of(self.parts[0])[0])


def linears_of(nodes: Iterable[ir.Node]) -> Iterator[GraphLinear]:
    for node in nodes:
        name, inputs = name_of(node), inputs_of(node)
        if isinstance(op := op_of(node), AdaptedLinear | CappedLinear):
            op = op.linear
        if isinstance(op, Linear):
            yield GraphLinear(name, op, op.split_operands(inputs[1:])[0], shape_of(inputs[0])[1])
        elif isinstance(op, Experts):
            shapes, stored = tuple(map(shape_of, inputs)), op.split_operands(inputs[3:])
            gate_up, down = op.gate_up.split_operands(stored.gate_up)[0], op.down.split_operands(stored.down)[0]
            yield GraphLinear(f"{name}.gate_up", op.gate_up, gate_up, shapes[0][1], op.count)
            yield GraphLinear(f"{name}.down", op.down, down, op.width(shapes), op.count)


def with_linears(op: Op, rewrite: Callable[[Linear], Linear]) -> Op:
    if isinstance(op, Experts):
        return replace(op, gate_up=rewrite(op.gate_up), down=rewrite(op.down))
    if isinstance(op, CappedLinear):
        return replace(op, linear=rewrite(op.linear))
    return rewrite(op) if isinstance(op, Linear) else op


def rewrite_linears(graph: ir.Graph, rewrite: Callable[[Linear], Linear]) -> ir.Graph:
    """A copy of the graph, in which each linear is rewritten to one with the same operands."""
    return rewrite_ops(graph, Op, lambda op: with_linears(op, rewrite))
