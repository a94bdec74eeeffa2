"""Putting quantised weights in the graph, and the two ways to get some without calibrating."""

from collections.abc import Iterable

import onnx_ir as ir
import torch

from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.graph import add_weight, inputs_of, make_node, name_of, replace, shape_of, weight_of
from lmkiln.compiler.ir.weights import Spill, Weight
from lmkiln.passes.quantise.base import Quantised, Quantiser


def named_parts(linear: ir.Node, weight: Quantised) -> dict[str, torch.Tensor]:
    return {f"{linear.name}.{part}": tensor for part, tensor in weight._asdict().items()}


def substitute(graph: ir.Graph, linear: ir.Node, quantiser: Quantiser, parts: Iterable[Weight]) -> None:
    x, _, *bias = inputs_of(linear)
    operands = [x, *(add_weight(graph, part) for part in parts), *bias]
    replace([linear], make_node(quantiser.op, operands, name_of(linear)), linear.outputs)


def outline(graph: ir.Graph, quantiser: Quantiser) -> ir.Graph:
    """The graph as `quantiser` will leave it, but with blank weights that take no memory."""
    graph = graph.clone()
    for linear in filter(quantiser.covers, list(graph)):
        rows, width = shape_of(inputs_of(linear)[1])
        one_row = named_parts(linear, quantiser.nearest(torch.zeros(1, width)))
        blanks = {name: part.expand(rows, *part.shape[1:]) for name, part in one_row.items()}
        substitute(graph, linear, quantiser, (Weight(name, x.shape, x.dtype, x.clone) for name, x in blanks.items()))
    return graph


def round_to_nearest(
    graph: ir.Graph, quantiser: Quantiser, spill: Spill, device: torch.device, progress: Progress
) -> ir.Graph:
    """For random weights, which have no structure to find."""
    graph = graph.clone()
    linears = list(filter(quantiser.covers, graph))
    for done, linear in enumerate(linears, start=1):
        parts = named_parts(linear, quantiser.nearest(weight_of(inputs_of(linear)[1]).load().to(device).float()))
        substitute(graph, linear, quantiser, (spill.keep(name, part) for name, part in parts.items()))
        progress(done / len(linears))
    return graph
