"""The decoder of Qwen3.5 and Qwen3-Next, in which most layers are Gated DeltaNet and the rest have gated attention."""

from dataclasses import replace

from lmkiln.artifacts.recurrent import DeltaNetSpec
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.llama import listed_layer_types, llama_decoder
from lmkiln.compiler.frontend.models.rope import FULL, read_partial_rope
from lmkiln.compiler.frontend.models.specs import DecoderSpec, MtpSpec
from lmkiln.errors import UsageError

_RECURRENT = "linear_attention"  # the layer type
_WITHIN = "model.layers.{}.linear_attn"

QWEN3_5_NAMES: dict[str, tuple[str, ...]] = {
    "qkvz": (f"{_WITHIN}.in_proj_qkv", f"{_WITHIN}.in_proj_z"),
    "ba": (f"{_WITHIN}.in_proj_b", f"{_WITHIN}.in_proj_a"),
    "conv": (f"{_WITHIN}.conv1d",),
    "log_rates": (f"{_WITHIN}.A_log",),
    "step_biases": (f"{_WITHIN}.dt_bias",),
    "delta_norm": (f"{_WITHIN}.norm",),
    "delta_out": (f"{_WITHIN}.out_proj",),
}
QWEN3_NEXT_NAMES = QWEN3_5_NAMES | {"qkvz": (f"{_WITHIN}.in_proj_qkvz",), "ba": (f"{_WITHIN}.in_proj_ba",)}
_MTP = MtpSpec(
    "mtp.layers.0",
    {
        "embedding_norm": ("mtp.pre_fc_norm_embedding",),
        "state_norm": ("mtp.pre_fc_norm_hidden",),
        "projection": ("mtp.fc",),
        "norm": ("mtp.norm",),
    },
)


def hybrid_decoder(config: Fields) -> DecoderSpec:
    """With an MLP in every layer. The rotary embedding has three axes for images, which on text are one."""
    config.require_default("attn_output_gate", True)
    for key in ("hidden_act", "output_gate_type"):  # the first is also the convolution's
        config.require_default(key, "silu", "swish")
    decoder = llama_decoder(
        Fields(config.values | {"layer_types": None}),
        biases=dict.fromkeys(("qkv", "o"), config.flag("attention_bias")),
        qk_norm=True,
        rope=read_partial_rope,
    ).with_attention(gated=True)
    period, delta_net = config.count("full_attention_interval", 4), _delta_net(config, decoder.epsilon)
    listed = listed_layer_types(config, FULL, _RECURRENT)
    layers = (
        layer
        if (listed[index] == FULL if listed else (index + 1) % period == 0)
        else replace(layer, attention=delta_net)
        for index, layer in enumerate(decoder.layers)
    )
    return replace(decoder, layers=tuple(layers), gain_offset=1.0, mtp=_MTP, unused_modules=("mtp",))


def _delta_net(config: Fields, epsilon: float) -> DeltaNetSpec:
    keys, values = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if values % keys:
        raise UsageError(f"config.json has {values} linear value heads, which its {keys} key heads do not divide.")
    key_dim, value_dim = (config.count(f"linear_{part}_head_dim", 128) for part in ("key", "value"))
    return DeltaNetSpec(keys, values, key_dim, value_dim, config.count("linear_conv_kernel_dim", 4, least=2), epsilon)
