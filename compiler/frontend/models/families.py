"""A family is a row in this table. The decoder itself is written once, in `decoder.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Our name -> the checkpoint's, without `.weight` or `.bias`. Several names are stacked along the outputs.
_LLAMA_NAMES = {
    "embedding": ("model.embed_tokens",),
    "attention_norm": ("model.layers.{}.input_layernorm",),
    "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "q_norm": ("model.layers.{}.self_attn.q_norm",),
    "k_norm": ("model.layers.{}.self_attn.k_norm",),
    "o": ("model.layers.{}.self_attn.o_proj",),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "down": ("model.layers.{}.mlp.down_proj",),
    "norm": ("model.norm",),
    "head": ("lm_head",),
}
_INTERNLM2_NAMES = {
    "embedding": ("model.tok_embeddings",),
    "attention_norm": ("model.layers.{}.attention_norm",),
    "qkv": ("model.layers.{}.attention.wqkv",),
    "o": ("model.layers.{}.attention.wo",),
    "mlp_norm": ("model.layers.{}.ffn_norm",),
    "gate_up": ("model.layers.{}.feed_forward.w1", "model.layers.{}.feed_forward.w3"),
    "down": ("model.layers.{}.feed_forward.w2",),
    "norm": ("model.norm",),
    "head": ("output",),
}


@dataclass(frozen=True)
class Family:
    architecture: str  # the class that `config.json` names
    defaults: Mapping[str, Any]  # what transformers assumes for a key that is absent
    biases: Mapping[str, str | bool]  # linear -> the config key that switches its bias on, or True for always
    qk_norm: bool = False
    qkv_by_kv_head: bool = False  # one stored linear, whose rows give each KV head's queries, key and value in turn
    windows: str | bool = False  # the config key that switches `sliding_window` on, or True for always
    names: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: _LLAMA_NAMES)


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        defaults={"max_position_embeddings": 2048},
        biases={"qkv": "attention_bias", "o": "attention_bias", "gate_up": "mlp_bias", "down": "mlp_bias"},
    ),
    "mistral": Family("MistralForCausalLM", defaults=_MISTRAL, biases={}, windows=True),
    "ministral": Family("MinistralForCausalLM", defaults=_MISTRAL, biases={}, windows=True),
    "qwen2": Family("Qwen2ForCausalLM", defaults=_QWEN, biases={"qkv": True}, windows="use_sliding_window"),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        defaults=_QWEN | {"head_dim": 128},
        biases={"qkv": "attention_bias", "o": "attention_bias"},
        qk_norm=True,
        windows="use_sliding_window",
    ),
    "internlm2": Family(
        "InternLM2ForCausalLM",
        defaults={"max_position_embeddings": 2048, "bias": True},
        biases={"qkv": "bias", "o": "bias"},
        qkv_by_kv_head=True,
        names=_INTERNLM2_NAMES,
    ),
}
