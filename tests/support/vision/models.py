"""Tiny InternVL checkpoints in both layouts, images, and transformers as any vision model's oracle."""

import base64
import io
import json
import re
import shutil

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil

from tests.support import checkpoints, models

TILE, PATCH, TOKENS_PER_TILE, MAX_TILES = 24, 4, 9, 6
TOKENS = ["<img>", "</img>", "<IMG_CONTEXT>", "<|im_start|>", "<|im_end|>"]
PLACEHOLDER = 260
SYSTEM = "Look."
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": TILE,
    "patch_size": PATCH,
    "norm_type": "layer_norm",
    "attention_bias": True,
}
LARGE_TOWER = {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}  # as InternViT-6B has it
_MAKERS_NAMES = {
    "vision_tower": "vision_model",
    "cls_token": "class_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "position_embeddings": "position_embedding",
    ".layer.": ".layers.",
    ".attention.": ".attn.",
    "projection_layer": "proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


def make_native(folder, family="qwen2", tower=None, **settings):
    """In transformers' layout, and written by it. `settings` go to InternVLConfig."""
    return _join(models.make_model(folder.with_name(f"{folder.name}-text"), family), folder, tower, settings)


def make_chat(folder, family="internlm2", scheme=None, tower=None, layer=-1):
    """In the makers' layout, with a twin that transformers can load. `scheme` quantises the decoder as others do."""
    text = folder.with_name(f"{folder.name}-text")
    checkpoints.make_quantised(text, scheme, family) if scheme else models.make_model(text, family)
    twin = _join(text, folder / models.ORACLE, tower, {"vision_feature_layer": layer})
    tensors = {f"language_model.{name}": tensor for name, tensor in models.read_weights(text).items()}
    native = {name.removeprefix("model."): tensor for name, tensor in models.read_weights(twin).items()}
    for name, tensor in native.items():
        if name.startswith(("vision_tower", "multi_modal_projector")) and not re.search("[kv]_proj", name):
            if "q_proj" in name:
                tensor = torch.cat([native[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
            for old, new in {**_MAKERS_NAMES, "q_proj": "qkv"}.items():
                name = name.replace(old, new)
            tensors[name] = tensor
    models.write_weights(folder, tensors)

    tower = _TOWER | (tower or {})
    tower |= {"qkv_bias": tower.pop("attention_bias"), "qk_normalization": tower.pop("use_qk_norm", False)}
    config = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "llm_config": json.loads((text / "config.json").read_text()),
        "vision_config": {"model_type": "intern_vit_6b", **tower},
        "force_image_size": TILE,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": MAX_TILES,
        "ps_version": "v2",
        "select_layer": layer,
        "template": "internlm2-chat",
        "system_message": SYSTEM,
    }
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(twin / name, folder)
    return folder


def _join(text, folder, tower, settings):
    decoder = models.transformers_model(text)
    config = transformers.InternVLConfig(
        vision_config=_TOWER | (tower or {}),
        text_config=decoder.config.to_dict(),
        image_token_id=PLACEHOLDER,
        tie_word_embeddings=decoder.config.tie_word_embeddings,
        **settings,
    )
    torch.manual_seed(1)
    model = transformers.InternVLForConditionalGeneration(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim in (2, 4):
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight.normal_(0, 0.5) if name.endswith("bias") or weight.ndim == 3 else weight.uniform_(0.5, 1.5)
    model.model.language_model.load_state_dict(decoder.model.state_dict())
    model.lm_head.load_state_dict(decoder.lm_head.state_dict())
    model.save_pretrained(folder)
    image_processor().save_pretrained(folder)
    tokenizer = models.byte_tokenizer()
    tokenizer.add_special_tokens(TOKENS)
    assert tokenizer.token_to_id("<IMG_CONTEXT>") == PLACEHOLDER
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(text / "tokenizer_config.json", folder)
    return folder


def image_processor(size=TILE, **settings):
    return GotOcr2ImageProcessorPil(
        size={"height": size, "width": size},
        crop_to_patches=True,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
        **{"max_patches": MAX_TILES} | settings,
    )


def transformers_model(folder):
    folder = folder / models.ORACLE if (folder / models.ORACLE).exists() else folder
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def pixel_values(images):
    return image_processor()(images, return_tensors="pt")["pixel_values"]


def image_inputs(model, images):
    """What transformers' own processor makes of them."""
    if (kind := model.config.model_type) == "internvl":
        return {"pixel_values": pixel_values(images)}
    processor = transformers.Idefics3ImageProcessorPil if kind == "idefics3" else transformers.Qwen2VLImageProcessorPil
    return processor.from_pretrained(model.name_or_path)([images], return_tensors="pt")


@torch.no_grad()
def transformers_features(model, images):
    """With any that join the decoder's layers beside them."""
    output = model.get_image_features(**image_inputs(model, images))
    levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
    return torch.cat(
        [torch.vstack([rows.flatten(0, -2) for rows in torch.atleast_2d([*level])]) for level in levels], 1
    )


@torch.no_grad()
def transformers_logits(model, token_ids, images):
    ids, inputs = torch.tensor([token_ids]), image_inputs(model, images)
    types = {"mm_token_type_ids": (ids == model.config.image_token_id).int()} if "image_grid_thw" in inputs else {}
    return model(input_ids=ids, **inputs, **types).logits[0]


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def part(image, **settings):
    """OpenAI's part for a picture, or for any other source as it is."""
    url = data_url(saved(image)) if isinstance(image, Image.Image) else image
    return {"type": "image_url", "image_url": {"url": url, **settings}}


def question(text, *images):
    return {"role": "user", "content": [*map(part, images), {"type": "text", "text": text}]}
