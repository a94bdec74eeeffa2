"""The ops. Each is a dataclass of its attributes, with one shape rule and one reference implementation.

Activations are [tokens, width], and references compute in float32.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.formats.int4 import GROUP_SIZES, Int4Weight
from lmkiln.artifacts.formats.int8 import Int8Weight
from lmkiln.artifacts.sharding import Slice
from lmkiln.compiler.ir.kv import KV_BITS, mixing_matrix, round_heads

Shape = tuple[Any, ...]  # each size is an int or a name
Shapes = tuple[Shape, ...]
Tensors = tuple[Tensor, ...]


class ShapeError(Exception):
    """An op's inputs do not fit together."""


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise ShapeError(rule)


class Op:
    by_name: ClassVar[dict[str, type["Op"]]] = {}

    def __init_subclass__(cls) -> None:
        Op.by_name[cls.__name__] = cls

    @property
    def rounds_activations(self) -> bool:
        """Whether it rounds them to integers, so that a tiny change in an input can move an output by a whole step."""
        return False

    def shapes(self, *inputs: Any, **named: Any) -> Shapes:
        raise NotImplementedError

    def reference(self, *inputs: Any, **named: Any) -> Tensors:
        raise NotImplementedError


@dataclass(frozen=True)
class Gather(Op):
    """Rows of a table: the embedding, and the choice of the tokens whose logits are wanted."""

    def shapes(self, table: Shape, rows: Shape) -> Shapes:
        require(len(table) == 2 and len(rows) == 1, "it takes a matrix and a list of rows")
        return ((rows[0], table[1]),)

    def reference(self, table: Tensor, rows: Tensor) -> Tensors:
        return (table[rows],)


@dataclass(frozen=True)
class Add(Op):
    def shapes(self, x: Shape, y: Shape) -> Shapes:
        require(x == y, "the shapes must be equal")
        return (x,)

    def reference(self, x: Tensor, y: Tensor) -> Tensors:
        return (x + y,)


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


@dataclass(frozen=True)
class Permute(Op):
    """Column i of the output is column order[i] of the input. `order` is an int32 weight, and may leave some out."""

    def shapes(self, x: Shape, order: Shape) -> Shapes:
        require(len(order) == 1 and order[0] <= x[1], "the order must list columns of the input")
        return ((x[0], order[0]),)

    def reference(self, x: Tensor, order: Tensor) -> Tensors:
        return (x[:, order],)


@dataclass(frozen=True)
class RMSNorm(Op):
    """Normalises each run of `len(gain)` columns: the whole row, or one head."""

    epsilon: float

    def shapes(self, x: Shape, gain: Shape) -> Shapes:
        require(len(gain) == 1 and x[1] % gain[0] == 0, "the gain's length must divide the width")
        return (x,)

    def reference(self, x: Tensor, gain: Tensor) -> Tensors:
        return (F.rms_norm(x.unflatten(1, (-1, len(gain))), [len(gain)], gain, self.epsilon).flatten(1),)


class Projection(Op):
    """A linear of any kind. It takes x, the tensors of its weight, and perhaps a bias, all with a row per output."""

    input_step: ClassVar[int] = 1  # its inputs can be divided at multiples of this

    def of_inputs(self, start: int, end: int) -> tuple["Projection", tuple[Slice | None, ...]]:
        """The linear over those inputs alone, and what it keeps of each tensor of the weight."""
        raise NotImplementedError


