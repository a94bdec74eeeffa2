"""`config.json`, reduced to what decides the maths."""

from dataclasses import dataclass
from typing import Any

from lmkiln.artifacts.plans import DTYPES
from lmkiln.compiler.frontend.checkpoint.quant_config import QuantConfig, parse_quant_config
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.families import FAMILIES, Family
from lmkiln.compiler.frontend.models.rope import parse_rope
from lmkiln.compiler.ir.ops import Rotary
from lmkiln.errors import UsageError

_WITH_IMAGES = ("InternVLChatModel", "InternVLForConditionalGeneration")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    epsilon: float
    rotary: Rotary
    windows: tuple[int, ...]  # for each layer, how many tokens a query sees; 0 for all
    biased: frozenset[str]  # the linears that have a bias
    tied: bool
    dtype: str
    quantisation: QuantConfig | None  # of the checkpoint


def parse_config(values: dict[str, Any]) -> DecoderConfig:
    name = _family_name(values)
    family = FAMILIES[name]
    config = Fields({**family.defaults, **values})
    _refuse_what_is_not_implemented(config)

    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_dim = config.count("num_key_value_heads", heads), config.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise UsageError(f"config.json has {heads} attention heads, which its {kv_heads} KV heads do not divide.")
    if head_dim % 2:
        raise UsageError(f"config.json gives a head size of {head_dim}, but rotary embeddings need an even one.")
    dtype = str(config.values.get("dtype", config.values.get("torch_dtype")))
    layers = config.count("num_hidden_layers")
    rotary, context = parse_rope(config, head_dim)
    return DecoderConfig(
        family=name,
        layers=layers,
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=config.count("vocab_size"),
        context=context,
        epsilon=config.number("rms_norm_eps", 1e-6),
        rotary=rotary,
        windows=tuple(window if window < context else 0 for window in _windows(config, family, layers)),
        biased=frozenset(linear for linear, key in family.biases.items() if _is_on(config, key)),
        tied=config.flag("tie_word_embeddings"),
        dtype=dtype if dtype in DTYPES else "float32",
        quantisation=_quant_config(config),
    )


def _family_name(values: dict[str, Any]) -> str:
    name, classes = values.get("model_type"), values.get("architectures") or []
    if isinstance(name, str) and name in FAMILIES and classes in ([], [FAMILIES[name].architecture]):
        return name
    found = classes[0] if isinstance(classes, list) and classes else name
    kind = "mixture-of-experts architecture" if any(values.get(key) for key in _EXPERT_KEYS) else "architecture"
    supported = ", ".join([*(family.architecture for family in FAMILIES.values()), *_WITH_IMAGES])
    raise UsageError(f"The {kind} {found} (model_type {name!r}) is not supported. Supported: {supported}.")


def _refuse_what_is_not_implemented(config: Fields) -> None:
    config.require_default("hidden_act", "silu", "swish")
    config.require_default("is_causal", True)
    for key in ("use_mrope", "dual_chunk_attention_config"):
        config.require_default(key, False)


def _is_on(config: Fields, switch: str | bool) -> bool:
    return config.flag(switch) if isinstance(switch, str) else switch


def _windows(config: Fields, family: Family, layers: int) -> list[int]:
    if not family.windows:
        config.require_default("use_sliding_window", False)
    kinds = config.strings("layer_types")
    if not set(kinds) <= {"full_attention", "sliding_attention" if family.windows else None}:
        raise config.unimplemented("layer_types")
    if kinds and len(kinds) != layers:
        raise UsageError(f"config.json has {layers} layers, but its layer_types lists {len(kinds)}.")
    if not _is_on(config, family.windows) or "sliding_window" not in config.values:
        return [0] * layers
    first = config.count("max_window_layers", 0, least=0)
    sliding = [kind == "sliding_attention" for kind in kinds] or [layer >= first for layer in range(layers)]
    return [config.count("sliding_window") if slides else 0 for slides in sliding]


def _quant_config(config: Fields) -> QuantConfig | None:
    if settings := config.section("quantization_config"):
        return parse_quant_config(Fields(settings))
    if settings := config.section("compression_config"):
        return parse_quant_config(Fields({"quant_method": "compressed-tensors"} | settings))
    return None
