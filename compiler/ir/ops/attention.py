"""Attention, and the rotary embedding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.attention import KV_BITS, AttentionSpec
from lmkiln.artifacts.plans import Cache
from lmkiln.artifacts.sharding import Slice
from lmkiln.compiler.ir.kv import mixing_matrix, round_heads
from lmkiln.compiler.ir.ops.base import Columns, Composite, Op, Shape, Shapes, ShardedOp, Tensors, require
from lmkiln.compiler.ir.ops.basic import Gate, Split
from lmkiln.compiler.ir.ops.norm import BareRMSNorm, RMSNorm
from lmkiln.compiler.ir.sharding import share_heads, shifted, spans_of


@dataclass(frozen=True)
class Attention(Composite):
    """Everything between a decoder layer's QKV projection and its output projection."""

    spec: AttentionSpec

    @property
    def label(self) -> str:
        return "RotaryPagedAttention"

    @property
    def state(self) -> Mapping[int, Cache]:
        return {1: _cache_of(self.spec)}

    @property
    def side_inputs(self) -> tuple[int, ...]:
        return (1,) if self.spec.shared_kv else ()

    @property
    def rounds_activations(self) -> bool:
        return self.spec.kv_bits < 16

    def compose(
        self,
        apply: Any,
        qkv: Any,
        cache: Any,
        positions: Any,
        query_starts: Any,
        page_table: Any,
        *others: Any,
    ) -> Any:
        """Where the spec has them, `others` are `AXIS_POSITIONS`, the gains of Q's and K's norms, and the sinks."""
        spec, paging = self.spec, (cache, positions, query_starts, page_table, *others[-1:] * self.spec.sinks)
        rotated_by, *weights = others if spec.rotary_axes else (positions, *others)

        def prepare(x: Any, gain: int) -> Any:
            if spec.norm_epsilon is not None:
                [x] = apply(RMSNorm(spec.norm_epsilon), x, weights[gain])
            return apply(Rotary(spec), x, rotated_by)[0] if spec.frequencies else x

        widths = tuple(heads * spec.head_dim for heads in spec.projected.values())
        parts = dict(zip(spec.projected, apply(Split(widths), qkv), strict=True)) if widths[1:] else {"q": qkv}
        q = prepare(parts["q"], 0)
        if spec.shared_kv:
            attended = apply(CachedAttention(spec), q, *paging)
        else:
            k, v = prepare(parts["k"], 1), parts["k" if spec.values_from_keys else "v"]
            if spec.value_norm and spec.norm_epsilon is not None:
                [v] = apply(BareRMSNorm(spec.norm_epsilon, spec.head_dim), v)
            attended = apply(PagedAttention(spec), q, k, v, *paging)
        return apply(Gate("sigmoid"), *attended, parts["gate"]) if spec.gated else attended

    def shard_for(self, inputs: Shapes, degree: int, wanted: Columns | None) -> list[ShardedOp]:
        """Splits by heads. A KV head is replicated on each rank that has one of its query heads."""
        spec, shards = self.spec, []
        for share in share_heads(spec.heads, spec.kv_heads, degree):
            queries, keys = spans_of(share.queries, spec.head_dim), spans_of(share.kv_heads, spec.head_dim)
            parts = (shifted(keys if part in ("k", "v") else queries, spec.columns(part)[0]) for part in spec.projected)
            qkv = Slice(1, tuple(span for spans in parts for span in spans))
            op = Attention(replace(spec, heads=len(share.queries), kv_heads=len(share.kv_heads)))
            sinks = {len(inputs) - 1: Slice(0, spans_of(share.queries, 1))} if spec.sinks else {}
            shards.append(ShardedOp(op, {0: qkv, 1: Slice(2, spans_of(share.kv_heads, 1)), **sinks}, queries))
        return shards

    def shard_limit(self, inputs: Shapes) -> tuple[int, str]:
        return self.spec.heads, "query heads"


