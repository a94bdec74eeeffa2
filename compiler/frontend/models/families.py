"""The supported families. Each is a function from its config to a `DecoderSpec`, and a table of weight names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models import gemma, mixtures
from lmkiln.compiler.frontend.models.llama import LLAMA_NAMES, llama_decoder
from lmkiln.compiler.frontend.models.qwen3_5 import QWEN3_5_NAMES, QWEN3_NEXT_NAMES, hybrid_decoder
from lmkiln.compiler.frontend.models.rope import read_partial_rope
from lmkiln.compiler.frontend.models.specs import DecoderSpec, MLPSpec, MtpSpec, Names
from lmkiln.compiler.ir.ops.basic import CLAMPED_SLOPE

Describe = Callable[[Fields], DecoderSpec]


@dataclass(frozen=True)
class Family:
    describe: Describe
    names: Names
    defaults: Mapping[str, Any]  # what transformers assumes for a key that is absent


FAMILIES: dict[str, Family] = {}  # by `model_type`


def _family(model_type: str, names: Names = LLAMA_NAMES, **defaults: Any) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        FAMILIES[model_type] = Family(describe, names, defaults)
        return describe

    return register


def _llama_biases(config: Fields) -> dict[str, bool]:
    attention, mlp = config.flag("attention_bias"), config.flag("mlp_bias")
    return {"qkv": attention, "o": attention, "gate_up": mlp, "down": mlp}


@_family("llama", max_position_embeddings=2048)
def llama(config: Fields) -> DecoderSpec:
    return llama_decoder(config, biases=_llama_biases(config))


_MISTRAL: dict[str, Any] = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


@_family("ministral", **_MISTRAL)
@_family("mistral", **_MISTRAL)
def mistral(config: Fields) -> DecoderSpec:
    return llama_decoder(config, sliding=lambda layer: True)


_QWEN: dict[str, Any] = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def _qwen_decoder(config: Fields, **options: Any) -> DecoderSpec:
    first = config.count("max_window_layers", 28, least=0)
    decoder = llama_decoder(config, sliding=lambda layer: layer >= first, **options)
    return decoder if config.flag("use_sliding_window") else decoder.with_attention(window=0)


@_family("qwen2", **_QWEN)
def qwen2(config: Fields) -> DecoderSpec:
    return _qwen_decoder(config, biases={"qkv": True})


@_family("qwen3", **_QWEN, head_dim=128)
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


@_family("internlm2", _INTERNLM2_NAMES, max_position_embeddings=2048, bias=True)
def internlm2(config: Fields) -> DecoderSpec:
    decoder = llama_decoder(config, biases=dict.fromkeys(("qkv", "o"), config.flag("bias")))
    return replace(decoder, qkv_by_kv_head=True)


@_family("internlm3", max_position_embeddings=32768, num_key_value_heads=32)
def internlm3(config: Fields) -> DecoderSpec:
    others = dict.fromkeys(("o", "gate_up", "down"), config.flag("bias"))
    return llama_decoder(config, biases={"qkv": config.flag("qkv_bias"), **others})


_SMOLLM3: dict[str, Any] = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


@_family("smollm3", **_SMOLLM3)
def smollm3(config: Fields) -> DecoderSpec:
    """Llama, with no rotary embedding in some layers (NoPE)."""
    layers, interval = config.count("num_hidden_layers"), config.count("no_rope_layer_interval", 4)
    if "no_rope_layers" in config.values:  # despite its name, 1 marks a layer that rotates
        nope = [layer for layer, rotates in enumerate(config.numbers("no_rope_layers", layers)) if not rotates]
    else:
        nope = list(range(interval - 1, layers, interval))
    slides = config.flag("use_sliding_window")
    decoder = llama_decoder(config, biases=_llama_biases(config), sliding=lambda layer: slides and layer in nope)
    return decoder.with_attention(nope, frequencies=(), rotary_scale=1.0)


_PHI3_NAMES = LLAMA_NAMES | {
    "qkv": ("model.layers.{}.self_attn.qkv_proj",),
    "gate_up": ("model.layers.{}.mlp.gate_up_proj",),
}
_PHI3: dict[str, Any] = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


@_family("phi3", _PHI3_NAMES, **_PHI3)
def phi3(config: Fields) -> DecoderSpec:
    """Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""
    scaling = config.section("rope_scaling")
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
        config = Fields(config.values | {"rope_scaling": scaling | {"rope_type": "longrope"}})
    return llama_decoder(config, sliding=lambda layer: True, rope=read_partial_rope)


