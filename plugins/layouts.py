"""From the artifact's canonical tensors to what a plan's kernels read. This runs at load, on the plan's device.

Plans refer to layouts by name, so a released layout never changes: a new one gets a new name.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.formats.int4 import Int4Weight, pack_nibbles, unpack_nibbles
from lmkiln.artifacts.formats.int8 import Int8Weight
from lmkiln.plugins.ascend.layouts import ASCEND_LAYOUTS

CHUNK = 128  # inputs in one record
TILE = 16  # features in one record


def record_bytes(group_size: int) -> int:
    return TILE * CHUNK // 2 + 4 * TILE * (CHUNK // group_size)


def dense(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def interleaved(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Rows [gates; ups] become gate, up, gate, up."""
    return dense(dtype, tensor).unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)


def w4_records(dtype: torch.dtype, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """int32 [chunks, tiles, words]: the `Record`s of w4a16.cuh. Inputs past the last have a scale of zero."""
    groups_per_chunk = CHUNK // Int4Weight(codes, scales, zeros).group_size
    codes, scales, zeros = map(_whole_tiles, (codes, scales, zeros))
    tiles = len(codes) // TILE

    # A feature is (tile, g, odd); an input is (chunk, half, step, far, t, second), far being 8 inputs on.
    nibbles = unpack_nibbles(F.pad(codes, (0, -codes.shape[1] % (CHUNK // 2)))).view(tiles, 8, 2, -1, 2, 4, 2, 4, 2)
    tile, g, odd, chunk, half, step, far, t, second = range(9)
    words = pack_nibbles(nibbles.permute(chunk, tile, half, g, t, step, second, far, odd).flatten(2))

    offsets = (128, 128) if dtype == torch.bfloat16 else (1024, 64)  # what unpacking adds to even and odd rows
    shifted = zeros + torch.tensor(offsets, device=zeros.device).repeat(len(zeros) // 2)[:, None]
    grids = F.pad(torch.stack([scales.to(dtype), shifted.to(dtype)]), (0, -scales.shape[1] % groups_per_chunk))
    field, tile, g, odd, chunk, group = range(6)
    grids = grids.view(2, tiles, 8, 2, -1, groups_per_chunk).permute(chunk, tile, group, g, field, odd).flatten(2)
    return torch.cat([words, grids.contiguous().view(torch.uint8)], dim=-1).view(torch.int32)


def w4_records_gated(dtype: torch.dtype, *weight: Tensor) -> Tensor:
    return w4_records(dtype, *(interleaved(dtype, part) for part in weight))


def w8_records(dtype: torch.dtype, codes: Tensor) -> Tensor:
    """int32 [chunks, tiles, words]: the `Record`s of w8a8.cuh. Inputs past the last have codes of zero."""
    padded = F.pad(_whole_tiles(codes), (0, -codes.shape[1] % CHUNK))
    # A feature is (tile, g, odd); a word of four inputs is (chunk, step, far, t), far being 16 inputs on.
    words = padded.contiguous().view(torch.int32).view(len(padded) // TILE, 8, 2, -1, 4, 2, 4)
    tile, g, odd, chunk, step, far, t = range(7)
    return words.permute(chunk, tile, step, g, t, far, odd).flatten(2)


def w8_records_gated(dtype: torch.dtype, codes: Tensor) -> Tensor:
    return w8_records(dtype, interleaved(dtype, codes))


def w8_scales(dtype: torch.dtype, scales: Tensor) -> Tensor:
    """float32, for whole tiles."""
    return _whole_tiles(scales.float()[:, None]).flatten()


def w8_scales_gated(dtype: torch.dtype, scales: Tensor) -> Tensor:
    return w8_scales(dtype, interleaved(torch.float32, scales))


def _whole_tiles(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, -len(rows) % TILE)) if len(rows) % TILE else rows


def nbits_codes(dtype: torch.dtype, codes: Tensor, zeros: Tensor) -> Tensor:
    """uint8 [N, groups, group_size / 2], for ONNX Runtime's MatMulNBits."""
    return codes.unflatten(1, (zeros.shape[1], -1))


def nbits_zeros(dtype: torch.dtype, zeros: Tensor) -> Tensor:
    return pack_nibbles(F.pad(zeros, (0, zeros.shape[1] % 2)))


def signed_codes(dtype: torch.dtype, codes: Tensor) -> Tensor:
    """uint8 [K, N / 2]: code - 8 in two's complement, for ONNX's INT4."""
    return pack_nibbles(unpack_nibbles(codes).T ^ 8)


def signed_offsets(dtype: torch.dtype, scales: Tensor, zeros: Tensor) -> Tensor:
    """float32 [groups, N]: what `signed_codes` times the scales leaves out of each weight."""
    return ((8 - zeros.float()) * scales.to(dtype)).T


def dequantised(dtype: torch.dtype, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return Int4Weight(codes, scales, zeros).dequantise().to(dtype)


def w8_dequantised(dtype: torch.dtype, codes: Tensor, scales: Tensor) -> Tensor:
    return Int8Weight(codes, scales).dequantise().to(dtype)


def transposed(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return dense(dtype, tensor).T


def unsigned_transposed(dtype: torch.dtype, codes: Tensor) -> Tensor:
    """uint8 [K, N]: int8 codes plus 128."""
    return (codes.view(torch.uint8) ^ 128).T


def float32(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.float()


LAYOUTS: dict[str, Callable[..., Tensor]] = {
    layout.__name__: layout
    for layout in (
        dense,
        interleaved,
        w4_records,
        w4_records_gated,
        w8_records,
        w8_records_gated,
        w8_scales,
        w8_scales_gated,
        nbits_codes,
        nbits_zeros,
        signed_codes,
        signed_offsets,
        dequantised,
        w8_dequantised,
        transposed,
        unsigned_transposed,
        float32,
        *ASCEND_LAYOUTS,
    )
}
