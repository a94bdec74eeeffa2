"""Gated DeltaNet (Yang et al., 2024): linear attention, which keeps a state of fixed size in place of a KV cache.

Each op with state takes its pool, [slots, ...], and then the step's positions, query starts and state slots. A sequence
reads one slot and writes another, or the same. `STATE_SLOTS` in `lmkiln.artifacts.plans` has the rules.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.plans import RecurrentState
from lmkiln.artifacts.recurrent import LENGTH_EPSILON, DeltaNetSpec
from lmkiln.artifacts.sharding import Slice
from lmkiln.compiler.ir.ops.base import Columns, Composite, Op, Shape, Shapes, ShardedOp, Tensors, require
from lmkiln.compiler.ir.ops.basic import Gate, Split
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.ops.norm import RMSNorm
from lmkiln.compiler.ir.sharding import share_heads, shifted, spans_of

_CHUNK = 64  # tokens that the reference solves for at once


@dataclass(frozen=True)
class DeltaNet(Composite):
    """Everything between a recurrent layer's projection to Q, K, V and the output gate Z, and its output projection.

    The small linear `ba`, from the layer's input x to each head's write strength and decay, is part of the op so that
    no quantiser touches it: an error in a decay compounds from token to token.
    """

    spec: DeltaNetSpec

    float32_inputs = (9, 10)

    @property
    def state(self) -> Mapping[int, RecurrentState]:
        return {3: self.spec.conv_state, 4: self.spec.delta_state}

    def compose(
        self,
        apply: Any,
        x: Any,
        ba_weight: Any,
        qkvz: Any,
        conv_pool: Any,
        delta_pool: Any,
        positions: Any,
        query_starts: Any,
        state_slots: Any,
        conv_weight: Any,
        log_rates: Any,
        step_biases: Any,
        gain: Any,
    ) -> Any:
        spec, step = self.spec, (positions, query_starts, state_slots)
        qkv, z = apply(Split((sum(spec.widths), spec.widths[2])), qkvz)
        [qkv] = apply(CausalConv(spec.conv_state), qkv, conv_pool, *step, conv_weight)
        [ba] = apply(Linear(), x, ba_weight)
        [read] = apply(DeltaRule(spec), qkv, ba, delta_pool, *step, log_rates, step_biases)
        return apply(Gate("silu"), *apply(RMSNorm(spec.epsilon), read, gain), z)

    def shard_for(self, inputs: Shapes, degree: int, wanted: Columns | None) -> list[ShardedOp]:
        """Splits by value heads. A key head is replicated on each rank that has one of its value heads."""
        spec, (key_width, _, value_width), shards = self.spec, self.spec.widths, []
        for share in share_heads(spec.value_heads, spec.key_heads, degree):
            heads, values = spans_of(share.queries, 1), spans_of(share.queries, spec.value_dim)
            keys = spans_of(share.kv_heads, spec.key_dim)
            qkv = (*keys, *shifted(keys, key_width), *shifted(values, 2 * key_width))
            taken = {
                1: Slice(0, (*heads, *shifted(heads, spec.value_heads))),
                2: Slice(1, (*qkv, *shifted(values, 2 * key_width + value_width))),
                3: Slice(2, qkv),
                4: Slice(1, heads),
                8: Slice(0, qkv),
                **dict.fromkeys(self.float32_inputs, Slice(0, heads)),
            }
            op = DeltaNet(replace(spec, key_heads=len(share.kv_heads), value_heads=len(share.queries)))
            shards.append(ShardedOp(op, taken, values))
        return shards

    def shard_limit(self, inputs: Shapes) -> tuple[int, str]:
        return self.spec.value_heads, "value heads in a recurrent layer"


@dataclass(frozen=True)
class CausalConv(Op):
    """A depthwise convolution along each sequence, and then SiLU. The weight's last tap takes the token itself."""

    kept: RecurrentState  # [taps - 1, width]

    @property
    def state(self) -> Mapping[int, RecurrentState]:
        return {1: self.kept}

    def shapes(
        self, x: Shape, pool: Shape, positions: Shape, query_starts: Shape, state_slots: Shape, weight: Shape
    ) -> Shapes:
        require(pool[1:] == self.kept.shape == (weight[1] - 1, x[1]), "the state must hold the taps before the last")
        require(weight[0] == x[1], "each column must have its taps")
        return (x,)

    def reference(
        self, x: Tensor, pool: Tensor, positions: Tensor, query_starts: Tensor, state_slots: Tensor, weight: Tensor
    ) -> Tensors:
        outputs = []
        for tokens, earlier, slot in _sequences(pool, positions, query_starts, state_slots):
            rows = torch.cat([earlier, x[tokens]])
            pool[slot] = rows[-len(earlier) :]
            outputs.append((rows.unfold(0, weight.shape[1], 1) * weight).sum(2))
        return (F.silu(torch.cat(outputs)),)


