"""An image as a request holds it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkiln.artifacts.images import ImageGrid

if TYPE_CHECKING:
    from lmkiln.artifacts.image_inputs import Pixels


@dataclass(frozen=True, eq=False)
class Tile:
    """What the tower encodes by itself: a square of an image, or at native resolution all of it."""

    pixels: "Pixels"
    digest: bytes  # of the pixels and their shape


@dataclass(frozen=True)
class PlacedImage:
    """The positions [start, end) of a prompt stand for these tiles, which share them equally."""

    start: int
    end: int
    tiles: tuple[Tile, ...]
    columns: int = 0  # of its tokens, where the decoder's rotary embedding takes rows and columns

    @property
    def digest(self) -> bytes:
        return b"".join(tile.digest for tile in self.tiles)


def grids_of(images: Iterable[PlacedImage]) -> list[ImageGrid]:
    return [ImageGrid(x.start, (x.end - x.start) // x.columns, x.columns) for x in images if x.columns]
