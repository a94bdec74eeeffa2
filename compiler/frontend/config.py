"""`config.json`, reduced to what decides the maths."""

from dataclasses import dataclass
from typing import Any

from lmkiln.artifacts.plans import DTYPES
from lmkiln.compiler.frontend.families import FAMILIES
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.rope import rotary_frequencies
from lmkiln.errors import UsageError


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
    frequencies: tuple[float, ...]
    biased: frozenset[str]  # the linears that have a bias
    tied: bool
    dtype: str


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
    return DecoderConfig(
        family=name,
        layers=config.count("num_hidden_layers"),
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=config.count("vocab_size"),
        context=config.count("max_position_embeddings"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        frequencies=rotary_frequencies(config, head_dim),
        biased=frozenset(linear for linear, key in family.biases.items() if key is True or config.flag(str(key))),
        tied=config.flag("tie_word_embeddings"),
        dtype=dtype if dtype in DTYPES else "float32",
    )


def _family_name(values: dict[str, Any]) -> str:
    name, classes = values.get("model_type"), values.get("architectures") or []
    if isinstance(name, str) and name in FAMILIES and classes in ([], [FAMILIES[name].architecture]):
        return name
    found = classes[0] if isinstance(classes, list) and classes else name
    supported = ", ".join(family.architecture for family in FAMILIES.values())
    raise UsageError(f"The architecture {found} (model_type {name!r}) is not supported. Supported: {supported}.")


def _refuse_what_is_not_implemented(config: Fields) -> None:
    config.require_default("hidden_act", "silu", "swish")
    config.require_default("is_causal", True)
    for key in ("use_sliding_window", "use_mrope", "dual_chunk_attention_config"):
        config.require_default(key, False)
    if any(kind != "full_attention" for kind in config.values.get("layer_types", [])):
        raise config.unimplemented("layer_types")
    if scheme := config.section("quantization_config") or config.section("compression_config"):
        raise UsageError(
            f"The checkpoint is already quantised ({scheme.get('quant_method', 'unknown method')}), and lmkiln "
            "cannot import that. Compile the original model with --quant awq."
        )
