"""The ops of a vision tower, and the one by which its features enter the decoder.

A tower also uses `Linear`, `Split` and `RMSNorm`. Its activations are [rows, width], with the tiles end to end.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.vision import IMAGE_FEATURES, IMAGE_MASK
from lmkiln.compiler.ir.graph import shape_of
from lmkiln.compiler.ir.ops import Op, Shape, Shapes, Tensors, require
from lmkiln.plugins.ops.torch_ops import FUNCTIONS

IMAGE_INPUTS = (IMAGE_FEATURES, IMAGE_MASK)


@dataclass(frozen=True)
class VisionOp(Op):
    def reference(self, *inputs: Any, **named: Any) -> Tensors:
        output = FUNCTIONS[type(self).__name__](*inputs, **dataclasses.asdict(self))
        assert isinstance(output, Tensor)
        return (output,)


@dataclass(frozen=True)
class Patches(VisionOp):
    """(pixel / 255 - mean) / deviation, cut into squares by rows. A patch's values are [row, column, channel]."""

    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def shapes(self, pixels: Shape) -> Shapes:
        require(pixels[1] == pixels[2] and pixels[1] % self.size == 0, "patches must divide a square tile")
        require(pixels[3] == len(self.mean) == len(self.deviation), "each channel must have a mean and a deviation")
        return (("patches", self.size * self.size * pixels[3]),)


@dataclass(frozen=True)
class AddPositions(VisionOp):
    """Puts a row of zeros before each tile's patches, and adds the table. So the table's first row is a class token."""

    def shapes(self, x: Shape, table: Shape) -> Shapes:
        require(table[1:] == x[1:], "the table must be [patches in a tile + 1, width]")
        return (("tile_tokens", x[1]),)


@dataclass(frozen=True)
class LayerNorm(VisionOp):
    epsilon: float

    def shapes(self, x: Shape, gain: Shape, bias: Shape) -> Shapes:
        require(gain == bias == x[1:], "each column must have a gain and a bias")
        return (x,)


@dataclass(frozen=True)
class TileAttention(VisionOp):
    """Each of a tile's `length` rows attends to all of them."""

    heads: int
    length: int

    def shapes(self, q: Shape, k: Shape, v: Shape) -> Shapes:
        require(q == k == v and q[1] % self.heads == 0, "heads must divide the one width of q, k and v")
        return (q,)


@dataclass(frozen=True)
class GELU(VisionOp):
    """The exact one, by the error function."""

    def shapes(self, x: Shape) -> Shapes:
        return (x,)


@dataclass(frozen=True)
class ScaledAdd(VisionOp):
    """x * scale + residual. Folded into the weights that make x, a small scale would underflow float16."""

    def shapes(self, x: Shape, scale: Shape, residual: Shape) -> Shapes:
        require(x == residual and scale == x[1:], "the shapes must be equal, with a scale for each column")
        return (x,)


@dataclass(frozen=True)
class PixelShuffle(VisionOp):
    """Drops each tile's class token, and joins each factor x factor cell of its side x side grid into one row."""

    side: int
    factor: int
    by_columns: bool  # the order of the cells; within one it is always by rows

    def shapes(self, x: Shape) -> Shapes:
        require(self.side % self.factor == 0, "cells must divide the grid")
        return (("image_tokens", x[1] * self.factor**2),)


@dataclass(frozen=True)
class Splice(VisionOp):
    """In the decoder: the rows of `features` where the mask is set, and those of x elsewhere."""

    def shapes(self, x: Shape, features: Shape, mask: Shape) -> Shapes:
        require(x == features and mask == x[:1], "each token must have a row of features and a mask")
        return (x,)

    def reference(self, x: Tensor, features: Tensor, mask: Tensor) -> Tensors:
        return (torch.where(mask[:, None] != 0, features, x),)


class MultimodalSample(list[int]):
    """Token ids for the evaluator, of which some stand for images."""

    def __init__(self, token_ids: Iterable[int], images: Sequence[tuple[int, Tensor]], digest: str) -> None:
        super().__init__(token_ids)
        self.images = images  # (first position, features)
        self.digest = digest  # of the pixels

    def __repr__(self) -> str:
        """It tells samples apart, as that of a plain list does."""
        return f"{super().__repr__()} with images {self.digest}"


def image_input(value: ir.Value, sequences: Sequence[Sequence[int]]) -> Tensor:
    """One of `IMAGE_INPUTS`, for whole sequences that lie end to end."""
    is_mask, parts = value.name == IMAGE_MASK, []
    for sequence in sequences:
        parts.append(torch.zeros(len(sequence), *shape_of(value)[1:]))
        for start, features in sequence.images if isinstance(sequence, MultimodalSample) else ():
            parts[-1][start : start + len(features)] = 1 if is_mask else features
    return torch.cat(parts).to(torch.int32 if is_mask else torch.float32)


def image_width(decoder: ir.Graph) -> int:
    """The width of the features that it takes, or 0 for a text model."""
    return next((shape_of(value)[1] for value in decoder.inputs if value.name == IMAGE_FEATURES), 0)
