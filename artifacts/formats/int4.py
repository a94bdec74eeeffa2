"""The one canonical layout of a 4-bit weight. Quantisers and importers make it; executors repack from it."""

from typing import NamedTuple

import torch
from torch import Tensor

GROUP_SIZES = (128, 64, 32)
MAX_CODE = 15


class Int4Weight(NamedTuple):
    """weight[n, k] = (code[n, k] - zeros[n, k // group_size]) * scales[n, k // group_size]"""

    codes: Tensor  # uint8 [N, K / 2], the even column in the low nibble
    scales: Tensor  # float [N, K / group_size]
    zeros: Tensor  # uint8 [N, K / group_size], 0..15

    @property
    def group_size(self) -> int:
        return 2 * self.codes.shape[1] // self.scales.shape[1]

    def dequantise(self) -> Tensor:
        """float32 [N, K]"""
        grouped = unpack_nibbles(self.codes).unflatten(1, (-1, self.group_size)).float()
        return grouped.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)


def pack_nibbles(values: Tensor) -> Tensor:
    """uint8 [..., 2n] of 0..15 -> uint8 [..., n]"""
    return values[..., 0::2] | (values[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