@dataclass(frozen=True)
class DeltaRule(Op):
    """The gated delta rule. With q and k at unit length, each token updates and reads its head's matrix S:

        S = exp(g) * S                      g = -exp(log_rate) * softplus(a + step_bias)
        S = S + outer(k, beta * (v - k S))  beta = sigmoid(b)
        output = q S / sqrt(key_dim)

    `ba` has every head's b, then every head's a.
    """

    spec: DeltaNetSpec

    float32_inputs = (6, 7)

    @property
    def state(self) -> Mapping[int, RecurrentState]:
        return {2: self.spec.delta_state}

    def shapes(
        self,
        qkv: Shape,
        ba: Shape,
        pool: Shape,
        positions: Shape,
        query_starts: Shape,
        state_slots: Shape,
        log_rates: Shape,
        step_biases: Shape,
    ) -> Shapes:
        spec = self.spec
        require(spec.value_heads % spec.key_heads == 0, "each key head must serve a whole number of value heads")
        require((qkv[1], ba) == (sum(spec.widths), (qkv[0], 2 * spec.value_heads)), "the widths must be the spec's")
        require(pool[1:] == spec.delta_state.shape, "the state must have the spec's heads")
        require(log_rates == step_biases == (spec.value_heads,), "each value head must have a rate and a bias")
        return ((qkv[0], spec.widths[2]),)

    def reference(
        self,
        qkv: Tensor,
        ba: Tensor,
        pool: Tensor,
        positions: Tensor,
        query_starts: Tensor,
        state_slots: Tensor,
        log_rates: Tensor,
        step_biases: Tensor,
    ) -> Tensors:
        spec = self.spec

        def unit_heads(x: Tensor) -> Tensor:
            x = x.unflatten(1, (spec.key_heads, -1)).repeat_interleave(spec.group, 1)
            return x * (x.square().sum(2, keepdim=True) + LENGTH_EPSILON).rsqrt()

        (q, k, v), (b, a) = qkv.split(list(spec.widths), 1), ba.chunk(2, 1)
        q, k, v = unit_heads(q) * spec.key_dim**-0.5, unit_heads(k), v.unflatten(1, (spec.value_heads, -1))
        beta, g = b.sigmoid()[..., None], (-log_rates.exp() * F.softplus(a + step_biases))[..., None]
        outputs = []
        for tokens, state, slot in _sequences(pool, positions, query_starts, state_slots):
            for chunk in zip(*(x[tokens].transpose(0, 1).split(_CHUNK, 1) for x in (q, k, v, beta, g)), strict=True):
                output, state = _delta_chunk(state, *chunk)
                outputs.append(output.transpose(0, 1).flatten(1))
            pool[slot] = state
        return (torch.cat(outputs),)


def _delta_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of several tokens, [heads, tokens, value_dim], and the state after them.

    What a token writes depends on what the earlier ones wrote, which makes a triangular system.
    """
    elapsed = g.cumsum(1)
    decay = (elapsed - elapsed.mT).clamp(max=0).exp().tril()  # from each token to each later one
    residuals = beta * (v - (k * elapsed.exp()) @ state)
    written = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), residuals, upper=False, unitriangular=True)
    outputs = (q * elapsed.exp()) @ state + (decay * (q @ k.mT)) @ written
    return outputs, elapsed[:, -1:].exp() * state + (k * decay[:, -1:].mT).mT @ written


def _sequences(
    pool: Tensor, positions: Tensor, query_starts: Tensor, state_slots: Tensor
) -> Iterator[tuple[slice, Tensor, int]]:
    """Each sequence's tokens, its state before them, and the slot for its state after them."""
    starts = query_starts.tolist()
    for (source, target), start, end in zip(state_slots.tolist(), starts[:-1], starts[1:], strict=True):
        yield slice(start, end), pool[source] if positions[start] else torch.zeros_like(pool[source]), target
