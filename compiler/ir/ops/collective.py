"""The ops by which tensor-parallel ranks exchange activations."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmkiln.compiler.ir.ops.base import Op, Shape, Shapes, Tensors, require


class Collective(Op):
    """Every rank brings one input, and all get the same output. The reference takes the inputs of them all."""


@dataclass(frozen=True)
class AllReduce(Collective):
    def shapes(self, x: Shape) -> Shapes:
        return (x,)

    def reference(self, *parts: Tensor, **named: Any) -> Tensors:
        return (torch.stack(parts).sum(0),)


@dataclass(frozen=True)
class AllGather(Collective):
    widths: tuple[int, ...]  # of each rank's columns

    def shapes(self, x: Shape) -> Shapes:
        require(x[1] in self.widths, "the input must be one rank's part")
        return ((x[0], sum(self.widths)),)

    def reference(self, *parts: Tensor, **named: Any) -> Tensors:
        return (torch.cat(parts, dim=1),)
