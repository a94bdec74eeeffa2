"""The types that a linear's activations are rounded to. They are independent of the weights' format."""

from dataclasses import dataclass

import torch
from torch import Tensor

SMALLEST_SCALE = 1e-30  # of a row of zeros


@dataclass(frozen=True)
class ActivationFormat:
    """Dynamic per-token quantisation: each row is scaled so that its largest magnitude is the type's largest value."""

    dtype: torch.dtype
    largest: float

    def quantise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The codes [rows, width] and their float32 scales [rows]. Per-channel weights are rounded the same way."""
        scales = (rows.abs().amax(1).float() / self.largest).clamp_min(SMALLEST_SCALE)
        scaled = rows / scales[:, None]
        return (scaled if self.dtype.is_floating_point else scaled.round()).to(self.dtype), scales

    def round(self, rows: Tensor) -> Tensor:
        """The float32 values that the codes stand for."""
        codes, scales = self.quantise(rows)
        return codes.float().mul_(scales[:, None])


INT8 = ActivationFormat(torch.int8, 127)
FP8 = ActivationFormat(torch.float8_e4m3fn, 448)

UNROUNDED = "float"  # activations that stay in the plan's own type
ACTIVATIONS = {"int8": INT8, "fp8": FP8}
