"""int8 weights with a scale for each output, which multiply int8 activations: what SmoothQuant makes."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lmkiln.artifacts.formats.activations import INT8
from lmkiln.artifacts.formats.base import KernelFormat, Part, WeightFormat
from lmkiln.artifacts.formats.layouts import CHUNK, TILE
from lmkiln.artifacts.sharding import Slice


def _unsigned_transposed(dtype: torch.dtype, codes: Tensor) -> Tensor:
    """uint8 [K, N]: the codes plus 128, for ONNX Runtime."""
    return (codes.view(torch.uint8) ^ 128).T


@dataclass(frozen=True)
class Int8(WeightFormat):
    """weight[n, k] = codes[n, k] * scales[n]"""

    name = "int8"
    bits = 8
    activations = ("int8",)
    layouts: ClassVar = {"unsigned_transposed": _unsigned_transposed}

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        return {"codes": Part((outputs, inputs), torch.int8), "scales": Part((outputs,), torch.float32)}

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        return INT8.quantise(weight)

    def dequantise(self, *parts: Tensor) -> Tensor:
        codes, scales = parts
        return codes.float().mul_(scales[:, None])

    def slice_inputs(self, start: int, end: int) -> tuple[WeightFormat, tuple[Slice | None, ...]]:
        return self, (Slice.of_columns(start, end), None)

    def kernel(self, activations: str) -> KernelFormat:
        operands = {"weights": ("w8_records", ("codes",)), "scales": ("w8_scales", ("scales",))}
        return KernelFormat("gemm/int8.cuh", "Int8Weights", TILE * CHUNK, operands)
