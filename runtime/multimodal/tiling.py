"""Resizes an image and cuts it into tiles, in each of the ways that `ImageTiling` names."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from lmkiln.artifacts.images import ImageTiling
from lmkiln.errors import UsageError

if TYPE_CHECKING:
    from lmkiln.artifacts.image_inputs import Pixels

_MOST_ASPECT = 200  # at native resolution, as in Qwen's own code
_LONGEST_SIDE = 6  # tiles, since the prompt has tokens for no further row or column


class Cut(NamedTuple):
    tiles: list["Pixels"]  # row by row, with any thumbnail last
    columns: int


def cut_tiles(image: Image.Image, tiling: ImageTiling) -> Cut:
    """The image is RGB."""
    size, resample = tiling.size, tiling.resample
    if tiling.is_native:
        return Cut([np.asarray(image.resize(native_size(*image.size, tiling), resample))], 1)
    if tiling.method == "nearest_grid":
        columns, rows = choose_grid(*image.size, tiling)
        whole = image.resize((columns * size, rows * size), resample)
    else:  # as Idefics3 does, it resizes twice, and takes the thumbnail from the result
        image = image.resize(_scaled(*image.size, size * min(math.isqrt(tiling.max_tiles), _LONGEST_SIDE), 2), resample)
        image = whole = image.resize(_scaled(*image.size, max(image.size), size), resample)
        columns, rows = whole.width // size, whole.height // size
    tiles = list(np.asarray(whole).reshape(rows, size, columns, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3))
    if tiling.thumbnail and len(tiles) > 1:
        tiles.append(np.asarray(image.resize((size, size), resample)))
    return Cut(tiles, columns)


def choose_grid(width: int, height: int, tiling: ImageTiling) -> tuple[int, int]:
    """The columns and rows nearest in shape. Of equally near ones, the last whose area the image half covers."""
    counts = range(tiling.min_tiles, tiling.max_tiles + 1)
    grids = [(columns, count // columns) for count in counts for columns in range(1, count + 1) if count % columns == 0]
    distances = [abs(width / height - columns / rows) for columns, rows in grids]
    least = min(distances)
    nearest = [grid for grid, distance in zip(grids, distances, strict=True) if distance == least]
    covered = [(columns, rows) for columns, rows in nearest if 2 * width * height > columns * rows * tiling.size**2]
    return covered[-1] if covered else nearest[0]


def native_size(width: int, height: int, tiling: ImageTiling) -> tuple[int, int]:
    """The nearest in whole squares, or if that is out of bounds, the nearest of its shape that is within them."""
    if max(width, height) > _MOST_ASPECT * min(width, height):
        raise UsageError(f"it is {width} x {height} pixels, and one side may be {_MOST_ASPECT} times the other at most")
    size = tiling.size
    columns, rows = round(width / size), round(height / size)
    if columns * rows * size**2 > tiling.max_pixels:
        shrink = math.sqrt(width * height / tiling.max_pixels)
        columns, rows = (max(math.floor(side / shrink / size), 1) for side in (width, height))
    elif columns * rows * size**2 < tiling.min_pixels:
        grow = math.sqrt(tiling.min_pixels / (width * height))
        columns, rows = (math.ceil(side * grow / size) for side in (width, height))
    return columns * size, rows * size


def with_max_tiles(tiling: ImageTiling, most: int) -> ImageTiling:
    return replace(tiling, min_tiles=min(tiling.min_tiles, most), max_tiles=most)


def within_pixels(tiling: ImageTiling, most: int) -> ImageTiling:
    """Lowers its bounds, so that an image has no more pixels than that, less any thumbnail. It keeps one square."""
    most = max(most, tiling.size**2)
    if tiling.is_native:
        return replace(tiling, min_pixels=min(tiling.min_pixels, most), max_pixels=min(tiling.max_pixels, most))
    return with_max_tiles(tiling, min(tiling.max_tiles, most // tiling.size**2))


def _scaled(width: int, height: int, longest: int, step: int) -> tuple[int, int]:
    """With the longer side that long, and the shorter rounded down to a pixel and then up to a multiple of `step`."""
    ratio = width / height
    shorter = int(longest / ratio if width >= height else longest * ratio)
    shorter = max(shorter + -shorter % step, 1 if step == 2 else step)
    return (longest, shorter) if width >= height else (shorter, longest)
