"""How a vision-language model takes images. This module needs no torch, for the sake of the server's HTTP process."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

VISION_FILE = "vision/vision.json"

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # in Pillow's numbering


@dataclass(frozen=True)
class ImageTiling:
    """How an image becomes tiles, each of which the tower encodes by itself.

    - `nearest_grid` stretches it to the grid of squares that is nearest in shape.
    - `longest_side` scales its longer side to that of the largest square grid, and rounds the other up.
    - `native` keeps its size, within bounds and rounded to whole squares. All of it is then one tile.
    """

    size: int  # pixels along a square's side
    min_tiles: int
    max_tiles: int  # in the grid, so without the thumbnail
    thumbnail: bool  # whether the whole image follows a grid of several tiles
    method: Literal["nearest_grid", "longest_side", "native"] = "nearest_grid"
    resample: int = BICUBIC
    min_pixels: int = 0  # for `native`
    max_pixels: int = 0

    @property
    def is_native(self) -> bool:
        return self.method == "native"


@dataclass(frozen=True)
class Packing:
    """What a tower at native resolution must be told of each patch, beside its pixels."""

    merge: int  # patches along a square's side
    window: int  # squares along the side of a window of attention; 0 if no layer has those
    table_side: int  # of the learnt positions, which are stretched over each image; 0 if there are none


@dataclass(frozen=True)
class Captions:
    """The text around an image's tiles, where the prompt names each one's place. Each holds the placeholder once."""

    tile: str  # with {row} and {column}, which count from 1
    whole: str  # for the thumbnail, or for a lone tile


@dataclass(frozen=True)
class VisionConfig:
    tiling: ImageTiling
    tokens_per_tile: int  # for each square of it
    width: int  # of a row of features: that of the decoder's embeddings, for each layer that takes any
    placeholder: str  # the token that is repeated once for each row
    markup: str  # what stands for an image in a prompt, with the placeholder once. Empty if the chat template writes it
    captions: Captions | None = None
    packing: Packing | None = None

    def tokens_of(self, height: int, width: int) -> int:
        """For a tile of those pixels."""
        return self.tokens_per_tile * (height // self.tiling.size) * (width // self.tiling.size)


class ImageGrid(NamedTuple):
    """Where an image's tokens lie in a sequence, row by row, for a rotary embedding that has axes."""

    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def lag(self) -> int:
        """How far the positions of later tokens fall behind their indices. An image takes up only its longer side."""
        return self.rows * self.columns - max(self.rows, self.columns)
