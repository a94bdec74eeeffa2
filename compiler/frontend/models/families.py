"""The supported families. Each is a function from its config to a `DecoderSpec`, and a table of weight names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.llama import LLAMA_NAMES, llama_decoder
from lmkiln.compiler.frontend.models.specs import DecoderSpec, Names

Describe = Callable[[Fields], DecoderSpec]


@dataclass(frozen=True)
class Family:
    architecture: str  # the class that `config.json` names
    describe: Describe
    names: Names
    defaults: Mapping[str, Any]  # what transformers assumes for a key that is absent


FAMILIES: dict[str, Family] = {}  # by `model_type`


def _family(
    model_type: str, architecture: str, names: Names = LLAMA_NAMES, **defaults: Any
) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        FAMILIES[model_type] = Family(architecture, describe, names, defaults)
        return describe

    return register


def _llama_biases(config: Fields) -> dict[str, bool]:
    attention, mlp = config.flag("attention_bias"), config.flag("mlp_bias")
    return {"qkv": attention, "o": attention, "gate_up": mlp, "down": mlp}


@_family("llama", "LlamaForCausalLM", max_position_embeddings=2048)
def llama(config: Fields) -> DecoderSpec:
    return llama_decoder(config, biases=_llama_biases(config))


_MISTRAL: dict[str, Any] = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


@_family("ministral", "MinistralForCausalLM", **_MISTRAL)
@_family("mistral", "MistralForCausalLM", **_MISTRAL)
def mistral(config: Fields) -> DecoderSpec:
    return llama_decoder(config, sliding=lambda layer: True)


_QWEN: dict[str, Any] = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def _qwen_decoder(config: Fields, **options: Any) -> DecoderSpec:
    first = config.count("max_window_layers", 28, least=0)
    decoder = llama_decoder(config, sliding=lambda layer: layer >= first, **options)
    return decoder if config.flag("use_sliding_window") else decoder.with_attention(window=0)


@_family("qwen2", "Qwen2ForCausalLM", **_QWEN)
def qwen2(config: Fields) -> DecoderSpec:
    return _qwen_decoder(config, biases={"qkv": True})


@_family("qwen3", "Qwen3ForCausalLM", **_QWEN, head_dim=128)
def qwen3(config: Fields) -> DecoderSpec:
    return _qwen_decoder(config, biases=dict.fromkeys(("qkv", "o"), config.flag("attention_bias")), qk_norm=True)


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


@_family("internlm2", "InternLM2ForCausalLM", _INTERNLM2_NAMES, max_position_embeddings=2048, bias=True)
def internlm2(config: Fields) -> DecoderSpec:
    decoder = llama_decoder(config, biases=dict.fromkeys(("qkv", "o"), config.flag("bias")))
    return replace(decoder, qkv_by_kv_head=True)
