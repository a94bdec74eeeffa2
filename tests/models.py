"""Tiny checkpoints, written by transformers."""

import json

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
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"num_attention_heads": 8, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": True},
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return tokenizer


def make_model(folder, family, shard_size="1GB", **settings):
    """Fresh models have zero biases and unit gains, which hide faults in both. These have neither."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(_COMMON | FAMILIES[family] | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
            else:
                weight.normal_(0, 0.5) if name.endswith("bias") else weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|end|>"}))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def transformers_model(folder, artifact=None):
    """The checkpoint in transformers; given an artifact, with that artifact's quantised weights in its layers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if artifact is not None:
        stored = Artifact(artifact).tensor
        with torch.no_grad():
            for index, layer in enumerate(model.model.layers):
                _copy_layer(layer, lambda name, index=index: stored(f"layers.{index}.{name}"))
    return model


def _copy_layer(layer, stored):
    attention, mlp = layer.self_attn, layer.mlp
    layer.input_layernorm.weight.copy_(stored("attention_norm.weight"))
    layer.post_attention_layernorm.weight.copy_(stored("mlp_norm.weight"))
    linears = {
        "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
        "o": [attention.o_proj],
        "gate_up": [mlp.gate_proj, mlp.up_proj],
        "down": [mlp.down_proj],
    }
    for name, parts in linears.items():
        # Decoded from the documented layout, without lmkiln's own code.
        packed, scales, zeros = (stored(f"{name}.{field}").float() for field in ("codes", "scales", "zeros"))
        column = torch.arange(2 * packed.shape[1])
        codes = packed[:, column // 2] // 16 ** (column % 2) % 16
        group = column * scales.shape[1] // len(column)
        weight, row = (codes - zeros[:, group]) * scales[:, group], 0
        for part in parts:
            part.weight.copy_(weight[row : row + part.out_features])
            if part.bias is not None:
                part.bias.copy_(stored(f"{name}.bias")[row : row + part.out_features])
            row += part.out_features


def transformers_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0]


def some_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def worst_row_error(actual, expected):
    actual, expected = torch.as_tensor(actual).float().cpu(), expected.float().cpu()
    assert actual.shape == expected.shape
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf).max())
