"""What a vision-language model adds to an artifact: a tower that turns tiles of pixels into embeddings."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lmkiln.artifacts.plans import Binding, PlanKey
from lmkiln.artifacts.probes import Deviation

# What a tower takes and gives.
PIXELS = "pixels"  # uint8 [tiles, size, size, 3], RGB
FEATURES = "features"  # [tiles * tokens_per_tile, width]

# What such a model's decoder takes, beside what every plan does.
IMAGE_FEATURES = "image_features"  # [tokens, width], read only where the mask is set
IMAGE_MASK = "image_mask"  # int32 [tokens], 1 where a token stands for part of an image

TOWER_GRAPH_FILE = "vision.onnx"  # beside the decoder's, because both name the shards by relative path
TOWER_PROBES_FILE = "vision/probes.safetensors"


@dataclass(frozen=True)
class TowerPlan:
    weights: dict[str, Binding]
    max_tiles: int  # in one run
    probe_tolerance: Deviation


@dataclass(frozen=True)
class TowerCall:
    function: str  # a name in `lmkiln.plugins.ops.torch_ops.FUNCTIONS`
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class TowerProgram:
    """A tower for the `cuda` target."""

    calls: tuple[TowerCall, ...]


class TowerProbes(NamedTuple):
    pixels: Tensor  # uint8 [tiles, size, size, 3]
    expected: Tensor  # float32 [tiles, tokens_per_tile, SKETCH_WIDTH]
    # Given to the decoder as features, these embeddings must have the effect of these tokens.
    token_ids: Tensor
    embeddings: Tensor


def tower_path(key: PlanKey, file: str) -> str:
    """Plans that differ only in their ranks or their cache share one tower."""
    return f"vision/{'-'.join(filter(None, [key.kind, key.arch, key.dtype]))}/{file}"
