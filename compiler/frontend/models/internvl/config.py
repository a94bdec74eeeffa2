"""Parses InternVL's config, in the makers' layout or in transformers'."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.artifacts.images import ImageTiling, VisionConfig
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.internvl.names import MAKERS, TRANSFORMERS
from lmkiln.compiler.frontend.models.internvl.processor import IMAGENET_DEVIATION, IMAGENET_MEAN, Processor
from lmkiln.compiler.frontend.models.multimodal import language_config, text_config
from lmkiln.compiler.frontend.models.specs import Names
from lmkiln.errors import UsageError

IMAGE_TOKENS = ("<img>", "<IMG_CONTEXT>", "</img>")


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


@dataclass(frozen=True)
class TowerSizes:
    """The tower's sizes, whose keys are the same in both layouts."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    patch: int  # pixels along its side
    trained_size: int  # pixels along the side of the tile that the position table is for
    rms_norm: bool
    epsilon: float


@dataclass(frozen=True)
class VisionModel:
    """The settings of InternVL's tower, projector and tiling."""

    language: dict[str, Any]  # the decoder's config, as a text model would have it
    names: Names
    sizes: TowerSizes
    tiling: ImageTiling
    shuffle: int  # patches along the side of one feature's cell
    used_layers: int  # the features are taken after this many
    qkv_bias: bool
    qk_epsilon: float | None  # of the Q and K norms, where there are any
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    by_columns: bool = False  # the order of a tile's features
    final_norm: bool = False
    conversation: str | None = None  # the name of the makers' template
    system_message: str | None = None

    def __post_init__(self) -> None:
        if self.tiling.size % (cell := self.sizes.patch * self.shuffle):
            raise UsageError(
                f"config.json has tiles of {self.tiling.size} pixels, which cells of {cell} do not divide."
            )
        if self.tiling.min_tiles > self.tiling.max_tiles:
            raise UsageError(f"The model asks for {self.tiling.min_tiles} to {self.tiling.max_tiles} tiles an image.")

    @property
    def side(self) -> int:
        """Patches along a tile's side."""
        return self.tiling.size // self.sizes.patch

    @property
    def config(self) -> VisionConfig:
        tokens, width = (self.side // self.shuffle) ** 2, Fields(self.language).count("hidden_size")
        return VisionConfig(self.tiling, tokens, width, IMAGE_TOKENS[1], "".join(IMAGE_TOKENS))


def parse_vision(values: dict[str, Any], folder: Path) -> VisionModel | None:
    """The vision settings of an InternVL config, or None for any other model."""
    match values.get("model_type"):
        case "internvl_chat":
            return _makers(Fields(values))
        case "internvl":
            return _transformers(Fields(values), Processor.read(folder))
    return None


def _makers(config: Fields) -> VisionModel:
    for key in ("use_backbone_lora", "use_llm_lora", "pad2square"):
        config.require_default(key, False)
    config.require_default("ps_version", "v1", "v2")
    tower = Fields(_MAKERS_TOWER | config.section("vision_config"))
    sizes = _sizes(tower)
    counts = config.count("min_dynamic_patch", 1), config.count("max_dynamic_patch", 6)
    least, most = counts if config.flag("dynamic_image_size") else (1, 1)
    system_message = config.values.get("system_message")
    return VisionModel(
        language=language_config(config, "llm_config"),
        names=MAKERS,
        sizes=sizes,
        tiling=ImageTiling(
            config.count("force_image_size", sizes.trained_size), least, most, config.flag("use_thumbnail")
        ),
        shuffle=_shuffle(config),
        used_layers=_used_layers(config, "select_layer", sizes),
        qkv_bias=tower.flag("qkv_bias"),
        qk_epsilon=sizes.epsilon if tower.flag("qk_normalization") else None,
        mean=IMAGENET_MEAN,
        deviation=IMAGENET_DEVIATION,
        by_columns=config.values.get("ps_version", "v1") == "v1",
        conversation=str(config.values.get("template")),
        system_message=system_message if isinstance(system_message, str) else None,
    )


def _transformers(config: Fields, processor: Processor) -> VisionModel:
    config.require_default("projector_hidden_act", "gelu")
    config.require_default("vision_feature_select_strategy", "default")
    tower = Fields(_TRANSFORMERS_TOWER | config.section("vision_config"))
    tower.require_default("use_absolute_position_embeddings", True)
    tower.require_default("use_mask_token", False)
    sizes = _sizes(tower)
    # The final norm belongs to the last layer's output only where that is asked for as -1.
    final_norm = not tower.flag("use_mean_pooling")
    if final_norm:
        config.require_default("vision_feature_layer", -1)
    return VisionModel(
        language=text_config(config, "qwen2"),
        names=TRANSFORMERS,
        sizes=sizes,
        tiling=processor.tiling(sizes.trained_size),
        shuffle=_shuffle(config),
        used_layers=_used_layers(config, "vision_feature_layer", sizes),
        qkv_bias=tower.flag("attention_bias"),
        qk_epsilon=1e-6 if tower.flag("use_qk_norm") else None,
        mean=processor.mean,
        deviation=processor.deviation,
        final_norm=final_norm,
    )


def _sizes(tower: Fields) -> TowerSizes:
    tower.require_default("hidden_act", "gelu")
    tower.require_default("num_channels", 3)
    tower.require_default("norm_type", "layer_norm", "rms_norm")
    hidden, heads = tower.count("hidden_size"), tower.count("num_attention_heads")
    if hidden % heads:
        raise UsageError(
            f"config.json gives the vision tower {heads} heads, which do not divide its width of {hidden}."
        )
    return TowerSizes(
        layers=tower.count("num_hidden_layers"),
        hidden=hidden,
        intermediate=tower.count("intermediate_size"),
        heads=heads,
        patch=_square(tower, "patch_size", 14),
        trained_size=_square(tower, "image_size"),
        rms_norm=tower.values["norm_type"] == "rms_norm",
        epsilon=tower.number("layer_norm_eps", 1e-6),
    )


def _square(tower: Fields, key: str, default: int | None = None) -> int:
    match tower.values.get(key):
        case [height, width] if height == width:
            return Fields({key: height}).count(key)
        case list():
            raise tower.unimplemented(key)
    return tower.count(key, default)


def _shuffle(config: Fields) -> int:
    factor = 1 / config.number("downsample_ratio", 0.5)
    if not factor.is_integer():
        raise config.unimplemented("downsample_ratio")
    return int(factor)


def _used_layers(config: Fields, key: str, sizes: TowerSizes) -> int:
    """How many of the tower's layers run. The key indexes the hidden states, of which the first is the embeddings."""
    index, states = config.values.get(key, -1), sizes.layers + 1
    if type(index) is not int or not -states <= index < states:
        raise config.unimplemented(key)
    return index % states
