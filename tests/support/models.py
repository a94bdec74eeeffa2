"""Tiny checkpoints, written by transformers."""

import copy
import json
import re
import shutil
from pathlib import Path
from types import MethodType

import safetensors.torch
import tokenizers
import torch
import transformers

from lmkiln.artifacts.reader import Artifact

VOCABULARY = 301  # odd, and larger than the tokenizer's
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ORACLE = "oracle"  # in the folder of a checkpoint that transformers cannot load: a twin that it can
ROUNDED = "rounded.json"  # in the twin's folder: the linears whose inputs are rounded, and to which type
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 320,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"num_attention_heads": 8, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": True},
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 8 for pair in range(12)],
    "long_factor": [1 + pair for pair in range(12)],
}
# Each has something that Llama lacks. Slow tests of what all families share leave them out.
VARIANTS = {
    "internlm3": {"attention_bias": True},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 24, "mlp_bias": True},
    "phi3": {
        "partial_rotary_factor": 0.75,
        "rope_scaling": LONGROPE,
        "max_position_embeddings": 1280,
        "original_max_position_embeddings": 320,
    },
    "glm4": {"head_dim": 32},
    "gemma3_text": {"head_dim": 64, "query_pre_attn_scalar": 40, "sliding_window": 24, "sliding_window_pattern": 2},
    "granite": {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "logits_scaling": 6.0,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
}
ALL_FAMILIES = FAMILIES | {"mistral": {"sliding_window": 24}, "internlm2": {"attention_bias": True}} | VARIANTS
_TWO_OF_SIX = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
# They are apart from the tables above, which every target is held to.
MIXTURES = {
    "qwen3_moe": _TWO_OF_SIX | {"num_experts": 6, "norm_topk_prob": True, "head_dim": 64, "attention_bias": True},
    "qwen2_moe": _TWO_OF_SIX
    | {"num_experts": 6, "shared_expert_intermediate_size": 96, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 4, "sliding_window": 24},
    "granitemoe": VARIANTS["granite"] | {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 96},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "head_dim": 32,
        "sliding_window": 24,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 131072,
    },
    "glm4_moe": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 64,
        "head_dim": 32,
        "use_qk_norm": True,
        "attention_bias": True,
    },
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 4096,
}
_SHARED_EXPERT = _TWO_OF_SIX | {"num_experts": 6, "shared_expert_intermediate_size": 64}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET | {"attention_bias": True},
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT | {"linear_num_value_heads": 6, "mlp_only_layers": [1]},
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 24,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
    "hidden_size_per_layer_input": 0,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4 = {
    "gemma4_dense": _GEMMA4 | _KEYS_AS_VALUES | {"head_dim": 256, "global_head_dim": 512},
    "gemma4_mixture": _GEMMA4
    | _KEYS_AS_VALUES
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gemma4_small": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
}
SETTINGS = ALL_FAMILIES | MIXTURES | HYBRIDS | GEMMA4
_GAINS_LESS_ONE = ("gemma3", "qwen3_5", "qwen3_next")  # beginnings of a model's type
_INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "lm_head": "output",
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return tokenizer


def make_model(folder, family, shard_size="1GB", fused=False, **settings):
    """With `fused`, experts are saved as transformers holds them, and not as the family's makers publish them."""
    torch.manual_seed(0)
    model_type = "llama" if family.startswith("internlm") else family
    config = text_config(**{"model_type": model_type} | SETTINGS[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    save_randomised(model, folder, max_shard_size=shard_size, save_original_format=not fused)
    if family == "internlm2":
        _rewrite_as_internlm2(folder, config)
    if family == "internlm3":
        _rewrite_as_internlm3(folder)
    return folder


def text_config(model_type, **settings):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | settings))


def save_randomised(model, folder, **saving):
    """Fresh models have zero biases and unit gains, which hide faults in both. These have neither."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("_proj_bias"):
                weight.normal_(0, 0.5)
            elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
                weight.uniform_(0.5, 1.5).mul_(len(weight) ** -0.5)  # its scores have no scale of their own
            elif name.endswith("A_log"):  # from a head that remembers thousands of tokens to one that forgets at once
                weight.copy_(torch.linspace(-8, 2, len(weight)))
            elif weight.ndim == 2 or ".experts." in name or "conv1d" in name:
                weight.normal_(0, weight.shape[-1] ** -0.5)
            elif name.endswith("bias"):
                weight.normal_(0, 0.5)
            else:
                weight.uniform_(0.5, 1.5).sub_(_gain_offset(model.config) * ("linear_attn" not in name))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder, **saving)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|end|>"}))
    return folder


def _gain_offset(config):
    return int(config.model_type.startswith(_GAINS_LESS_ONE))


def _rewrite_as_internlm3(folder):
    """Only Q, K and V have a bias, so the twin's output projection gets one of zeros."""
    edit_weights(folder, lambda weights: [x.zero_() for name, x in weights.items() if name.endswith("o_proj.bias")])
    shutil.copytree(folder, folder / ORACLE)
    write_weights(folder, {name: x for name, x in read_weights(folder).items() if not name.endswith("o_proj.bias")})
    kind = {"model_type": "internlm3", "architectures": ["InternLM3ForCausalLM"], "qkv_bias": True, "bias": False}
    edit_json(folder / "config.json", attention_bias=None, mlp_bias=None, **kind)


