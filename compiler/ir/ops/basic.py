"""Ops that gather, split, join and combine activations, and the activation functions."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.sharding import Slice
from lmkiln.compiler.ir.ops.base import Columns, Op, Shape, Shapes, ShardedOp, Tensors, require
from lmkiln.compiler.ir.sharding import share_inputs, share_outputs, shifted, spans_within

GateFunction = Literal["silu", "gelu_tanh"]
CLAMPED_SLOPE = 1.702  # of the sigmoid in a clamped GLU


@dataclass(frozen=True)
class Gather(Op):
    """Rows of a table: the embedding, and the choice of the tokens whose logits are wanted."""

    def shapes(self, table: Shape, rows: Shape) -> Shapes:
        require(len(table) == 2 and len(rows) == 1, "it takes a matrix and a list of rows")
        return ((rows[0], table[1]),)

    def reference(self, table: Tensor, rows: Tensor) -> Tensors:
        return (table[rows],)

    def shard_from(self, inputs: Shapes, degree: int, given: Columns | None) -> list[ShardedOp] | None:
        """An embedding is vocabulary-parallel. A table whose height varies is an activation, which every rank has."""
        if not isinstance(height := inputs[0][0], int):
            return None
        spans = share_outputs(height, degree)
        return [ShardedOp(GatherShard(), {0: Slice(0, (span,))}, None, first_row=span[0]) for span in spans]


@dataclass(frozen=True)
class GatherShard(Op):
    """`Gather` from the part of a table that begins at row `first[0]`. A row outside that part gives zeros."""

    def shapes(self, table: Shape, rows: Shape, first: Shape) -> Shapes:
        require(first == (1,), "the first row must be one number")
        return Gather().shapes(table, rows)

    def reference(self, table: Tensor, rows: Tensor, first: Tensor) -> Tensors:
        local = rows - first
        nearest = local.clamp(0, len(table) - 1)
        return (torch.where((local == nearest)[:, None], table[nearest], 0),)


@dataclass(frozen=True)
class Add(Op):
    """x * scale + y"""

    scale: float = 1.0

    def shapes(self, x: Shape, y: Shape) -> Shapes:
        require(x == y, "the shapes must be equal")
        return (x,)

    def reference(self, x: Tensor, y: Tensor) -> Tensors:
        return (torch.add(y, x, alpha=self.scale),)


@dataclass(frozen=True)
class Scale(Op):
    factor: float

    def shapes(self, x: Shape) -> Shapes:
        return (x,)

    def reference(self, x: Tensor) -> Tensors:
        return (x * self.factor,)


@dataclass(frozen=True)
class LearntScale(Op):
    """x times a weight that is one number."""

    float32_inputs = (1,)

    def shapes(self, x: Shape, factor: Shape) -> Shapes:
        require(factor == (1,), "the factor must be one number")
        return (x,)

    def reference(self, x: Tensor, factor: Tensor) -> Tensors:
        return (x * factor,)


@dataclass(frozen=True)
class SoftCap(Op):
    """limit * tanh(x / limit)"""

    limit: float

    def shapes(self, x: Shape) -> Shapes:
        return (x,)

    def reference(self, x: Tensor) -> Tensors:
        return ((x / self.limit).tanh_().mul_(self.limit),)


@dataclass(frozen=True)
class LayerInput(Op):
    """One layer's columns of an activation that is made before the first layer, for them all."""

    start: int
    end: int

    @property
    def side_inputs(self) -> tuple[int, ...]:
        return (0,)

    def shapes(self, x: Shape) -> Shapes:
        require(0 <= self.start < self.end <= x[1], "the columns must be the input's")
        return ((x[0], self.end - self.start),)

    def reference(self, x: Tensor) -> Tensors:
        return (x[:, self.start : self.end],)


