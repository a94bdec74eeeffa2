"""An image as a request holds it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lmkiln.runtime.multimodal.tiling import Pixels


@dataclass(frozen=True, eq=False)
class Tile:
    pixels: "Pixels"
    digest: bytes  # of the pixels


@dataclass(frozen=True)
class PlacedImage:
    """The positions [start, end) of a prompt stand for these tiles, which share them equally."""

    start: int
    end: int
    tiles: tuple[Tile, ...]

    @property
    def digest(self) -> bytes:
        return b"".join(tile.digest for tile in self.tiles)
