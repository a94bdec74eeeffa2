"""What a plan with room for adapters needs beside its `AdapterSite`s: their basis, their tiles and their probe."""

import functools
import random
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lmkiln.artifacts.plans import A_FACTORS, NO_ADAPTER, TILE_ROWS

BASIS_FILE = "adapter_basis.safetensors"  # each site's `Basis`, under its name and then the field's
ADAPTER_PROBES_FILE = "adapter_probes.safetensors"  # in a plan's folder: the probes, under the probe adapter
RANK_STEP = 16  # of a tensor-core product. A plan's rank is a multiple
MAX_RANK = 256
MAX_ADAPTERS = 128  # a pool of that many, at that rank, is still within TensorRT's limit on a tensor

_PROBE_STRENGTH = 0.1  # of an update, over the size of its linear's input
_PROBE_SIGNS = 1_000_003  # prime, so that no two rows of a factor are alike


class Basis(NamedTuple):
    """How a stored linear relates to the checkpoint's modules, one on top of another, on which adapters are trained.

    stored[n, k] = checkpoint[rows[n], columns[k]] * row_scales[n] * column_scales[k]
    """

    rows: Tensor
    row_scales: Tensor
    columns: Tensor
    column_scales: Tensor


def tiles_of(runs: Iterable[tuple[int, int]]) -> npt.NDArray[np.int32]:
    """`ADAPTER_TILES`, from the slot and the number of rows of each sequence in turn."""
    by_slot, end = defaultdict[int, list[int]](list), 0
    for slot, count in runs:
        by_slot[slot] += range(end, end := end + count)
    tiles = []
    for slot, rows in by_slot.items() if by_slot.keys() - {NO_ADAPTER} else ():
        for first in range(0, len(rows), TILE_ROWS):
            taken = rows[first : first + TILE_ROWS]
            tiles.append([slot, len(taken), *taken, *[0] * (TILE_ROWS - len(taken))])
    return np.array([*tiles, [0] * (2 + TILE_ROWS)], np.int32)


def most_tiles(tokens: int, adapters: int) -> int:
    """Of a step whose rows have at most that many different slots, `NO_ADAPTER` among them."""
    return adapters + (tokens - adapters) // TILE_ROWS + 1


def probe_factors(pool: str, shape: tuple[int, int]) -> Tensor:
    """The probe adapter's part of that pool. It is made again at each load, so a released one never changes."""
    size = (1 if pool.endswith(A_FACTORS) else _PROBE_STRENGTH) * shape[1] ** -0.5
    first = zlib.crc32(pool.encode()) % _PROBE_SIGNS
    signs = np.resize(_signs()[first : first + min(_PROBE_SIGNS, shape[0] * shape[1])], shape)
    return torch.from_numpy(signs).float().mul_(size)


@functools.cache
def _signs() -> npt.NDArray[np.int8]:
    """Twice over, so that a run may begin anywhere."""
    bits = np.frombuffer(random.Random(0).randbytes(_PROBE_SIGNS), np.int8) & 1
    return np.tile(2 * bits - 1, 2).astype(np.int8)
