"""Times GPU work as the replay of a CUDA graph, so that no Python is charged to it."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lmkiln.plugins.cuda import driver


def replay_us(calls: Sequence[Callable[[], Tensor]], repeats: int = 9) -> float:
    """Median microseconds per call, with all the calls in one graph."""
    replay = driver.GraphRecorder().record(lambda: [call() for call in calls][-1])
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


def copies_to_defeat_l2(weights: int) -> int:
    """Rotating over 200 MB or more of 4-bit weights keeps them out of the cache."""
    return min(max(4, 400_000_000 // weights + 1), 128)