@dataclass(frozen=True)
class Linear(Projection):
    def shapes(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shapes:
        require(weight[1:] == x[1:], "the weight must be [outputs, inputs]")
        require(bias in (None, weight[:1]), "the bias must have one value per output")
        return ((x[0], weight[0]),)

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensors:
        return (F.linear(x, weight, bias),)

    def of_inputs(self, start: int, end: int) -> tuple[Projection, tuple[Slice | None, ...]]:
        return self, (Slice(1, ((start, end),)),)


@dataclass(frozen=True)
class W4A16Linear(Projection):
    """`Linear` with an `Int4Weight`."""

    group_size: int
    input_step = min(GROUP_SIZES)

    def shapes(self, x: Shape, codes: Shape, scales: Shape, zeros: Shape, bias: Shape | None = None) -> Shapes:
        require(self.group_size in GROUP_SIZES and x[1] % self.group_size == 0, "groups must divide the inputs")
        require(scales == zeros == (codes[0], x[1] // self.group_size), "each group must have a scale and a zero")
        return Linear().shapes(x, (codes[0], 2 * codes[1]), bias)

    def reference(self, x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None = None) -> Tensors:
        return Linear().reference(x, Int4Weight(codes, scales, zeros).dequantise(), bias)

    def of_inputs(self, start: int, end: int) -> tuple[Projection, tuple[Slice | None, ...]]:
        """Where a cut falls within a group, groups are subdivided. That repeats their scales, and loses nothing."""
        size = math.gcd(self.group_size, start, end)
        groups = Slice(1, ((start // size, end // size),), repeat=self.group_size // size)
        return W4A16Linear(size), (Slice(1, ((start // 2, end // 2),)), groups, groups)


@dataclass(frozen=True)
class W8A8Linear(Projection):
    """`Linear` with an `Int8Weight`, on activations that are rounded to int8 token by token."""

    @property
    def rounds_activations(self) -> bool:
        return True

    def shapes(self, x: Shape, codes: Shape, scales: Shape, bias: Shape | None = None) -> Shapes:
        require(scales == codes[:1], "each output must have a scale")
        return Linear().shapes(x, codes, bias)

    def reference(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensors:
        return Linear().reference(Int8Weight.nearest(x).dequantise(), Int8Weight(codes, scales).dequantise(), bias)

    def of_inputs(self, start: int, end: int) -> tuple[Projection, tuple[Slice | None, ...]]:
        return self, (Slice(1, ((start, end),)), None)


@dataclass(frozen=True)
class SwiGLU(Op):
    """silu(first half) * second half"""

    def shapes(self, x: Shape) -> Shapes:
        require(x[1] % 2 == 0, "the width must be even")
        return ((x[0], x[1] // 2),)

    def reference(self, x: Tensor) -> Tensors:
        gate, up = x.chunk(2, dim=1)
        return (F.silu(gate) * up,)


@dataclass(frozen=True)
class Rotary(Op):
    """Turns columns i and i + head_dim / 2 of each head by `position * frequencies[i]` radians."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the result; YaRN's attention factor

    def shapes(self, x: Shape, positions: Shape) -> Shapes:
        require(x[1] % (2 * len(self.frequencies)) == 0, "heads must divide the width")
        require(positions == x[:1], "each token must have a position")
        return (x,)

    def reference(self, x: Tensor, positions: Tensor) -> Tensors:
        angles = positions[:, None, None].float() * torch.tensor(self.frequencies, device=x.device)
        cos, sin = self.scale * angles.cos(), self.scale * angles.sin()
        first, second = x.unflatten(1, (-1, 2 * len(self.frequencies))).chunk(2, dim=-1)
        return (torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(1),)


@dataclass(frozen=True)
class PagedAttention(Op):
    """Stores k and v in `cache`, in place, then attends causally over each sequence's pages.

    The cache is [pages, 2, kv_heads, page_size, head_dim]. Query head h reads KV head h // (heads / kv_heads).
    """

    window: int = 0  # how many tokens a query sees, its own included; 0 for all
    bits: int = 16  # below 16, keys and values are rounded as `lmkiln.compiler.ir.kv` says, a step's own too

    @property
    def rounds_activations(self) -> bool:
        return self.bits < 16

    def shapes(
        self, q: Shape, k: Shape, v: Shape, cache: Shape, positions: Shape, query_starts: Shape, page_table: Shape
    ) -> Shapes:
        require(k == v == (q[0], cache[2] * cache[4]), "keys and values must match the cache's heads")
        require(q[1] % k[1] == 0, "each KV head must serve a whole number of query heads")
        require(self.bits in KV_BITS, "the cache must have 16, 8 or 4 bits")
        return (q,)

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        positions: Tensor,
        query_starts: Tensor,
        page_table: Tensor,
    ) -> Tensors:
        page_size, head_dim = cache.shape[3:]
        q, k, v = (x.unflatten(1, (-1, head_dim)) for x in (q, k, v))
        if self.bits < 16:
            mix = mixing_matrix(head_dim).to(q.device)
            q, k, v = q @ mix, round_heads(k @ mix, self.bits), round_heads(v, self.bits)
        starts = query_starts.tolist()
        outputs = []
        for pages, start, end in zip(page_table, starts[:-1], starts[1:], strict=True):
            new = positions[start:end]
            cache[pages[new // page_size], :, :, new % page_size] = torch.stack([k[start:end], v[start:end]], dim=1)
            seen = torch.arange(int(new[-1]) + 1, device=q.device)
            keys, values = cache[pages[seen // page_size], :, :, seen % page_size].permute(1, 2, 0, 3)[:, None]
            queries = q[start:end].transpose(0, 1)[None]
            age = new[:, None] - seen
            visible = (age >= 0) & (age < (self.window or len(seen)))
            attended = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return (torch.cat(outputs),)
