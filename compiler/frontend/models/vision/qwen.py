"""Qwen's towers, which take each image whole at its own resolution: those of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkiln.artifacts.images import ImageTiling, Packing, VisionConfig
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.multimodal import decoder_config
from lmkiln.compiler.frontend.models.specs import Names
from lmkiln.compiler.frontend.models.vision.processor import Processor
from lmkiln.compiler.frontend.models.vision.specs import ProjectorSpec, TowerSpec, VisionModel

_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")

_LAYER, _TAP = "visual.blocks.{}", "visual.deepstack_merger_list.{}"
_SHARED_NAMES = {
    "patches": ("visual.patch_embed.proj",),
    "attention_norm": (f"{_LAYER}.norm1",),
    "qkv": (f"{_LAYER}.attn.qkv",),
    "o": (f"{_LAYER}.attn.proj",),
    "mlp_norm": (f"{_LAYER}.norm2",),
}
_QWEN2_5_NAMES: Names = _SHARED_NAMES | {
    "up": (f"{_LAYER}.mlp.gate_proj", f"{_LAYER}.mlp.up_proj"),
    "down": (f"{_LAYER}.mlp.down_proj",),
    "final_norm": ("visual.merger.ln_q",),
    "projector_in": ("visual.merger.mlp.0",),
    "projector_out": ("visual.merger.mlp.2",),
}
_QWEN3_NAMES: Names = _SHARED_NAMES | {
    "positions": ("visual.pos_embed",),
    "up": (f"{_LAYER}.mlp.linear_fc1",),
    "down": (f"{_LAYER}.mlp.linear_fc2",),
    "final_norm": ("visual.merger.norm",),
    "projector_in": ("visual.merger.linear_fc1",),
    "projector_out": ("visual.merger.linear_fc2",),
    "tap_norm": (f"{_TAP}.norm",),
    "tap_in": (f"{_TAP}.linear_fc1",),
    "tap_out": (f"{_TAP}.linear_fc2",),
}

# What transformers assumes for a key that is absent.
_QWEN2_5_TOWER = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_QWEN3_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "patch_size": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}
# What the makers' processors are set to.
_QWEN2_5_PROCESSOR = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "size": {"shortest_edge": 56 * 56, "longest_edge": 3584 * 3584},
}
_QWEN3_PROCESSOR = {"image_mean": 0.5, "image_std": 0.5, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}


def qwen2_5_vl(config: Fields, folder: Path) -> VisionModel:
    """Most layers attend within windows. The decoder's frequencies go to the three axes in runs."""
    settings = Fields(_QWEN2_5_TOWER | config.section("vision_config"))
    settings.require_default("hidden_act", "silu")
    processor = Processor.read(folder, _QWEN2_5_PROCESSOR)
    tower = _tower(config, settings, processor, names=_QWEN2_5_NAMES, norm="rms", activation="swiglu")
    windowed = frozenset(range(tower.layers)).difference(settings.indices("fullatt_block_indexes"))
    window = settings.count("window_size", least=(square := tower.patch * tower.projector.merge)) // square
    runs = [axis for axis, count in enumerate(_sections(config, [16, 24, 24])) for _ in range(count)]
    return _model(config, replace(tower, windowed_layers=windowed, patch_bias=False), processor, runs, window)


def qwen3_vl(config: Fields, folder: Path) -> VisionModel:
    """It has learnt positions too. The decoder's frequencies go to the three axes in turn."""
    settings, is_3_5 = Fields(_QWEN3_TOWER | config.section("vision_config")), "3_5" in config.values["model_type"]
    settings.require_default("hidden_act", "gelu_pytorch_tanh")
    processor, positions = Processor.read(folder, _QWEN3_PROCESSOR), settings.count("num_position_embeddings", 2304)
    if (side := math.isqrt(positions)) ** 2 != positions:
        raise settings.unimplemented("num_position_embeddings")
    tower = _tower(config, settings, processor, names=_QWEN3_NAMES, activation="gelu_tanh", table_side=side)
    tapped = [] if is_3_5 else settings.indices("deepstack_visual_indexes")
    most = Fields(decoder_config(config)).count("num_hidden_layers")
    if tapped != sorted(set(tapped) & set(range(tower.layers)))[:most]:
        raise settings.unimplemented("deepstack_visual_indexes")
    sections = _sections(config, [11, 11, 10] if is_3_5 else [24, 20, 20])
    turns = [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(3 * max(sections))]
    return _model(config, replace(tower, tapped_layers=tuple(tapped)), processor, turns)


def _tower(config: Fields, settings: Fields, processor: Processor, **fields: Any) -> TowerSpec:
    settings.require_default("in_channels", 3)
    layers, hidden, merge = (
        settings.count("depth"),
        settings.count("hidden_size"),
        settings.count("spatial_merge_size", 2),
    )
    patch, width = settings.side("patch_size"), Fields(decoder_config(config)).count("hidden_size")
    processor.require("patch_size", patch)
    processor.require("merge_size", merge)
    return TowerSpec(
        layers=layers,
        used_layers=layers,
        hidden=hidden,
        intermediate=settings.count("intermediate_size"),
        heads=settings.count("num_heads", 16),
        epsilon=1e-6,
        projector=ProjectorSpec(merge, hidden * merge**2, width, norm_before=fields.get("norm", "layer")),
        patch=patch,
        frames=settings.count("temporal_patch_size", 2),
        rope_theta=settings.within("rope_parameters").number("rope_theta", 10_000),
        **processor.colours,
        **fields,
    )


def _model(config: Fields, tower: TowerSpec, processor: Processor, axes: Sequence[int], window: int = 0) -> VisionModel:
    settings, merge = processor.settings, tower.projector.merge
    least, most = (
        settings.count(key) if key in settings.values else settings.within("size").count(edge)
        for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
    )
    tiling = ImageTiling(tower.patch * merge, 1, 1, False, "native", processor.resample, least, most)
    packing = Packing(merge, window if tower.windowed_layers else 0, tower.table_side)
    width = tower.projector.width * (1 + len(tower.tapped_layers))
    images = VisionConfig(tiling, 1, width, _TOKENS[1], markup="", packing=packing)
    return VisionModel(decoder_config(config), tower, images, _TOKENS, tuple(axes))


def _sections(config: Fields, default: list[int]) -> list[int]:
    """How many of the decoder's frequencies belong to time, to rows and to columns."""
    language = Fields(decoder_config(config))
    rope = Fields({"mrope_section": default} | language.section("rope_parameters") | language.section("rope_scaling"))
    if len(sections := rope.indices("mrope_section")) != 3:
        raise rope.unimplemented("mrope_section")
    return sections
