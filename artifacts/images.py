"""How a vision-language model takes images. This module needs no torch, for the sake of the server's HTTP process."""

from dataclasses import dataclass

VISION_FILE = "vision/vision.json"


@dataclass(frozen=True)
class ImageTiling:
    size: int  # pixels along a tile's side
    min_tiles: int
    max_tiles: int  # in the grid, so without the thumbnail
    thumbnail: bool  # whether the whole image follows a grid of several tiles


@dataclass(frozen=True)
class VisionConfig:
    tiling: ImageTiling
    tokens_per_tile: int
    width: int  # of a feature, which is that of the decoder's embeddings
    placeholder: str  # the token that is repeated once for each feature
    markup: str  # what stands for an image in a prompt; it holds the placeholder once
