"""The constants of an int8 or int4 cache, which the IR's definition and the kernels share."""

import math

SMALLEST_STEP = 2.0**-24  # float16's


def mixing_run(head_dim: int) -> int:
    """How many neighbouring columns of each half of a key are mixed."""
    return math.gcd(head_dim // 2, 64)