@dataclass(frozen=True)
class Rotary(Op):
    """The rotary embedding that the spec describes, on queries or on keys."""

    spec: AttentionSpec

    @property
    def frequencies(self) -> tuple[float, ...]:
        """One for each column of half a head; 0 for those that do not rotate."""
        return self._padded(self.spec.frequencies, 0.0)

    @property
    def axes(self) -> list[int]:
        """Whose position each of those columns takes."""
        return list(map(int, self._padded(self.spec.rotary_axes, 0)))

    @property
    def scales(self) -> tuple[float, ...]:
        """Of the cosines and sines of those columns."""
        return self._padded([self.spec.rotary_scale] * len(self.spec.frequencies), 1.0)

    def shapes(self, x: Shape, positions: Shape) -> Shapes:
        require(x[1] % self.spec.head_dim == 0, "heads must divide the width")
        require(2 * len(self.spec.frequencies) <= self.spec.head_dim, "each frequency must have two columns")
        require(positions == ((x[0], 3) if self.spec.rotary_axes else x[:1]), "each token must have a position")
        return (x,)

    def reference(self, x: Tensor, positions: Tensor) -> Tensors:
        by_column = positions[:, None, self.axes] if self.spec.rotary_axes else positions[:, None, None]
        angles, scales = by_column.float() * x.new_tensor(self.frequencies), x.new_tensor(self.scales)
        cos, sin = scales * angles.cos(), scales * angles.sin()
        first, second = x.unflatten(1, (-1, self.spec.head_dim)).chunk(2, dim=-1)
        return (torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(1),)

    def _padded(self, values: Sequence[float], filler: float) -> tuple[float, ...]:
        return (*values, *[filler] * (self.spec.head_dim // 2 - len(values)))


@dataclass(frozen=True)
class PagedAttention(Op):
    """Stores k and v in `cache`, in place, then attends causally over each sequence's pages.

    The cache is [pages, 2, kv_heads, page_size, head_dim]. Query head h reads KV head h // (heads / kv_heads). Below 16
    bits, keys and values are rounded as `lmkiln.compiler.ir.kv` says, a step's own too.
    """

    spec: AttentionSpec

    @property
    def state(self) -> Mapping[int, Cache]:
        return {3: _cache_of(self.spec)}

    @property
    def rounds_activations(self) -> bool:
        return self.spec.kv_bits < 16

    def shapes(self, q: Shape, k: Shape, v: Shape, *others: Shape) -> Shapes:
        require(k == v == (q[0], self.spec.widths[1]), "k and v must have the spec's widths")
        return CachedAttention(self.spec).shapes(q, *others)

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        positions: Tensor,
        query_starts: Tensor,
        page_table: Tensor,
        *sinks: Tensor,
    ) -> Tensors:
        page_size, head_dim = cache.shape[3:]
        k, v = (x.unflatten(1, (-1, head_dim)) for x in (k, v))
        if (bits := self.spec.kv_bits) < 16:
            k, v = round_heads(k @ mixing_matrix(head_dim).to(k.device), bits), round_heads(v, bits)
        starts = query_starts.tolist()
        for pages, start, end in zip(page_table, starts[:-1], starts[1:], strict=True):
            new = positions[start:end]
            cache[pages[new // page_size], :, :, new % page_size] = torch.stack([k[start:end], v[start:end]], dim=1)
        return CachedAttention(self.spec).reference(q, cache, positions, query_starts, page_table, *sinks)


@dataclass(frozen=True)
class CachedAttention(Op):
    """The second half of `PagedAttention`: it attends over a cache that already holds the step's keys and values."""

    spec: AttentionSpec

    def shapes(
        self, q: Shape, cache: Shape, positions: Shape, query_starts: Shape, page_table: Shape, *sinks: Shape
    ) -> Shapes:
        spec = self.spec
        require(q[1] == spec.widths[0], "q must have the spec's width")
        require((cache[2], cache[4]) == (spec.kv_heads, spec.head_dim), "the cache must have the spec's heads")
        require(spec.heads % spec.kv_heads == 0, "each KV head must serve a whole number of query heads")
        require(spec.kv_bits in KV_BITS, "the cache must have 16, 8 or 4 bits")
        require(sinks == ((spec.heads,),) * spec.sinks, "each head must have a sink, if the spec says so")
        return (q,)

    def reference(
        self, q: Tensor, cache: Tensor, positions: Tensor, query_starts: Tensor, page_table: Tensor, *sinks: Tensor
    ) -> Tensors:
        page_size, head_dim = cache.shape[3:]
        q = q.unflatten(1, (-1, head_dim))
        if self.spec.kv_bits < 16:
            q = q @ mixing_matrix(head_dim).to(q.device)
        starts = query_starts.tolist()
        outputs = []
        for pages, start, end in zip(page_table, starts[:-1], starts[1:], strict=True):
            new = positions[start:end]
            seen = torch.arange(int(new[-1]) + 1, device=q.device)
            keys, values = cache[pages[seen // page_size], :, :, seen % page_size].permute(1, 2, 0, 3)[:, None]
            queries = q[start:end].transpose(0, 1)[None]
            age = new[:, None] - seen
            visible = (age >= 0) & (age < (self.spec.window or len(seen)))
            if sinks:  # one more key and value, of zeros, whose score the mask sets
                keys, values = (F.pad(x, (0, 0, 0, 1)) for x in (keys, values))
                masks = torch.where(visible, 0.0, -torch.inf).expand(self.spec.heads, -1, -1)
                visible = torch.cat([masks, sinks[0].view(-1, 1, 1).expand(-1, len(new), 1)], dim=2)
            attended = F.scaled_dot_product_attention(
                queries, keys, values, visible, scale=self.spec.scale, enable_gqa=True
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return (torch.cat(outputs),)


@dataclass(frozen=True)
class TileAttention(Op):
    """A vision tower's attention: each of a tile's `length` rows attends to all of them, with no cache."""

    heads: int
    length: int

    def shapes(self, q: Shape, k: Shape, v: Shape) -> Shapes:
        require(q == k == v and q[1] % self.heads == 0, "heads must divide the one width of q, k and v")
        return (q,)

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        tiles = zip(*(x.reshape(-1, self.length, self.heads, x.shape[1] // self.heads) for x in (q, k, v)), strict=True)
        outputs = []
        for queries, keys, values in tiles:  # one at a time, since a tile's scores are large
            scores = torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(keys.shape[-1])
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1))
        return (torch.cat(outputs),)


def _cache_of(spec: AttentionSpec) -> Cache:
    return Cache(spec.kv_heads, spec.head_dim, window=spec.window)
