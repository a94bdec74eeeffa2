"""A decoder described as data. A family turns its config into these, and `decoder.py` turns these into the IR."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.compiler.ir.ops.basic import GateFunction

# Our name for a weight -> the checkpoint's modules, with {} for the layer. Several are stacked along the outputs.
Names = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class MLPSpec:
    """A gated feed-forward network."""

    width: int
    function: GateFunction = "silu"


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MLPSpec
    sandwich_norms: bool = False  # each branch's output is normalised too, before it joins the residual stream
    residual_scale: float = 1.0  # of each branch's output


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """A whole decoder: its layers, its sizes, and how its checkpoint stores the weights."""

    layers: tuple[LayerSpec, ...]
    hidden: int
    vocabulary: int
    context: int
    epsilon: float  # of the RMS norms
    tied: bool  # whether the head is the embedding
    biased: frozenset[str] = frozenset()  # the linears that have a bias
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    # How the checkpoint stores its weights, where that is not as the IR takes them.
    gain_offset: float = 0.0  # each norm's gain is stored less this
    interleaved_rotary: bool = False  # columns 2i and 2i + 1 of a head rotate together, not i and i + width / 2
    qkv_by_kv_head: bool = False  # one linear, whose rows give each KV head's queries, key and value in turn

    def with_layers(self, **changes: Any) -> "DecoderSpec":
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    def with_attention(self, layers: Container[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Changes the attention of those layers, or of them all."""
        changed = (
            replace(layer, attention=replace(layer.attention, **changes))
            if layers is None or index in layers
            else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(changed))
