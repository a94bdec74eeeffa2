"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, and a prompt that names each tile's place."""

from pathlib import Path

from lmkiln.artifacts.images import LANCZOS, Captions, ImageTiling, VisionConfig
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.multimodal import decoder_config
from lmkiln.compiler.frontend.models.specs import Names
from lmkiln.compiler.frontend.models.vision.processor import Processor
from lmkiln.compiler.frontend.models.vision.specs import ProjectorSpec, TowerSpec, VisionModel

_PLACEHOLDER, _FENCE = "<image>", "<fake_token_around_image>"
_CAPTIONS = Captions(
    tile=f"{_FENCE}<row_{{row}}_col_{{column}}>{_PLACEHOLDER}", whole=f"{_FENCE}<global-img>{_PLACEHOLDER}{_FENCE}"
)

_LAYER = "vision_model.encoder.layers.{}"
_NAMES: Names = {
    "patches": ("vision_model.embeddings.patch_embedding",),
    "positions": ("vision_model.embeddings.position_embedding",),
    "attention_norm": (f"{_LAYER}.layer_norm1",),
    "qkv": tuple(f"{_LAYER}.self_attn.{part}_proj" for part in "qkv"),
    "o": (f"{_LAYER}.self_attn.out_proj",),
    "mlp_norm": (f"{_LAYER}.layer_norm2",),
    "up": (f"{_LAYER}.mlp.fc1",),
    "down": (f"{_LAYER}.mlp.fc2",),
    "final_norm": ("vision_model.post_layernorm",),
    "projector_out": ("connector.modality_projection.proj",),
}

# What transformers assumes for a key that is absent.
_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_PROCESSOR = {"image_mean": 0.5, "image_std": 0.5, "resample": LANCZOS}


def idefics3(config: Fields, folder: Path) -> VisionModel:
    settings, language = Fields(_TOWER | config.section("vision_config")), decoder_config(config)
    settings.require_default("hidden_act", "gelu_pytorch_tanh")
    settings.require_default("num_channels", 3)
    size, patch, layers = settings.side("image_size"), settings.side("patch_size"), settings.count("num_hidden_layers")
    merge, width = config.count("scale_factor", 2), Fields(language).count("hidden_size")
    processor = Processor.read(folder, _PROCESSOR)
    tower = TowerSpec(
        names=_NAMES,
        layers=layers,
        used_layers=layers,
        hidden=settings.count("hidden_size"),
        intermediate=settings.count("intermediate_size"),
        heads=settings.count("num_attention_heads"),
        epsilon=settings.number("layer_norm_eps", 1e-6),
        projector=ProjectorSpec(merge, 0, width, norm_before="layer"),
        patch=patch,
        table_side=size // patch,
        activation="gelu_tanh",
        **processor.colours,
    )
    tokens = (size // patch // merge) ** 2
    images = VisionConfig(_tiling(processor, size), tokens, width, _PLACEHOLDER, markup="", captions=_CAPTIONS)
    return VisionModel(language, tower, images, (_PLACEHOLDER, _FENCE))


def _tiling(processor: Processor, size: int) -> ImageTiling:
    processor.require("do_image_splitting", True)
    processor.require("max_image_size", {"longest_edge": size})
    side, rest = divmod(processor.settings.within("size").count("longest_edge", 4 * size), size)
    if rest:
        raise processor.refusal("size", f"a longest_edge that is a multiple of {size}")
    return ImageTiling(size, 1, side**2, thumbnail=True, method="longest_side", resample=processor.resample)
