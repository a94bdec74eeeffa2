"""The decoder within a multimodal checkpoint, whose config is nested."""

from typing import Any

from lmkiln.compiler.frontend.fields import Fields
from lmkiln.errors import UsageError

_FOR_THE_DECODER = ("quantization_config", "compression_config", "dtype", "torch_dtype", "eos_token_id")

# By `model_type`: the type that the decoder has unless it names one, and whether its head is then the embedding.
MULTIMODAL_TYPES = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "idefics3": ("llama", False),
    "internvl": ("qwen2", True),
    "internvl_chat": ("", False),
    "mistral3": ("mistral", True),
    "qwen2_5_vl": ("qwen2_5_vl_text", False),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", False),
}

# On text, the decoders of Qwen's vision models are these families, with other defaults.
_QWEN3_VL = {"max_position_embeddings": 128_000, "rope_theta": 5e5}
_AS_TEXT_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2_5_vl_text": ("qwen2", {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}),
    "qwen3_vl_text": ("qwen3", _QWEN3_VL),
    "qwen3_vl_moe_text": ("qwen3_moe", _QWEN3_VL | {"num_key_value_heads": 16, "num_experts_per_tok": 4}),
}
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")


def decoder_config(config: Fields) -> dict[str, Any]:
    """The decoder's config, as a text model would have it. The outer one decides whether the head is tied."""
    kind = config.values["model_type"]
    if kind == "internvl_chat":
        return _section(config, "llm_config")
    default_type, tied = MULTIMODAL_TYPES[kind]
    is_flat = kind == "qwen2_5_vl" and "text_config" not in config.values  # as its makers saved it
    language = {"model_type": default_type, "tie_word_embeddings": tied}
    language |= config.values if is_flat else _section(config, "text_config")
    if "tie_word_embeddings" in config.values:
        language["tie_word_embeddings"] = config.flag("tie_word_embeddings")
    return _as_text_model(language, default_type) if default_type in _AS_TEXT_MODELS else language


def _section(config: Fields, key: str) -> dict[str, Any]:
    if not (language := config.section(key)):
        raise UsageError(f"config.json lacks {key}.")
    return {name: config.values[name] for name in _FOR_THE_DECODER if name in config.values} | language


def _as_text_model(language: dict[str, Any], kind: str) -> dict[str, Any]:
    family, defaults = _AS_TEXT_MODELS[kind]
    ropes = {key: Fields(language).section(key) for key in _ROPE_SECTIONS if key in language}
    if any("rope_theta" in rope for rope in ropes.values()):
        defaults = {key: value for key, value in defaults.items() if key != "rope_theta"}
    plain = {key: {name: value for name, value in rope.items() if value != "mrope"} for key, rope in ropes.items()}
    fixed = {"model_type": family, "architectures": None, "norm_topk_prob": True}
    return Fields(defaults | language | plain | fixed).values
