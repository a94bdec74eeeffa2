"""The ops that a `cuda` plan leaves to torch: cuBLAS for unquantised linears, and fused kernels for a vision tower.

Plans refer to them by name, and pass the op's attributes as keywords, so both names are part of the artifact format.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.programs.cuda import CUBLAS_LINEAR


def patches(pixels: Tensor, *, size: int, mean: Sequence[float], deviation: Sequence[float]) -> Tensor:
    seen = pixels.shape[1] // size * size
    grid = pixels[:, :seen, :seen].unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
    # Scalars, because a tensor of them would be a copy from the host, which waits for the device.
    channels = [(x / 255 - m) / d for x, m, d in zip(grid.unbind(-1), mean, deviation, strict=True)]
    return torch.stack(channels, dim=-1).reshape(-1, size * size * len(mean))


def add_positions(x: Tensor, table: Tensor, *, class_token: bool = True) -> Tensor:
    return (F.pad(x.unflatten(0, (-1, len(table) - class_token)), (0, 0, class_token, 0)) + table).flatten(0, 1)


def add_interpolated(x: Tensor, table: Tensor, taps: Tensor, shares: Tensor) -> Tensor:
    return x + (table[taps] * shares[..., None]).sum(1)


def rotary(x: Tensor, positions: Tensor, *, spec: Mapping[str, Any]) -> Tensor:
    """For a tower's, in which every column rotates."""
    by_axis = _frequencies(tuple(spec["frequencies"]), tuple(spec["rotary_axes"]), x.device)
    angles = (positions[..., None] * by_axis).sum(1)  # a matmul might be allowed to round to TF32
    halves, angles = x.unflatten(1, (-1, 2, angles.shape[1] // 2)), angles.view(len(x), 1, 2, -1)
    return torch.addcmul(halves * angles.cos(), halves.flip(2), angles.sin()).flatten(1)


@functools.cache  # a copy from the host would wait for the device
def _frequencies(frequencies: tuple[float, ...], axes: tuple[int, ...], device: torch.device) -> Tensor:
    """[axes, head_dim]. The first half is negated, which gives its sines the minus sign that a rotation needs."""
    by_axis = F.one_hot(torch.tensor(axes), 3).T * torch.tensor(frequencies)
    return torch.cat([-by_axis, by_axis], dim=1).to(device)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return F.layer_norm(x, gain.shape, gain, bias, epsilon)


def rms_norm(x: Tensor, gain: Tensor, *, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), epsilon)


def split(x: Tensor, *, widths: Sequence[int]) -> tuple[Tensor, ...]:
    return x.split(list(widths), dim=1)


def tile_attention(q: Tensor, k: Tensor, v: Tensor, *, heads: int, length: int) -> Tensor:
    q, k, v = (x.unflatten(1, (heads, -1)).unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).flatten(0, 1)


def group_attention(q: Tensor, k: Tensor, v: Tensor, members: Tensor, places: Tensor, *, heads: int) -> Tensor:
    """The fastest kernels take no mask, and groups of one size need none."""
    mask = None if members.numel() == len(q) else (members >= 0)[:, None, None]
    q, k, v = (x[members].unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2).flatten(0, 1)[places]


def scaled_add(x: Tensor, scale: Tensor, residual: Tensor) -> Tensor:
    return torch.addcmul(residual, x, scale)


def pixel_shuffle(x: Tensor, *, side: int, factor: int, by_columns: bool, class_token: bool = True) -> Tensor:
    grids = x.unflatten(0, (-1, side * side + class_token))[:, class_token:]
    cells = grids.unflatten(1, (side // factor, factor, side // factor, factor))
    return cells.permute(shuffled_axes(by_columns)).flatten(3).flatten(0, 2)


def shuffled_axes(by_columns: bool) -> tuple[int, ...]:
    """From [tile, row, row in the cell, column, column in the cell, channel]."""
    return (0, 3, 1, 2, 4, 5) if by_columns else (0, 1, 3, 2, 4, 5)


TORCH_OPS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "AddInterpolated": add_interpolated,
    "AddPositions": add_positions,
    "GELU": F.gelu,
    "GroupAttention": group_attention,
    "LayerNorm": layer_norm,
    CUBLAS_LINEAR: F.linear,
    "Patches": patches,
    "PixelShuffle": pixel_shuffle,
    "RMSNorm": rms_norm,
    "Rotary": rotary,
    "ScaledAdd": scaled_add,
    "Split": split,
    "TileAttention": tile_attention,
}
