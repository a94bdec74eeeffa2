"""The operands of WeightQuantBatchMatmulV2, whose weight is (signed code + offset) * scale.

That operator takes at most 65535 outputs. So each layout here is a stack of equal pieces, which divide the outputs
between them and are padded with zeros. All but the widest linears have one piece.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.formats.int4 import pack_nibbles, unpack_nibbles

_ALIGNMENT = 16  # outputs
_WIDEST = 65535 // _ALIGNMENT * _ALIGNMENT


def ascend_codes(dtype: torch.dtype, codes: Tensor) -> Tensor:
    """uint8 [pieces, K, width / 2]: code - 8 in two's complement, the even output in the low nibble."""
    return pack_nibbles(_pieces(unpack_nibbles(codes).T ^ 8))


def ascend_scales(dtype: torch.dtype, scales: Tensor) -> Tensor:
    """[pieces, groups, width]"""
    return _pieces(scales.T.to(dtype))


def ascend_offsets(dtype: torch.dtype, zeros: Tensor) -> Tensor:
    """[pieces, groups, width]"""
    return _pieces(8 - zeros.T.to(dtype))


def ascend_bias(dtype: torch.dtype, bias: Tensor) -> Tensor:
    """[pieces, width]. Beside bfloat16 activations, the operator wants it in float32."""
    return _pieces(bias.to(torch.float32 if dtype == torch.bfloat16 else dtype))


def _pieces(tensor: Tensor) -> Tensor:
    """[..., N] -> [pieces, ..., width]"""
    outputs = tensor.shape[-1]
    count = -(-outputs // _WIDEST)
    padded = F.pad(tensor, (0, -outputs % (count * _ALIGNMENT)))
    return padded.unflatten(-1, (count, -1)).movedim(-2, 0)


ASCEND_LAYOUTS = (ascend_codes, ascend_scales, ascend_offsets, ascend_bias)
