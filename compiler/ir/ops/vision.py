"""The ops that only a vision tower has, and the one by which its features enter the decoder.

A tower's activations are [rows, width], with the tiles end to end.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from lmkiln.compiler.ir.ops.base import Op, Shape, Shapes, Tensors, require


@dataclass(frozen=True)
class Patches(Op):
    """(pixel / 255 - mean) / deviation, cut into squares by rows. A patch's values are [row, column, channel]."""

    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def shapes(self, pixels: Shape) -> Shapes:
        require(pixels[1] == pixels[2] and pixels[1] % self.size == 0, "patches must divide a square tile")
        require(pixels[3] == len(self.mean) == len(self.deviation), "each channel must have a mean and a deviation")
        return (("patches", self.size * self.size * pixels[3]),)

    def reference(self, pixels: Tensor) -> Tensors:
        mean, deviation = (torch.tensor(part, device=pixels.device) for part in (self.mean, self.deviation))
        scaled = (pixels / 255 - mean) / deviation
        squares = scaled.unfold(1, self.size, self.size).unfold(2, self.size, self.size)  # channel, row, column last
        return (squares.movedim(3, -1).flatten(3).flatten(0, 2),)


@dataclass(frozen=True)
class AddPositions(Op):
    """Puts a row of zeros before each tile's patches, and adds the table. So the table's first row is a class token."""

    def shapes(self, x: Shape, table: Shape) -> Shapes:
        require(table[1:] == x[1:], "the table must be [patches in a tile + 1, width]")
        return (("tile_tokens", x[1]),)

    def reference(self, x: Tensor, table: Tensor) -> Tensors:
        return (torch.cat([rows for tile in x.split(len(table) - 1) for rows in (table[:1], tile + table[1:])]),)


@dataclass(frozen=True)
class ScaledAdd(Op):
    """x * scale + residual. Folded into the weights that make x, a small scale would underflow float16."""

    def shapes(self, x: Shape, scale: Shape, residual: Shape) -> Shapes:
        require(x == residual and scale == x[1:], "the shapes must be equal, with a scale for each column")
        return (x,)

    def reference(self, x: Tensor, scale: Tensor, residual: Tensor) -> Tensors:
        return (x * scale + residual,)


@dataclass(frozen=True)
class PixelShuffle(Op):
    """Drops each tile's class token, and joins each factor x factor cell of its side x side grid into one row."""

    side: int
    factor: int
    by_columns: bool  # the order of the cells; within one it is always by rows

    def shapes(self, x: Shape) -> Shapes:
        require(self.side % self.factor == 0, "cells must divide the grid")
        return (("image_tokens", x[1] * self.factor**2),)

    def reference(self, x: Tensor) -> Tensors:
        corners, within = range(0, self.side, self.factor), list(itertools.product(range(self.factor), repeat=2))
        cells = [(b, a) if self.by_columns else (a, b) for a, b in itertools.product(corners, repeat=2)]
        rows = [[1 + (top + down) * self.side + left + across for down, across in within] for top, left in cells]
        return (x.unflatten(0, (-1, self.side**2 + 1))[:, torch.tensor(rows)].flatten(2).flatten(0, 1),)


@dataclass(frozen=True)
class Splice(Op):
    """In the decoder: the rows of `features` where the mask is set, and those of x elsewhere."""

    def shapes(self, x: Shape, features: Shape, mask: Shape) -> Shapes:
        require(x == features and mask == x[:1], "each token must have a row of features and a mask")
        return (x,)

    def reference(self, x: Tensor, features: Tensor, mask: Tensor) -> Tensors:
        return (torch.where(mask[:, None] != 0, features, x),)
