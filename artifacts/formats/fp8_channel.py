"""FP8 (E4M3) weights with a scale for each output. A checkpoint with one scale for a whole tensor is stored so too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lmkiln.artifacts.formats.activations import FP8, UNROUNDED
from lmkiln.artifacts.formats.base import KernelFormat, Part, WeightFormat
from lmkiln.artifacts.formats.fp8 import Fp8
from lmkiln.artifacts.formats.layouts import CHUNK, TILE
from lmkiln.artifacts.sharding import Slice


@dataclass(frozen=True)
class Fp8Channel(Fp8):
    """weight[n, k] = e4m3(codes[n, k]) * scales[n]"""

    name = "fp8_channel"

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        return {"codes": Part((outputs, inputs), torch.uint8), "scales": Part((outputs,), torch.float32)}

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        codes, scales = FP8.quantise(weight)
        return codes.view(torch.uint8), scales

    def dequantise(self, *parts: Tensor) -> Tensor:
        codes, scales = parts
        return codes.view(FP8.dtype).float().mul_(scales[:, None])

    def slice_inputs(self, start: int, end: int) -> tuple[WeightFormat, tuple[Slice | None, ...]]:
        return self, (Slice.of_columns(start, end), None)

    def kernel(self, activations: str) -> KernelFormat:
        if activations == UNROUNDED:
            return super().kernel(activations)
        operands = {"weights": ("w8_records", ("codes",)), "scales": ("w8_scales", ("scales",))}
        return KernelFormat("gemm/fp8_channel.cuh", "Fp8ChannelWeights", TILE * CHUNK, operands)
