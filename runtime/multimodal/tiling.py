"""Cuts an image into square tiles, as InternVL's makers do."""

import numpy as np
import numpy.typing as npt
from PIL import Image

from lmkiln.artifacts.images import ImageTiling

Pixels = npt.NDArray[np.uint8]  # [size, size, 3]


def choose_grid(width: int, height: int, tiling: ImageTiling) -> tuple[int, int]:
    """The columns and rows nearest in shape. Of equally near ones, the last whose area the image half covers."""
    counts = range(tiling.min_tiles, tiling.max_tiles + 1)
    grids = [(columns, count // columns) for count in counts for columns in range(1, count + 1) if count % columns == 0]
    distances = [abs(width / height - columns / rows) for columns, rows in grids]
    least = min(distances)
    nearest = [grid for grid, distance in zip(grids, distances, strict=True) if distance == least]
    covered = [(columns, rows) for columns, rows in nearest if 2 * width * height > columns * rows * tiling.size**2]
    return covered[-1] if covered else nearest[0]


def cut_tiles(image: Image.Image, tiling: ImageTiling) -> list[Pixels]:
    """Row by row, with the thumbnail last. The image is RGB."""
    (columns, rows), size = choose_grid(*image.size, tiling), tiling.size
    whole = np.asarray(image.resize((columns * size, rows * size), Image.Resampling.BICUBIC))
    tiles = list(whole.reshape(rows, size, columns, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3))
    if tiling.thumbnail and len(tiles) > 1:
        tiles.append(np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)))
    return tiles
