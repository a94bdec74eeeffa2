"""The ops that a `cuda` plan leaves to torch: cuBLAS for unquantised linears, and fused kernels for a vision tower.

Plans refer to them by name, and pass the op's attributes as keywords, so both names are part of the artifact format.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.programs.cuda import CUBLAS_LINEAR


def patches(pixels: Tensor, *, size: int, mean: Sequence[float], deviation: Sequence[float]) -> Tensor:
    grid = pixels.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
    # Scalars, because a tensor of them would be a copy from the host, which waits for the device.
    channels = [(x / 255 - m) / d for x, m, d in zip(grid.unbind(-1), mean, deviation, strict=True)]
    return torch.stack(channels, dim=-1).reshape(-1, size * size * len(mean))


def add_positions(x: Tensor, table: Tensor) -> Tensor:
    return (F.pad(x.unflatten(0, (-1, len(table) - 1)), (0, 0, 1, 0)) + table).flatten(0, 1)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return F.layer_norm(x, gain.shape, gain, bias, epsilon)


def rms_norm(x: Tensor, gain: Tensor, *, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), epsilon)


def split(x: Tensor, *, widths: Sequence[int]) -> tuple[Tensor, ...]:
    return x.split(list(widths), dim=1)


def tile_attention(q: Tensor, k: Tensor, v: Tensor, *, heads: int, length: int) -> Tensor:
    q, k, v = (x.unflatten(1, (heads, -1)).unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).flatten(0, 1)


def scaled_add(x: Tensor, scale: Tensor, residual: Tensor) -> Tensor:
    return torch.addcmul(residual, x, scale)


def pixel_shuffle(x: Tensor, *, side: int, factor: int, by_columns: bool) -> Tensor:
    cells = x.unflatten(0, (-1, side * side + 1))[:, 1:].unflatten(1, (side // factor, factor, side // factor, factor))
    return cells.permute(shuffled_axes(by_columns)).flatten(3).flatten(0, 2)


def shuffled_axes(by_columns: bool) -> tuple[int, ...]:
    """From [tile, row, row in the cell, column, column in the cell, channel]."""
    return (0, 3, 1, 2, 4, 5) if by_columns else (0, 1, 3, 2, 4, 5)


TORCH_OPS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "AddPositions": add_positions,
    "GELU": F.gelu,
    "LayerNorm": layer_norm,
    CUBLAS_LINEAR: F.linear,
    "Patches": patches,
    "PixelShuffle": pixel_shuffle,
    "RMSNorm": rms_norm,
    "ScaledAdd": scaled_add,
    "Split": split,
    "TileAttention": tile_attention,
}
