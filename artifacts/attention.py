"""What one layer's attention computes, and the quantised KV cache. The frontend, the IR and the kernels share both."""

import math
from dataclasses import dataclass

KV_BITS = (16, 8, 4)
SMALLEST_STEP = 2.0**-24  # between a quantised head's levels; float16's smallest


@dataclass(frozen=True)
class AttentionSpec:
    """Causal grouped-query attention, from the QKV projection's output to the output projection's input.

    The rotary embedding rotates columns i and i + head_dim / 2 of each query and key by `position * frequencies[i]`
    radians, and leaves the columns that have no frequency alone. A model that pairs columns in another way has the rows
    of its weights reordered to this form.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores, before the softmax
    window: int = 0  # how many tokens a query sees, its own included; 0 for all
    frequencies: tuple[float, ...] = ()
    rotary_scale: float = 1.0  # of the rotated columns: the attention factor of YaRN and LongRoPE
    norm_epsilon: float | None = None  # of the RMS norm of each query and key head, if there is one
    kv_bits: int = 16
    sinks: bool = False  # whether each head has a learnt score, which joins its softmax and has no value
    gated: bool = False  # whether the output is multiplied by the sigmoid of more columns, which come before Q
    value_norm: bool = False  # whether value heads have that RMS norm too, with no gain
    values_from_keys: bool = False  # whether V is not projected, but is K as it was before its norm and rotation
    shared_kv: bool = False  # whether it projects Q alone, and reads a cache that an earlier layer has written
    rotary_axes: tuple[int, ...] = ()  # for each frequency, which of a token's `AXIS_POSITIONS` it takes as `position`

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of Q, K and V."""
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim

    @property
    def projected(self) -> dict[str, int]:
        """The heads of each part of the QKV projection's output, in its order."""
        parts = {
            "gate": self.heads * self.gated,
            "q": self.heads,
            "k": 0 if self.shared_kv else self.kv_heads,
            "v": 0 if self.shared_kv or self.values_from_keys else self.kv_heads,
        }
        return {part: heads for part, heads in parts.items() if heads}

    def columns(self, part: str) -> range:
        """Where one of those parts lies."""
        before = sum(list(self.projected.values())[: list(self.projected).index(part)])
        return range(before * self.head_dim, (before + self.projected[part]) * self.head_dim)


def mixing_run(head_dim: int) -> int:
    """How many neighbouring columns of each half of a key a quantised cache's Hadamard transform mixes."""
    return math.gcd(head_dim // 2, 64)
