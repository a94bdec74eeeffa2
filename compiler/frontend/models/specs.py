"""A decoder described as data. A family turns its config into these, and `decoder.py` turns these into the IR."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.recurrent import DeltaNetSpec
from lmkiln.compiler.ir.ops.basic import GLU, GateFunction
from lmkiln.compiler.ir.ops.routing import Route

# Our name for a weight -> the checkpoint's modules, with {} for the layer. Several are stacked along the outputs.
Names = Mapping[str, tuple[str, ...]]
LAYER_MODULE = "model.layers.{}"


@dataclass(frozen=True)
class MLPSpec:
    """A gated feed-forward network."""

    width: int
    function: GateFunction = "silu"
    limit: float = 0.0  # as in `GLU`

    @property
    def glu(self) -> GLU:
        return GLU(self.function, self.limit)


@dataclass(frozen=True)
class MixtureSpec:
    """A mixture of experts, in an MLP's place."""

    count: int
    expert: MLPSpec
    route: Route
    shared_width: int = 0  # of one more expert, which every token takes
    shared_gate: bool = False  # whether its output is multiplied by the sigmoid of a linear with one output


@dataclass(frozen=True)
class ExpertNames:
    """One way to store a mixture: modules within a layer, with {} for the expert unless one holds them all."""

    router: str
    gate_up: tuple[str, ...]
    down: str
    interleaved: bool = False  # whether one module's rows are a gate, its up, the next gate and so on
    transposed: bool = False  # whether a float weight is [experts, inputs, outputs]
    only_quantised: bool = False  # whether only quantisers write it, and transformers cannot read it

    @property
    def fused(self) -> bool:
        return "{}" not in self.down


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | DeltaNetSpec
    mlp: MLPSpec | MixtureSpec
    sandwich_norms: bool = False  # each branch's output is normalised too, before it joins the residual stream
    residual_scale: float = 1.0  # of each branch's output
    kv_source: int | None = None  # the layer whose cache its attention shares
    # Beside the MLP. The router and the experts each normalise their input, and both outputs are normalised too.
    side_mixture: MixtureSpec | None = None
    learnt_scale: bool = False  # whether the whole residual stream is multiplied by a weight after it


@dataclass(frozen=True)
class LayerInputsSpec:
    """Per-layer embeddings. After its MLP, each layer adds a projection of its own part, which the stream gates."""

    width: int  # of one layer's part
    vocabulary: int
    scale: float  # of the table's rows
    function: GateFunction


@dataclass(frozen=True)
class MtpSpec:
    """A layer that drafts further tokens, which a checkpoint may hold beside the decoder's. It is like the last of
    those that has attention.
    """

    layer_module: str  # in the place of `LAYER_MODULE`
    names: Names  # of its `embedding_norm`, `state_norm`, `projection` and final `norm`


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
    logit_cap: float = 0.0  # as in `SoftCap`; 0 for none
    layer_inputs: LayerInputsSpec | None = None
    mtp: MtpSpec | None = None

    # How the checkpoint stores its weights, where that is not as the IR takes them.
    gain_offset: float = 0.0  # each norm's gain is stored less this
    interleaved_rotary: bool = False  # columns 2i and 2i + 1 of a head rotate together, not i and i + width / 2
    qkv_by_kv_head: bool = False  # one linear, whose rows give each KV head's queries, key and value in turn
    delta_by_key_head: bool = False  # likewise a recurrent layer's two: its q, k, vs and zs; and its bs and as
    expert_names: tuple[ExpertNames, ...] = ()  # the ways that the family's checkpoints have, the usual one first
    unused_modules: tuple[str, ...] = ()  # that have no part in the logits, such as layers that draft further tokens

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, MixtureSpec) or layer.side_mixture for layer in self.layers)

    def with_layers(self, **changes: Any) -> "DecoderSpec":
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    def with_attention(self, layers: Container[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Changes the attention of those layers, or of them all."""
        changed = (
            replace(layer, attention=replace(layer.attention, **changes))
            if isinstance(layer.attention, AttentionSpec) and (layers is None or index in layers)
            else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(changed))
