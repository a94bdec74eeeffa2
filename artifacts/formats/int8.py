"""The one canonical layout of an 8-bit weight, and the rounding of the activations that it multiplies."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_CODE = 127
SMALLEST_SCALE = 1e-30  # of a row of zeros


class Int8Weight(NamedTuple):
    """weight[n, k] = codes[n, k] * scales[n]"""

    codes: Tensor  # int8 [N, K]
    scales: Tensor  # float32 [N]

    @classmethod
    def nearest(cls, rows: Tensor) -> "Int8Weight":
        """Symmetric, with each row's largest magnitude at 127. A step's activations are rounded so too."""
        scales = (rows.abs().amax(1).float() / MAX_CODE).clamp_min(SMALLEST_SCALE)
        return cls((rows / scales[:, None]).round().to(torch.int8), scales)

    def dequantise(self) -> Tensor:
        """float32 [N, K]"""
        return self.codes.float().mul_(self.scales[:, None])
