"""The supported vision-language families."""

from collections.abc import Callable
from pathlib import Path

from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.vision import idefics3, internvl, qwen
from lmkiln.compiler.frontend.models.vision.specs import VisionModel

# By `model_type`. Each takes the config, and the folder that has the image processor's settings.
VISION_FAMILIES: dict[str, Callable[[Fields, Path], VisionModel]] = {
    "idefics3": idefics3.idefics3,
    "internvl": internvl.transformers_layout,
    "internvl_chat": internvl.makers_layout,
    "qwen2_5_vl": qwen.qwen2_5_vl,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen.qwen3_vl),
}
