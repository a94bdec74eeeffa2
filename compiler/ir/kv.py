"""What an int8 or int4 cache does to keys and values. Every target follows this definition."""

import functools
import math

import torch
from torch import Tensor

from lmkiln.artifacts.attention import SMALLEST_STEP, mixing_run


@functools.cache
def mixing_matrix(head_dim: int) -> Tensor:
    """An orthogonal, symmetric block-Hadamard transform, float32 [head_dim, head_dim].

    Applied to queries and keys it leaves their products as they were, and spreads a key's outlier channels over the
    rest, so that they no longer set the quantisation step. It mixes a head's two halves, and runs of up to 64 within
    each.
    """
    half, run = head_dim // 2, mixing_run(head_dim)
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    within_run = functools.reduce(torch.kron, [pair] * (run.bit_length() - 1), torch.ones(1, 1))
    return torch.kron(pair, torch.kron(torch.eye(half // run), within_run)) / math.sqrt(2 * run)


def round_heads(x: Tensor, bits: int) -> Tensor:
    """Quantises each head of x [..., head_dim] to `offset + step * code`, with a float16 offset and step of its own."""
    levels = 2**bits - 1
    low, high = x.aminmax(dim=-1, keepdim=True)
    offset, step = low.half().float(), ((high - low) / levels).clamp_min(SMALLEST_STEP).half().float()
    return offset + step * ((x - offset) / step).round().clamp(0, levels)
