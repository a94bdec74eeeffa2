"""Times the vision tower."""

import statistics
from dataclasses import dataclass

import torch

from lmkiln.runtime.multimodal.encoder import Encoder
from lmkiln.runtime.multimodal.feature_cache import Stopwatch

_RUNS = 5


@dataclass(frozen=True)
class VisionTiming:
    tiles: int
    encode_ms: float
    tokens_per_s: float


def time_vision(encoder: Encoder, tiles: int) -> VisionTiming:
    """From tiles on the host to their features on the device. The median, after one run to warm up."""
    size, times = encoder.config.tiling.size, []
    pixels = torch.randint(256, (tiles, size, size, 3), dtype=torch.uint8, pin_memory=encoder.device.type == "cuda")
    for _ in range(1 + _RUNS):
        stopwatch = Stopwatch(encoder.device)
        encoder.encode(pixels)
        stopwatch.stop()
        times.append(stopwatch.seconds())
    seconds = statistics.median(times[1:])
    return VisionTiming(tiles, 1e3 * seconds, tiles * encoder.config.tokens_per_tile / seconds)
