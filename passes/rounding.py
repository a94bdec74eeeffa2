"""Rounding to asymmetric int4, and putting the result in the graph."""

from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.int4 import GROUP_SIZES, MAX_CODE, Int4Weight, pack_nibbles
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.graph import add_weight, inputs_of, make_node, name_of, op_of, replace, shape_of, weight_of
from lmkiln.compiler.ir.ops import Linear, W4A16Linear
from lmkiln.compiler.ir.weights import Spill
from lmkiln.errors import UsageError

_SMALLEST_SCALE = 2.0**-24  # float16's


class Grid(NamedTuple):
    """The sixteen values that a group can take. Both fields are [..., 1], to broadcast over a group."""

    scale: Tensor
    zero: Tensor

    @classmethod
    def spanning(cls, low: Tensor, high: Tensor) -> "Grid":
        """The range is widened to hold zero, or the zero point would not fit four bits."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = ((high - low) / MAX_CODE).clamp(min=_SMALLEST_SCALE).half().float()  # as it will be stored
        return cls(scale, (-low / scale).round().clamp(0, MAX_CODE))

    @classmethod
    def around(cls, groups: Tensor) -> "Grid":
        return cls.spanning(groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True))

    def steps(self, groups: Tensor) -> Tensor:
        """The nearest codes, less the zero point."""
        return (groups / self.scale).round_().clamp_(-self.zero, MAX_CODE - self.zero)

    def error(self, groups: Tensor) -> Tensor:
        return self.steps(groups).mul_(self.scale).sub_(groups)

    def encode(self, groups: Tensor) -> Int4Weight:
        """groups is [N, K / group_size, group_size]."""
        codes = self.steps(groups).add_(self.zero).to(torch.uint8).flatten(1)
        return Int4Weight(pack_nibbles(codes), self.scale[..., 0].half(), self.zero[..., 0].to(torch.uint8))


def is_quantisable(node: ir.Node) -> bool:
    """Every linear but the output head."""
    return isinstance(op_of(node), Linear) and not node.outputs[0].is_graph_output()


def choose_group_size(graph: ir.Graph, requested: int | None) -> int:
    widths = sorted({shape_of(inputs_of(node)[0])[1] for node in graph if is_quantisable(node)})
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if not fitting:
        raise UsageError(f"4-bit groups need input widths that are multiples of 32, and this model has {widths}.")
    if requested not in (None, *fitting):
        raise UsageError(
            f"Groups of {requested} do not divide this model's input widths {widths}. "
            f"Use --group-size {' or '.join(map(str, fitting))}, or leave it out."
        )
    return requested or fitting[0]


def substitute(graph: ir.Graph, linear: ir.Node, weight: Int4Weight, spill: Spill) -> None:
    x, _, *bias = inputs_of(linear)
    name = name_of(linear)
    parts = [add_weight(graph, spill.keep(f"{name}.{part}", tensor)) for part, tensor in weight._asdict().items()]
    replace([linear], make_node(W4A16Linear(weight.group_size), [x, *parts, *bias], name), linear.outputs)


def round_to_nearest(
    graph: ir.Graph, group_size: int, spill: Spill, device: torch.device, progress: Progress
) -> ir.Graph:
    """W4A16 with no calibration, for random weights, which have no structure to find."""
    graph = graph.clone()
    linears = list(filter(is_quantisable, graph))
    for done, linear in enumerate(linears, start=1):
        groups = weight_of(inputs_of(linear)[1]).load().to(device).float().unflatten(1, (-1, group_size))
        substitute(graph, linear, Grid.around(groups).encode(groups), spill)
        progress(done / len(linears))
    return graph