def _rewrite_as_internlm2(folder, config):
    shutil.copytree(folder, folder / ORACLE)
    llama, tensors = read_weights(folder), {}
    for name, tensor in llama.items():
        if "q_proj" in name:
            parts = [llama[name.replace("q_proj", f"{part}_proj")].chunk(config.num_key_value_heads) for part in "qkv"]
            fused = torch.cat([rows for of_kv_head in zip(*parts, strict=True) for rows in of_kv_head])
            tensors[name.replace("self_attn.q_proj", "attention.wqkv")] = fused
        elif not re.search("[kv]_proj", name):
            tensors[_renamed(name, _INTERNLM2_NAMES)] = tensor
    write_weights(folder, tensors)
    kind = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": config.attention_bias}
    edit_json(folder / "config.json", attention_bias=None, **kind)


def from_internlm2(tensors, oracle):
    """The same tensors under Llama's names, for the twin in `oracle`."""
    config, llama = transformers.AutoConfig.from_pretrained(oracle), {}
    for name, tensor in tensors.items():
        if "wqkv" in name:
            heads = tensor.unflatten(0, (config.num_key_value_heads, -1, config.head_dim))
            for part, rows in zip("qkv", (heads[:, :-2], heads[:, -2:-1], heads[:, -1:]), strict=True):
                llama[name.replace("attention.wqkv", f"self_attn.{part}_proj")] = rows.flatten(0, 2).clone()
        else:
            llama[_renamed(name, {new: old for old, new in _INTERNLM2_NAMES.items()})] = tensor
    return llama


