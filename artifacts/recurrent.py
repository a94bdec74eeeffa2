"""What one Gated DeltaNet layer computes. The frontend, the IR and the kernels share it."""

from dataclasses import dataclass

from lmkiln.artifacts.plans import RecurrentState

LENGTH_EPSILON = 1e-6  # under the root, where queries and keys are scaled to unit length


@dataclass(frozen=True)
class DeltaNetSpec:
    """One layer's sizes. Value head h takes its query and key from key head h // (value_heads / key_heads)."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    epsilon: float  # of the RMS norm of each head's output

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of Q, K and V."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    @property
    def conv_state(self) -> RecurrentState:
        """The convolution's last inputs, oldest first."""
        return RecurrentState((self.taps - 1, sum(self.widths)))

    @property
    def delta_state(self) -> RecurrentState:
        """It sums over the whole sequence, so in 16 bits it would drift."""
        return RecurrentState((self.value_heads, self.key_dim, self.value_dim), "float32")
