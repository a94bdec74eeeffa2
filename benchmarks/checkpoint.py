"""Writes a checkpoint of random weights that every engine loads, in AutoAWQ's layout or in float16.

Its tokenizer gives one token for each character, so a prompt has the same length in every engine.
"""

import copy
import itertools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

_GROUP = 128
_OVERRIDES = {
    "torch_dtype": "float16",
    "dtype": "float16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "max_position_embeddings": 32768,
}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "zero_point": True, "version": "gemm"}
_KEPT_FLOAT = ("lm_head", "mlp.gate", "shared_expert_gate", "router.proj", "in_proj_a", "in_proj_b")

Tensors = dict[str, Tensor]


def write_checkpoint(folder: Path, config: dict[str, Any], quantised: bool, layers: int | None = None) -> None:
    """Of any decoder that transformers has. Where `config` nests one beside a vision tower, the tower is left out."""
    decoder = config.get("text_config", config) | _OVERRIDES
    if layers:
        kinds = {"layer_types": decoder["layer_types"][:layers]} if "layer_types" in decoder else {}
        decoder |= {"num_hidden_layers": layers, **kinds}
    nested = "text_config" in config
    config = config | {"text_config": decoder, "dtype": "float16"} if nested else decoder
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(decoder)))
    tensors = [*outline.named_parameters(), *(each for each in outline.named_buffers() if "layer_scalar" in each[0])]

    folder.mkdir(parents=True)
    torch.manual_seed(0)
    files: dict[str, str] = {}  # by tensor
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for number, (_, layer) in enumerate(itertools.groupby(tensors, lambda each: each[0].split(".")[:3])):
            shard = {}
            for name, blank in layer:
                stored = name.replace("model.", "model.language_model.", 1) if nested else name
                shard |= _random(stored, blank.shape, quantised)
                if "q_norm" in name and decoder["model_type"].startswith("gemma4"):  # its scores have no scale
                    shard[stored] *= len(blank) ** -0.5
            save_file(shard, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
            files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if quantised:
        floats = [module for module in _KEPT_FLOAT if any(f"{module}.weight" in name for name in files)]
        config["quantization_config"] = _AWQ | {"modules_to_not_convert": floats + ["visual"] * nested}
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, decoder["vocab_size"])


def _random(name: str, shape: torch.Size, quantised: bool) -> Tensors:
    """What a checkpoint stores for one of transformers' tensors.

    A linear keeps the size of its input, so float16 never overflows.
    """
    stem, _, last = name.rpartition(".")
    if stem.endswith(".experts"):  # they are stored one by one
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        each = torch.Size((shape[1] // len(parts), shape[2]))
        modules = (f"{stem}.{expert}.{part}.weight" for expert in range(shape[0]) for part in parts)
        return {key: tensor for module in modules for key, tensor in _random(module, each, quantised).items()}
    if last == "A_log":
        return {name: torch.linspace(-6, 0, shape[0]).half()}
    if len(shape) == 1:
        return {name: torch.ones(shape).half()}
    if "embed_tokens" in name:
        return {name: torch.randn(shape).half() * 4}
    if quantised and len(shape) == 2 and not stem.endswith(_KEPT_FLOAT):
        return _packed(stem, *shape)
    return {name: (torch.randn(shape) * shape[-1] ** -0.5).half()}


def _packed(module: str, n: int, k: int) -> Tensors:
    codes, bits = (torch.randint(-(2**31), 2**31, (rows, n // 8), dtype=torch.int32) for rows in (k, k // _GROUP))
    zeros = 0x77777777 + (bits & 0x11111111).long()  # each 7 or 8, so that the weights' mean is zero
    scales = ((torch.rand(k // _GROUP, n) + 0.5) * k**-0.5 / 5).half()
    return {f"{module}.qweight": codes, f"{module}.qzeros": zeros.int(), f"{module}.scales": scales}


def _write_tokenizer(folder: Path, size: int) -> None:
    """Bytes with no merges, and a word for each other id, so that every token has text to send."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{index}" for index in range(len(tokens), size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