_GLM4_NAMES = LLAMA_NAMES | {
    "attention_output_norm": ("model.layers.{}.post_self_attn_layernorm",),
    "gate_up": ("model.layers.{}.mlp.gate_up_proj",),
    "mlp_output_norm": ("model.layers.{}.post_mlp_layernorm",),
}
_GLM4: dict[str, Any] = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1.5625e-7,
    "attention_bias": True,
}


@_family("glm4", _GLM4_NAMES, **_GLM4)
def glm4(config: Fields) -> DecoderSpec:
    decoder = llama_decoder(config, biases={"qkv": config.flag("attention_bias")}, rope=read_partial_rope)
    return replace(decoder.with_layers(sandwich_norms=True), interleaved_rotary=True)


_GEMMA3: dict[str, Any] = {  # Gemma's own files leave out every key that has its default
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA4: dict[str, Any] = _GEMMA3 | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
_family("gemma3_text", gemma.GEMMA3_NAMES, **_GEMMA3)(gemma.gemma3)
_family("gemma4_text", gemma.GEMMA4_NAMES, **_GEMMA4)(gemma.gemma4)


@_family("granite", max_position_embeddings=2048)
def granite(config: Fields) -> DecoderSpec:
    """Llama, with the four multipliers of the maximal update parametrisation."""
    decoder = llama_decoder(config, biases=_llama_biases(config))
    decoder = decoder.with_attention(scale=config.number("attention_multiplier", 1))
    return replace(
        decoder.with_layers(residual_scale=config.number("residual_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


@_family("granitemoe", max_position_embeddings=2048, num_experts_per_tok=2)
def granite_moe(config: Fields) -> DecoderSpec:
    return mixtures.with_mixtures(granite(config), config, (mixtures.GRANITE, mixtures.GRANITE_FUSED), count=8)


_MIXTRAL: dict[str, Any] = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}


@_family("mixtral", **_MIXTRAL)
def mixtral(config: Fields) -> DecoderSpec:
    stored = (mixtures.MIXTRAL, mixtures.ONE_BY_ONE, mixtures.FUSED)
    return mixtures.with_mixtures(mistral(config), config, stored, count=8)


def _qwen_mixture(decoder: DecoderSpec, config: Fields, **options: Any) -> DecoderSpec:
    dense, step = config.indices("mlp_only_layers"), config.count("decoder_sparse_step", 1)
    return mixtures.with_mixtures(
        decoder if config.flag("use_sliding_window") else decoder.with_attention(window=0),
        config,
        (mixtures.ONE_BY_ONE, mixtures.FUSED),
        width_key="moe_intermediate_size",
        sparse=lambda layer: layer not in dense and (layer + 1) % step == 0,
        routing={"normalise": config.flag("norm_topk_prob")},
        **options,
    )


def _shared_expert_names(module: str) -> dict[str, tuple[str, ...]]:
    within = f"model.layers.{{}}.mlp.{module}"
    return LLAMA_NAMES | {
        "shared.gate_up": (f"{within}.gate_proj", f"{within}.up_proj"),
        "shared.down": (f"{within}.down_proj",),
        "shared.route": (f"{within}_gate",),
    }


_QWEN2_MOE: dict[str, Any] = _QWEN | {"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True}


@_family("qwen2_moe", _shared_expert_names("shared_expert"), **_QWEN2_MOE)
def qwen2_moe(config: Fields) -> DecoderSpec:
    end = config.count("max_window_layers", 28, least=0)
    if not config.flag("use_sliding_window"):  # transformers then saves a window of 0
        config = Fields(config.values | {"sliding_window": None})
    decoder = llama_decoder(
        config, biases={"qkv": config.flag("qkv_bias")}, sliding=lambda layer: layer % 2 == 0 and layer < end
    )
    shared_width = config.count("shared_expert_intermediate_size")
    return _qwen_mixture(decoder, config, count=60, shared_width=shared_width, shared_gate=True)


_QWEN3_MOE: dict[str, Any] = _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8}


@_family("qwen3_moe", **_QWEN3_MOE)
def qwen3_moe(config: Fields) -> DecoderSpec:
    biases = dict.fromkeys(("qkv", "o"), config.flag("attention_bias"))
    return _qwen_mixture(
        llama_decoder(config, biases=biases, qk_norm=True, sliding=lambda layer: True), config, count=128
    )


_QWEN3_5: dict[str, Any] = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}
_QWEN3_5_MOE: dict[str, Any] = _QWEN3_5 | {"num_key_value_heads": 2, "num_experts_per_tok": 8}
_QWEN3_NEXT: dict[str, Any] = _QWEN3_5_MOE | {"num_experts_per_tok": 10, "norm_topk_prob": True}


@_family("qwen3_5_text", LLAMA_NAMES | QWEN3_5_NAMES, **_QWEN3_5)
def qwen3_5(config: Fields) -> DecoderSpec:
    """Qwen3.5, 3.6 and 3.8."""
    return hybrid_decoder(config)


@_family("qwen3_5_moe_text", _shared_expert_names("shared_expert") | QWEN3_5_NAMES, **_QWEN3_5_MOE)
def qwen3_5_moe(config: Fields) -> DecoderSpec:
    """Every layer has a mixture, whose weights are normalised, whatever Qwen's older keys say."""
    fixed = {"mlp_only_layers": None, "decoder_sparse_step": None, "norm_topk_prob": True}
    no_mlp = {"intermediate_size": config.count("moe_intermediate_size")}
    return _hybrid_mixture(Fields(config.values | fixed | no_mlp), count=256)


@_family("qwen3_next", _shared_expert_names("shared_expert") | QWEN3_NEXT_NAMES, **_QWEN3_NEXT)
def qwen3_next(config: Fields) -> DecoderSpec:
    return replace(_hybrid_mixture(config, count=512), delta_by_key_head=True)


def _hybrid_mixture(config: Fields, count: int) -> DecoderSpec:
    shared_width = config.count("shared_expert_intermediate_size")
    return _qwen_mixture(hybrid_decoder(config), config, count=count, shared_width=shared_width, shared_gate=True)


_GLM4_MOE: dict[str, Any] = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 8,
}


@_family("glm4_moe", _shared_expert_names("shared_experts"), **_GLM4_MOE)
def glm4_moe(config: Fields) -> DecoderSpec:
    """GLM-4.5 to 4.7, which route as DeepSeek-V3 does."""
    decoder = llama_decoder(
        config,
        biases={"qkv": config.flag("attention_bias")},
        qk_norm=config.flag("use_qk_norm"),
        rope=read_partial_rope,
    )
    first, layers = config.count("first_k_dense_replace", 1, least=0), len(decoder.layers)
    drafting = range(layers, layers + config.count("num_nextn_predict_layers", 1, least=0))
    parts = {"embedding_norm": "enorm", "state_norm": "hnorm", "projection": "eh_proj", "norm": "shared_head.norm"}
    mtp = MtpSpec(f"model.layers.{layers}", {name: (f"model.layers.{layers}.{part}",) for name, part in parts.items()})
    return mixtures.with_mixtures(
        replace(decoder, mtp=mtp, unused_modules=tuple(f"model.layers.{layer}" for layer in drafting)),
        config,
        (mixtures.ONE_BY_ONE, mixtures.FUSED),
        count=128,
        width_key="moe_intermediate_size",
        sparse=lambda layer: layer >= first,
        routing={
            "score": "sigmoid",
            "corrected": True,
            "normalise": config.flag("norm_topk_prob", True),
            "scale": config.number("routed_scaling_factor", 1),
            "groups": config.count("n_group", 1),
            "top_groups": config.count("topk_group", 1),
        },
        shared_width=config.count("n_shared_experts", 1, least=0) * config.count("moe_intermediate_size"),
    )


_GPT_OSS: dict[str, Any] = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}
_GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


@_family("gpt_oss", LLAMA_NAMES | {"sinks": ("model.layers.{}.self_attn.sinks",)}, **_GPT_OSS)
def gpt_oss(config: Fields) -> DecoderSpec:
    config.require_default("swiglu_alpha", CLAMPED_SLOPE)
    config.require_default("hidden_act", "silu")
    if not config.section("rope_scaling") and not config.section("rope_parameters"):
        config = Fields(config.values | {"rope_scaling": _GPT_OSS_YARN})
    biases = dict.fromkeys(("qkv", "o"), config.flag("attention_bias")) | {"experts": True}
    decoder = llama_decoder(config, biases=biases, sliding=lambda layer: layer % 2 == 0).with_attention(sinks=True)
    clamped = MLPSpec(config.count("intermediate_size"), limit=config.number("swiglu_limit", 7))
    return mixtures.with_mixtures(
        decoder.with_layers(mlp=clamped), config, (mixtures.GPT_OSS,), count=128, routing={"biased": True}
    )
