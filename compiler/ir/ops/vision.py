"""The ops that only a vision tower has, and the one by which its features enter the decoder.

A tower's activations are [rows, width], with the tiles end to end.
"""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.compiler.ir.ops.base import Op, Shape, Shapes, Tensors, require
from lmkiln.compiler.ir.ops.basic import Concat


@dataclass(frozen=True)
class Patches(Op):
    """(pixel / 255 - mean) / deviation, cut into whole squares by rows. A patch's values are [row, column, channel]."""

    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def shapes(self, pixels: Shape) -> Shapes:
        require(pixels[1] == pixels[2] >= self.size, "a tile must be square, and hold a patch")
        require(pixels[3] == len(self.mean) == len(self.deviation), "each channel must have a mean and a deviation")
        return (("patches", self.size * self.size * pixels[3]),)

    def reference(self, pixels: Tensor) -> Tensors:
        mean, deviation = (torch.tensor(part, device=pixels.device) for part in (self.mean, self.deviation))
        scaled = (pixels / 255 - mean) / deviation
        squares = scaled.unfold(1, self.size, self.size).unfold(2, self.size, self.size)  # channel, row, column last
        return (squares.movedim(3, -1).flatten(3).flatten(0, 2),)


@dataclass(frozen=True)
class AddPositions(Op):
    """Adds the table to each tile's patches. With a class token, its first row comes before them by itself."""

    class_token: bool = True

    def shapes(self, x: Shape, table: Shape) -> Shapes:
        require(table[1:] == x[1:], "the table must have a row for each of a tile's")
        return (("tile_tokens", x[1]) if self.class_token else x,)

    def reference(self, x: Tensor, table: Tensor) -> Tensors:
        first, rest = table[: self.class_token], table[self.class_token :]
        return (torch.cat([rows for tile in x.split(len(rest)) for rows in (first, tile + rest)]),)


@dataclass(frozen=True)
class AddInterpolated(Op):
    """Adds to each row of x some rows of the table, which `taps` names, each times its share."""

    def shapes(self, x: Shape, table: Shape, taps: Shape, shares: Shape) -> Shapes:
        require(table[1:] == x[1:] and taps == shares and taps[0] == x[0], "each row must have taps and their shares")
        return (x,)

    def reference(self, x: Tensor, table: Tensor, taps: Tensor, shares: Tensor) -> Tensors:
        return (x + torch.einsum("rt,rtw->rw", shares, table[taps]),)


@dataclass(frozen=True)
class GroupAttention(Op):
    """Each row attends to all those of its group, such as an image or a window, with no cache.

    `members` [groups, longest] has each group's rows, padded with -1. `places` has each row's index in that, flattened.
    """

    heads: int

    def shapes(self, q: Shape, k: Shape, v: Shape, members: Shape, places: Shape) -> Shapes:
        require(q == k == v and q[1] % self.heads == 0, "heads must divide the one width of q, k and v")
        require(len(members) == 2 and places == q[:1], "each row must have a place among the members")
        return (q,)

    def reference(self, q: Tensor, k: Tensor, v: Tensor, members: Tensor, places: Tensor) -> Tensors:
        output = torch.empty_like(q)
        for rows in (group[group >= 0] for group in members):
            by_head = (x[rows].unflatten(1, (self.heads, -1)).transpose(0, 1)[None] for x in (q, k, v))
            output[rows] = F.scaled_dot_product_attention(*by_head)[0].transpose(0, 1).flatten(1)
        return (output,)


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
    """Joins each factor x factor cell of a tile's side x side grid into one row, and drops any class token."""

    side: int
    factor: int
    by_columns: bool  # the order of the cells; within one it is always by rows
    class_token: bool = True

    def shapes(self, x: Shape) -> Shapes:
        require(self.side % self.factor == 0, "cells must divide the grid")
        return (("image_tokens", x[1] * self.factor**2),)

    def reference(self, x: Tensor) -> Tensors:
        corners, within = range(0, self.side, self.factor), list(itertools.product(range(self.factor), repeat=2))
        cells = [(b, a) if self.by_columns else (a, b) for a, b in itertools.product(corners, repeat=2)]
        rows = [[(top + down) * self.side + left + across for down, across in within] for top, left in cells]
        grids = x.unflatten(0, (-1, self.side**2 + self.class_token))[:, self.class_token :]
        return (grids[:, torch.tensor(rows)].flatten(2).flatten(0, 1),)


@dataclass(frozen=True)
class JoinFeatures(Concat):
    """The last layer's features, and beside them those of some earlier layers."""

    earlier: int

    @property
    def side_inputs(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + self.earlier))


@dataclass(frozen=True)
class Splice(Op):
    """In the decoder: where the mask is set, the features from column `start` on replace a row of x, or join it."""

    start: int = 0
    adds: bool = False

    def shapes(self, x: Shape, features: Shape, mask: Shape) -> Shapes:
        require(mask == x[:1] == features[:1], "each token must have a row of features and a mask")
        require(self.start + x[1] <= features[1], "the columns must be the features'")
        return (x,)

    def reference(self, x: Tensor, features: Tensor, mask: Tensor) -> Tensors:
        own = features[:, self.start : self.start + x.shape[1]]
        return (torch.where(mask[:, None] != 0, x + own if self.adds else own, x),)
