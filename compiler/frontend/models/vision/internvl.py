"""InternVL, in the makers' layout or in transformers'."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkiln.artifacts.images import ImageTiling, VisionConfig
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.multimodal import decoder_config
from lmkiln.compiler.frontend.models.vision.internvl_names import MAKERS, TRANSFORMERS
from lmkiln.compiler.frontend.models.vision.processor import Processor
from lmkiln.compiler.frontend.models.vision.specs import ProjectorSpec, TowerSpec, VisionModel
from lmkiln.errors import UsageError

IMAGE_TOKENS = ("<img>", "<IMG_CONTEXT>", "</img>")

_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PROJECTOR_EPSILON = 1e-5  # torch's default, which both layouts leave alone

# What each layout's own classes assume for a key that is absent.
_MAKERS_TOWER = {
    "hidden_size": 3200,
    "intermediate_size": 12800,
    "num_hidden_layers": 48,
    "num_attention_heads": 25,
    "image_size": 224,
    "norm_type": "rms_norm",
    "qk_normalization": True,
}
_TRANSFORMERS_TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "norm_type": "layer_norm",
    "use_mean_pooling": True,
}


def makers_layout(config: Fields, folder: Path) -> VisionModel:
    for key in ("use_backbone_lora", "use_llm_lora", "pad2square"):
        config.require_default(key, False)
    config.require_default("ps_version", "v1", "v2")
    settings = Fields(_MAKERS_TOWER | config.section("vision_config"))
    tower = _tower(config, settings, "select_layer", names=MAKERS, mean=_IMAGENET_MEAN, deviation=_IMAGENET_DEVIATION)
    tower = replace(
        tower,
        qkv_bias=settings.flag("qkv_bias"),
        qk_epsilon=tower.epsilon if settings.flag("qk_normalization") else None,
        projector=replace(tower.projector, by_columns=config.values.get("ps_version", "v1") == "v1"),
    )
    counts = config.count("min_dynamic_patch", 1), config.count("max_dynamic_patch", 6)
    least, most = counts if config.flag("dynamic_image_size") else (1, 1)
    size, system_message = (
        config.count("force_image_size", settings.side("image_size")),
        config.values.get("system_message"),
    )
    return replace(
        _model(config, tower, ImageTiling(size, least, most, config.flag("use_thumbnail"))),
        conversation=str(config.values.get("template")),
        system_message=system_message if isinstance(system_message, str) else None,
    )


def transformers_layout(config: Fields, folder: Path) -> VisionModel:
    config.require_default("projector_hidden_act", "gelu")
    config.require_default("vision_feature_select_strategy", "default")
    settings = Fields(_TRANSFORMERS_TOWER | config.section("vision_config"))
    settings.require_default("use_absolute_position_embeddings", True)
    settings.require_default("use_mask_token", False)
    defaults = {"image_mean": _IMAGENET_MEAN, "image_std": _IMAGENET_DEVIATION, "size": settings.side("image_size")}
    processor = Processor.read(folder, defaults)
    tower = _tower(config, settings, "vision_feature_layer", names=TRANSFORMERS, **processor.colours)
    if not settings.flag("use_mean_pooling"):  # its final norm belongs to the last layer only where that is named -1
        config.require_default("vision_feature_layer", -1)
        tower = replace(tower, projector=replace(tower.projector, norm_before="layer"))
    qk_epsilon = 1e-6 if settings.flag("use_qk_norm") else None
    tower = replace(tower, qkv_bias=settings.flag("attention_bias"), qk_epsilon=qk_epsilon)
    return _model(config, tower, _tiling(processor))


def _model(config: Fields, tower: TowerSpec, tiling: ImageTiling) -> VisionModel:
    if tiling.size % (cell := tower.patch * tower.projector.merge):
        raise UsageError(f"config.json has tiles of {tiling.size} pixels, which cells of {cell} do not divide.")
    tokens, markup = (tiling.size // cell) ** 2, "".join(IMAGE_TOKENS)
    images = VisionConfig(tiling, tokens, tower.projector.width, IMAGE_TOKENS[1], markup)
    return VisionModel(decoder_config(config), tower, images, IMAGE_TOKENS)


def _tower(config: Fields, settings: Fields, layer_key: str, **fields: Any) -> TowerSpec:
    """From the keys that both layouts share."""
    settings.require_default("hidden_act", "gelu")
    settings.require_default("num_channels", 3)
    settings.require_default("norm_type", "layer_norm", "rms_norm")
    layers, patch = settings.count("num_hidden_layers"), settings.side("patch_size", 14)
    merge, width = 1 / config.number("downsample_ratio", 0.5), Fields(decoder_config(config)).count("hidden_size")
    if not merge.is_integer():
        raise config.unimplemented("downsample_ratio")
    state = config.values.get(layer_key, -1)  # among the hidden states, of which the first is the embeddings
    if type(state) is not int or not -layers - 1 <= state <= layers:
        raise config.unimplemented(layer_key)
    return TowerSpec(
        layers=layers,
        used_layers=state % (layers + 1),
        hidden=settings.count("hidden_size"),
        intermediate=settings.count("intermediate_size"),
        heads=settings.count("num_attention_heads"),
        epsilon=settings.number("layer_norm_eps", 1e-6),
        projector=ProjectorSpec(int(merge), width, width, epsilon_after=_PROJECTOR_EPSILON),
        patch=patch,
        table_side=settings.side("image_size") // patch,
        class_token=True,
        norm="rms" if settings.values["norm_type"] == "rms_norm" else "layer",
        layer_scale=True,
        **fields,
    )


def _tiling(processor: Processor) -> ImageTiling:
    match processor.settings.values["size"]:
        case int(size) if size > 0:
            pass
        case {"height": int(size), "width": width} if size == width > 0:
            pass
        case _:
            raise processor.refusal("size", "a square of whole pixels")
    least, most = processor.settings.count("min_patches", 1), processor.settings.count("max_patches", 12)
    return ImageTiling(size, least, most, thumbnail=True, resample=processor.resample)