def _renamed(name, names):
    return next((name.replace(old, new) for old, new in names.items() if old in name), name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_weights(folder):
    return {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}


def write_weights(folder, tensors):
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def edit_weights(folder, edit):
    tensors = read_weights(folder)
    edit(tensors)
    write_weights(folder, tensors)


def transformers_model(folder, artifact=None, types=("int8", "fp8")):
    """The checkpoint in transformers; given an artifact that lmkiln quantised, with that artifact's weights.

    `types` are those that activations are rounded to, where the weights call for it.
    """
    folder = Path(folder)  # or a name on the hub
    folder = folder / ORACLE if (folder / ORACLE).exists() else folder
    model = transformers.AutoModelForCausalLM.from_pretrained(
        str(folder), dtype=torch.float32, attn_implementation="eager"
    )
    for experts in (module for module in model.modules() if hasattr(module, "limit")):
        experts.limit = model.config.swiglu_limit  # transformers 5.17 keeps gpt-oss's at 7, whatever the config says
    rounded = json.loads((folder / ROUNDED).read_text()) if (folder / ROUNDED).exists() else {}
    if artifact is not None:
        stored = Artifact(artifact).tensor
        with torch.no_grad():
            for index, layer in enumerate(model.model.layers):
                _copy_layer(layer, lambda name, index=index: stored(f"layers.{index}.{name}"), head_order(model.config))
        if kind := {"smoothquant": "int8", "fp8": "fp8"}.get(Artifact(artifact).manifest.settings["quant"]):
            rounded = {name: kind for name, _ in model.named_modules() if name.endswith(("_proj", ".experts"))}
    for module, kind in {re.sub(r"(?<=\.experts)\..*", "", name): kind for name, kind in rounded.items()}.items():
        if kind in types:
            round_inputs(model.get_submodule(module), kind)
    return model


def round_inputs(linear, kind="int8"):
    """Makes it W8A8: each token's activations go to the nearest of the type's levels."""

    def rounded(module, inputs):
        step = inputs[0].abs().amax(-1, keepdim=True) / (127 if kind == "int8" else 448)
        levels = inputs[0] / step
        return (levels.round() if kind == "int8" else levels.to(torch.float8_e4m3fn).float()) * step, *inputs[1:]

    linear.register_forward_pre_hook(rounded)
    if hasattr(linear, "_apply_gate"):  # fused experts, whose down projections are no modules
        linear.hidden = torch.nn.Identity()
        linear.hidden.register_forward_pre_hook(rounded)
        linear._apply_gate = MethodType(lambda self, x: self.hidden(type(self)._apply_gate(self, x)), linear)


def stored_weight(part):
    """A quantised weight, decoded from the documented layouts without lmkiln's own code. `part` reads its tensors."""
    codes, scales = part("codes"), part("scales").float()
    if codes.dtype == torch.int8:
        return codes * scales[:, None]
    if scales.ndim == 1:
        return codes.view(torch.float8_e4m3fn).float() * scales[:, None]
    column = torch.arange(2 * codes.shape[1])
    group = column * scales.shape[1] // len(column)
    values = codes[:, column // 2] // 16 ** (column % 2) % 16
    return (values - part("zeros")[:, group]) * scales[:, group]


def _copy_layer(layer, stored, head_order):
    """`head_order` is that of the columns in the artifact's query and key heads."""
    attention, mlp = layer.self_attn, getattr(layer, "block_sparse_moe", None) or layer.mlp
    is_gemma = hasattr(layer, "pre_feedforward_layernorm")  # whose gains are stored less one
    mlp_norm = layer.pre_feedforward_layernorm if is_gemma else layer.post_attention_layernorm
    layer.input_layernorm.weight.copy_(stored("attention_norm.weight") - int(is_gemma))
    mlp_norm.weight.copy_(stored("mlp_norm.weight") - int(is_gemma))
    linears = {
        "qkv": [module for name, module in attention.named_children() if re.fullmatch("(q|k|v|qkv)_proj", name)],
        "o": [attention.o_proj],
    }
    prefix, mlp = ("shared.", _copy_mixture(mlp, stored)) if hasattr(mlp, "experts") else ("", mlp)
    if mlp is not None:
        children = mlp.named_children()
        linears[f"{prefix}gate_up"] = [
            module for name, module in children if re.fullmatch("(gate|up|gate_up)_proj", name)
        ]
        linears[f"{prefix}down"] = [mlp.down_proj]
    for name, parts in linears.items():
        weight = stored_weight(lambda part, name=name: stored(f"{name}.{part}"))
        rows = torch.arange(len(weight))
        if name == "qkv":
            heads = rows.view(-1, len(head_order))[: -attention.config.num_key_value_heads]
            heads.copy_(heads[:, head_order.argsort()])
        for part, own in zip(parts, rows.split([part.out_features for part in parts]), strict=True):
            part.weight.copy_(weight[own])
            if part.bias is not None and part.bias.any():
                part.bias.copy_(stored(f"{name}.bias")[own])


def _copy_mixture(mixture, stored):
    """Copies the routers and the routed experts, and gives the shared expert, if there is one."""
    experts = mixture.experts
    gate_up, down = (
        stored_weight(lambda part, name=name: stored(f"experts.{name}.{part}")) for name in ("gate_up", "down")
    )
    gate_up, down = gate_up.unflatten(0, (2, count := len(experts.down_proj), -1)), down.unflatten(0, (count, -1))
    if hasattr(experts, "down_proj_bias"):  # gpt-oss's, whose biases no scale is folded into
        experts.gate_up_proj.copy_(gate_up.permute(1, 3, 2, 0).flatten(2))
        experts.down_proj.copy_(down.mT)
    else:
        experts.gate_up_proj.copy_(gate_up.transpose(0, 1).flatten(1, 2))
        experts.down_proj.copy_(down)
    (mixture.router if hasattr(mixture, "router") else mixture.gate).weight.copy_(stored("route.weight"))
    if hasattr(mixture, "shared_expert_gate"):
        mixture.shared_expert_gate.weight.copy_(stored("shared.route.weight"))
    return getattr(mixture, "shared_expert", None) or getattr(mixture, "shared_experts", None)


def head_order(config):
    """As docs/artifact.md has it: of each pair of columns that rotate together, one lies in each half of the head."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotated = int(size * config.rope_parameters.get("partial_rotary_factor", 1))
    columns, middle = list(range(size)), (size + rotated) // 2
    if config.model_type == "glm4":
        first, second = columns[0:rotated:2], columns[1:rotated:2]
    else:
        first, second = columns[: rotated // 2], columns[rotated // 2 : rotated]
    return torch.tensor(first + columns[rotated:middle] + second + columns[middle:])


def transformers_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0]


def some_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def worst_row_error(actual, expected):
    actual, expected = torch.as_tensor(actual).float().cpu(), expected.float().cpu()
    assert actual.shape == expected.shape
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf).max())
