"""The inputs that images give a tower, and a decoder's rotary embedding. The evaluator and the runtime share them."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.images import ImageGrid, ImageTiling, Packing, VisionConfig

Integers = npt.NDArray[np.integer]
Pixels = npt.NDArray[np.uint8]  # [height, width, 3]


def axis_positions(chunks: Iterable[tuple[Sequence[ImageGrid], int, int]]) -> npt.NDArray[np.int32]:
    """`AXIS_POSITIONS` for each sequence's tokens [start, end).

    Text has one position on all three axes. An image's tokens have that of its start, plus their row and column.
    """
    in_text, met = list[int](), []
    for grids, start, end in chunks:
        lag = sum(grid.lag for grid in grids if grid.end <= start)
        met += [(grid, len(in_text), start, end) for grid in grids if start < grid.end and grid.start < end]
        in_text += range(start - lag, end - lag)
    table = np.array(in_text, np.int32).repeat(3).reshape(-1, 3)
    for grid, first_row, start, end in met:
        rows = table[first_row : first_row + end - start]
        within = np.arange(max(start, grid.start), min(end, grid.end)) - grid.start
        offsets = np.stack([0 * within, *np.divmod(within, grid.columns)], axis=1)
        rows[within + grid.start - start] += offsets - within[:, None]
        rows[grid.end - start :] -= grid.lag
    return table


def tower_inputs(tiles: Sequence[Pixels], config: VisionConfig) -> dict[str, Tensor]:
    """For those tiles end to end, on the host."""
    size = config.tiling.size
    grids = [(len(tile) // size, tile.shape[1] // size) for tile in tiles]
    squares = (
        tile.reshape(rows, size, columns, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3)
        for tile, (rows, columns) in zip(tiles, grids, strict=True)
    )
    inputs = {plans.PIXELS: np.concatenate([*squares]), **(_places(grids, config.packing) if config.packing else {})}
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


def _places(grids: Sequence[tuple[int, int]], packing: Packing) -> dict[str, npt.NDArray[np.generic]]:
    merge, by_image = packing.merge, []
    for image, (rows, columns) in enumerate(grids):  # patches go square by square, and by rows within each
        square_row, square_column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        place = image, square_row * merge + down, square_column * merge + across, rows * merge, columns * merge
        by_image.append(np.stack(np.broadcast_arrays(*place)))
    images, row, column, height, width = np.concatenate(by_image, axis=1)

    inputs = {plans.AXIS_POSITIONS: np.stack([0 * row, row, column], axis=1)}
    inputs |= zip(plans.IMAGE_GROUPS, _groups(images), strict=True)
    if side := packing.window * merge:
        windows = np.ravel_multi_index((images, row // side, column // side), (len(grids), height.max(), width.max()))
        inputs |= zip(plans.WINDOW_GROUPS, _groups(windows, side * side), strict=True)
    inputs = {name: array.astype(np.int32) for name, array in inputs.items()}
    if side := packing.table_side:
        (upper, down_shares), (left, across_shares) = _taps(row, height, side), _taps(column, width, side)
        inputs[plans.POSITION_TAPS] = (upper[:, :, None] * side + left[:, None]).reshape(-1, 4).astype(np.int32)
        inputs[plans.POSITION_SHARES] = (down_shares[:, :, None] * across_shares[:, None]).reshape(-1, 4)
    return inputs


def _groups(labels: Integers, width: int = 0) -> tuple[Integers, Integers]:
    """The rows that have each label, padded with -1, and each row's place in that table."""
    _, groups, counts = np.unique(labels, return_inverse=True, return_counts=True)
    members = np.full((len(counts), width or counts.max()), -1)
    used, order = np.arange(members.shape[1]) < counts[:, None], groups.argsort(kind="stable")
    members[used], places = order, np.empty_like(order)
    places[order] = np.flatnonzero(used)
    return members, places


def _taps(index: Integers, length: Integers, side: int) -> tuple[Integers, npt.NDArray[np.float32]]:
    """Linear interpolation with aligned ends: the two nearest of `side` entries, and their shares."""
    beyond, lower = np.modf(index * (side - 1) / np.maximum(length - 1, 1))
    taps = np.stack([lower, np.minimum(lower + 1, side - 1)], axis=1)
    return taps.astype(np.int32), np.stack([1 - beyond, beyond], axis=1).astype(np.float32)


def probe_tiles(pixels: Tensor, tiling: ImageTiling) -> list[Pixels]:
    """At native resolution, each is a row of squares shorter than the one before, so that a run has several sizes."""
    step = tiling.size * tiling.is_native
    return [tile[index * step :] for index, tile in enumerate(pixels.numpy())]
