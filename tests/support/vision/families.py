"""Tiny checkpoints of Idefics3 and of Qwen's vision models, written by transformers."""

import json

import torch
import transformers

from tests.support import models

PATCH, SQUARE = 4, 8  # pixels, in Qwen's
MIN_PIXELS, MAX_PIXELS = 4 * SQUARE**2, 48 * SQUARE**2
PLACEHOLDER = 260

_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
# Like some of the makers' own, it writes nothing for content that is a string.
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_TOWER = {"depth": 3, "hidden_size": 48, "num_heads": 2, "patch_size": PATCH, "out_hidden_size": 128}
_QWEN3_TOWER = _TOWER | {"intermediate_size": 72, "num_position_embeddings": 25}
_DEEPSTACK = {"deepstack_visual_indexes": [0, 2]}
_QWEN3 = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [7, 5, 4]}}
_QWEN3_5 = {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}
QWEN = {  # the decoder's settings, and the tower's
    "qwen2_5_vl": (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 7, 5]}},
        _TOWER | {"intermediate_size": 68, "window_size": 3 * SQUARE, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": (_QWEN3, _QWEN3_TOWER | _DEEPSTACK),
    "qwen3_vl_moe": (
        _QWEN3 | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        _QWEN3_TOWER | _DEEPSTACK,
    ),
    "qwen3_5": (models.HYBRIDS["qwen3_5_text"] | _QWEN3_5, _QWEN3_TOWER),
    "qwen3_5_moe": (models.HYBRIDS["qwen3_5_moe_text"] | _QWEN3_5, _QWEN3_TOWER),
}


def make_qwen(folder, kind):
    text, tower = QWEN[kind]
    text = models.text_config(f"{kind}_text", **text).to_dict()
    ids = {"vision_start_token_id": 258, "vision_end_token_id": 259, "video_token_id": 261}
    _save(folder, kind, _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", text, dict(tower), **ids)
    size = {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}
    transformers.Qwen2VLImageProcessorPil(patch_size=PATCH, size=size).save_pretrained(folder)
    return folder


def make_idefics(folder, size=24, merge=2):
    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    text, tower = models.text_config("llama").to_dict(), tower | {"image_size": size, "patch_size": PATCH}
    _save(folder, "idefics3", _IDEFICS_TOKENS, "<image>", text, tower, scale_factor=merge, pad_token_id=None)
    sizes = {"size": {"longest_edge": 2 * size}, "max_image_size": {"longest_edge": size}}
    transformers.Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    return folder


def _save(folder, kind, tokens, markup, text, tower, **settings):
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=tower, image_token_id=PLACEHOLDER, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    models.save_randomised(model, folder)

    def rescale_patches(tensors):  # `save_randomised` takes a convolution for a gain
        [name] = (name for name, weight in tensors.items() if weight.ndim > 3)
        tensors[name].normal_(0, tensors[name][0].numel() ** -0.5)

    models.edit_weights(folder, rescale_patches)
    tokenizer = models.byte_tokenizer()
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": _TEMPLATE.replace("IMAGE", markup), "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
