"""A vision tower described as data. A family turns its config into these, and `tower.py` turns these into the IR."""

from dataclasses import dataclass
from typing import Any, Literal

from lmkiln.artifacts.images import VisionConfig
from lmkiln.compiler.frontend.models.specs import Names
from lmkiln.errors import UsageError

Norm = Literal["layer", "rms"]


@dataclass(frozen=True)
class ProjectorSpec:
    """Joins each square of merge x merge patches into one row, and projects that to the decoder's width."""

    merge: int
    hidden: int  # of its MLP; 0 for a single linear with no bias
    width: int
    norm_before: Norm | None = None  # of each patch, with the tower's epsilon
    epsilon_after: float | None = None  # of a LayerNorm of the joined row, if there is one
    by_columns: bool = False  # the order of a tile's squares


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """A vision transformer, with a norm before each attention and each MLP."""

    names: Names
    layers: int
    used_layers: int  # the features are taken after this many
    hidden: int
    intermediate: int
    heads: int
    epsilon: float
    projector: ProjectorSpec

    patch: int  # pixels along its side
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    frames: int = 0  # that the convolution spans, if it is made for video too. An image stands for each of them
    patch_bias: bool = True
    table_side: int = 0  # of the square of learnt positions; 0 for none
    class_token: bool = False
    rope_theta: float = 0  # of a rotary embedding by row and column; 0 for none

    norm: Norm = "layer"
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    qkv_bias: bool = True
    qk_epsilon: float | None = None  # of the norms of Q and of K, each over all the heads, if there are any
    layer_scale: bool = False  # whether each branch's output has a learnt scale for each column
    windowed_layers: frozenset[int] = frozenset()
    # DeepStack: the outputs of these layers have projectors of their own, and join the decoder's first layers' outputs.
    tapped_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.hidden % (self.heads * (4 if self.rope_theta else 1)):
            raise UsageError(
                f"config.json gives the vision tower {self.heads} heads, which do not divide its width of {self.hidden}"
                f"{' into multiples of 4' if self.rope_theta else ''}."
            )


@dataclass(frozen=True)
class VisionModel:
    """All that a vision-language model has beside its decoder."""

    language: dict[str, Any]  # the decoder's config, as a text model would have it
    tower: TowerSpec
    config: VisionConfig
    tokens: tuple[str, ...]  # that its tokenizer must have
    rotary_axes: tuple[int, ...] = ()  # of the decoder's attention
    conversation: str | None = None  # the name of InternVL's makers' template
    system_message: str | None = None

    def __post_init__(self) -> None:
        tiling, merge = self.config.tiling, self.tower.projector.merge
        if not self.side or self.side % merge:
            cell = self.tower.patch * merge
            raise UsageError(f"config.json has tiles of {tiling.size} pixels, which cells of {cell} do not divide.")
        if tiling.min_tiles > tiling.max_tiles:
            raise UsageError(f"The model asks for {tiling.min_tiles} to {tiling.max_tiles} tiles an image.")

    @property
    def side(self) -> int:
        """Patches along a square's side. Any pixels that are left over go unseen."""
        return self.config.tiling.size // self.tower.patch
