"""Fits a graph to a backend's kernels: it fuses what the backend has one kernel for, and expands what it has not."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import (
    inputs_of,
    make_node,
    name_of,
    nodes_of,
    op_of,
    replace_nodes,
    shape_of,
    sole_producer,
    take_over,
)


def fuse(graph: ir.Graph, composites: Collection[type[ops.Composite]]) -> ir.Graph:
    """A copy of the graph with no composite ops but those of the given kinds. What matches no pattern runs unfused."""
    graph = graph.clone()
    for node, op in nodes_of(graph, ops.Composite):
        if type(op) not in composites or (isinstance(op, ops.AdaptedLinear) and not op.linear.quantised):
            _expand(graph, node, op)
    for kind, rewrite in _REWRITES.items():
        for node in graph if kind in composites else ():
            rewrite(node)
    return graph


def _expand(graph: ir.Graph, node: ir.Node, composite: ops.Composite) -> None:
    numbers = itertools.count()

    def apply(op: ops.Op, *inputs: ir.Value) -> Sequence[ir.Value]:
        graph.insert_before(node, part := make_node(op, inputs, f"{node.name}.{op.label}{next(numbers)}"))
        return part.outputs

    take_over(node.outputs, composite.compose(apply, *inputs_of(node)))
    graph.remove(node, safe=True)


def _fuse_add_norm(add: ir.Node) -> None:
    """An `Add` and the whole-row `RMSNorm` straight after it. The sum stays available, as the residual."""
    if not isinstance(plain := op_of(add), ops.Add):
        return
    [total] = add.outputs
    for norm, op in nodes_of(total.consumers(), ops.RMSNorm):
        if shape_of(gain := inputs_of(norm)[1]) == shape_of(total)[1:]:
            fused = make_node(ops.AddRMSNorm(op.epsilon, plain.scale), [*inputs_of(add), gain], name_of(norm))
            replace_nodes([norm, add], fused, [*norm.outputs, total])
            return


def _fuse_gate(glu: ir.Node) -> None:
    """A GLU becomes the epilogue of a quantised linear that feeds nothing else. cuBLAS has no such epilogue."""
    if not isinstance(gate := op_of(glu), ops.GLU):
        return
    [x] = inputs_of(glu)
    if node := sole_producer(x, ops.Linear) or sole_producer(x, ops.AdaptedLinear):
        match op := op_of(node):
            case ops.AdaptedLinear():
                fused: ops.Op = replace(op, glu=gate)
            case ops.Linear(quantised=True):
                fused = ops.GatedLinear(op, gate)
            case _:
                return
        replace_nodes([node, glu], make_node(fused, inputs_of(node), name_of(node)), glu.outputs)


_REWRITES: dict[type[ops.Composite], Callable[[ir.Node], None]] = {
    ops.AddRMSNorm: _fuse_add_norm,
    ops.GatedLinear: _fuse_gate,
}