@dataclass(frozen=True)
class Split(Op):
    widths: tuple[int, ...]

    def shapes(self, x: Shape) -> Shapes:
        require(sum(self.widths) == x[1], "the widths must add up to the input's")
        return tuple((x[0], width) for width in self.widths)

    def reference(self, x: Tensor) -> Tensors:
        return x.split(list(self.widths), dim=1)


@dataclass(frozen=True)
class Concat(Op):
    """Joins the outputs of linears that cannot be stacked into one, being quantised in different ways."""

    def shapes(self, *parts: Shape, **named: Any) -> Shapes:
        require(len({part[0] for part in parts}) == 1, "the parts must have the same rows")
        return ((parts[0][0], sum(part[1] for part in parts)),)

    def reference(self, *parts: Tensor, **named: Any) -> Tensors:
        return (torch.cat(parts, dim=1),)

    def shard_for(self, inputs: Shapes, degree: int, wanted: Columns | None) -> list[ShardedOp] | None:
        if wanted is None:
            return None
        places = list(itertools.pairwise([0, *itertools.accumulate(part[1] for part in inputs)]))
        return [
            ShardedOp(self, {index: Slice(1, spans_within(spans, *place)) for index, place in enumerate(places)}, spans)
            for spans in wanted
        ]


@dataclass(frozen=True)
class Permute(Op):
    """Column i of the output is column order[i] of the input. `order` is an int32 weight, and may leave some out."""

    def shapes(self, x: Shape, order: Shape) -> Shapes:
        require(len(order) == 1 and order[0] <= x[1], "the order must list columns of the input")
        return ((x[0], order[0]),)

    def reference(self, x: Tensor, order: Tensor) -> Tensors:
        return (x[:, order],)


@dataclass(frozen=True)
class GLU(Op):
    """A gated linear unit: function(first half) * second half. With SiLU it is SwiGLU, and with GELU, GeGLU.

    With a `limit` it is gpt-oss's: the gate g is clamped from above and the up u from both sides, and it gives
    g * sigmoid(1.702 g) * (u + 1).
    """

    function: GateFunction = "silu"
    limit: float = 0.0

    @property
    def label(self) -> str:
        return "SwiGLU" if self.function == "silu" else "GeGLU"

    def shapes(self, x: Shape) -> Shapes:
        require(x[1] % 2 == 0, "the width must be even")
        require(not self.limit or self.function == "silu", "only SwiGLU can be clamped")
        return ((x[0], x[1] // 2),)

    def reference(self, x: Tensor) -> Tensors:
        gate, up = x.chunk(2, dim=1)
        if self.limit:
            gate = gate.clamp(max=self.limit)
            return (gate * (CLAMPED_SLOPE * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1),)
        return (_activated(self.function, gate) * up,)

    def shard_for(self, inputs: Shapes, degree: int, wanted: Columns | None) -> list[ShardedOp]:
        """Splits by columns, where the row-parallel linear after it can split its quantisation groups."""
        width = inputs[0][1] // 2
        return [
            ShardedOp(self, {0: Slice(1, (span, *shifted([span], width)))}, (span,))
            for span in share_inputs(width, degree)
        ]

    def shard_limit(self, inputs: Shapes) -> tuple[int, str]:
        return inputs[0][1] // 2, "columns in an MLP"


@dataclass(frozen=True)
class Gate(Op):
    """x * function(gate)"""

    function: GateFunction | Literal["sigmoid"]

    def shapes(self, x: Shape, gate: Shape) -> Shapes:
        require(x == gate, "the shapes must be equal")
        return (x,)

    def reference(self, x: Tensor, gate: Tensor) -> Tensors:
        return (_activated(self.function, gate) * x,)


@dataclass(frozen=True)
class GELU(Op):
    approximate: Literal["none", "tanh"] = "none"

    def shapes(self, x: Shape) -> Shapes:
        return (x,)

    def reference(self, x: Tensor) -> Tensors:
        return (F.gelu(x, approximate=self.approximate),)


def _activated(function: str, x: Tensor) -> Tensor:
    if function == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return F.silu(x) if function == "silu" else x.sigmoid()
