"""The decoder within a multimodal checkpoint, whose config is nested."""

from typing import Any

from lmkiln.compiler.frontend.fields import Fields
from lmkiln.errors import UsageError

_FOR_THE_DECODER = ("quantization_config", "compression_config", "dtype", "torch_dtype", "eos_token_id")

# Multimodal checkpoints whose decoder runs text as a text model would, and the type that it has unless it names one.
# lmkiln has no tower for these.
TEXT_ONLY_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
MULTIMODAL_TYPES = ("internvl", "internvl_chat", *TEXT_ONLY_TYPES)
_UNTIED = ("qwen3_5_text", "qwen3_5_moe_text")  # unless the config says otherwise


def language_config(config: Fields, key: str) -> dict[str, Any]:
    """The decoder's config under that key, as a text model would have it."""
    if not (language := config.section(key)):
        raise UsageError(f"config.json lacks {key}.")
    return {name: config.values[name] for name in _FOR_THE_DECODER if name in config.values} | language


def text_config(config: Fields, default_type: str) -> dict[str, Any]:
    """The decoder's config under `text_config`. The outer config decides whether the head is tied to the embedding."""
    tied = default_type not in _UNTIED
    language = {"model_type": default_type, "tie_word_embeddings": tied} | language_config(config, "text_config")
    if "tie_word_embeddings" in config.values:
        language["tie_word_embeddings"] = config.flag("tie_word_embeddings")
    return language
