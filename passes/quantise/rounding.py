"""Puts quantised weights in the graph: blank ones to plan with, or ones rounded to the nearest (RTN)."""

from collections.abc import Iterable

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.formats.base import WeightFormat
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.graph import add_weight, inputs_of, make_node, name_of, replace_nodes, shape_of, weight_of
from lmkiln.compiler.ir.weights import Spill, Weight
from lmkiln.passes.quantise.base import Quantiser


def named_parts(linear: ir.Node, format: WeightFormat, parts: Iterable[Tensor]) -> dict[str, Tensor]:
    return {f"{linear.name}.{name}": part for name, part in zip(format.part_names, parts, strict=True)}


def substitute(graph: ir.Graph, linear: ir.Node, quantiser: Quantiser, parts: Iterable[Weight]) -> None:
    x, _, *bias = inputs_of(linear)
    operands = [x, *(add_weight(graph, part) for part in parts), *bias]
    replace_nodes([linear], make_node(quantiser.op, operands, name_of(linear)), linear.outputs)


def outline(graph: ir.Graph, quantiser: Quantiser) -> ir.Graph:
    """The graph as `quantiser` will leave it, but with blank weights that take no memory."""
    graph, format = graph.clone(), quantiser.op.format
    for linear in filter(quantiser.covers, list(graph)):
        parts = format.parts(*shape_of(inputs_of(linear)[1])).values()
        blanks = named_parts(linear, format, (torch.zeros((), dtype=dtype).expand(shape) for shape, dtype in parts))
        substitute(graph, linear, quantiser, (Weight(name, x.shape, x.dtype, x.clone) for name, x in blanks.items()))
    return graph


def round_to_nearest(
    graph: ir.Graph, quantiser: Quantiser, spill: Spill, device: torch.device, progress: Progress
) -> ir.Graph:
    """Quantises with no calibration: for a method that needs none, or for random weights, which have no structure."""
    graph, format = graph.clone(), quantiser.op.format
    linears = list(filter(quantiser.covers, graph))
    for done, linear in enumerate(linears, start=1):
        parts = named_parts(linear, format, format.quantise(weight_of(inputs_of(linear)[1]).load().to(device).float()))
        substitute(graph, linear, quantiser, (spill.keep(name, part) for name, part in parts.items()))
        progress(done / len(linears))
    return graph
