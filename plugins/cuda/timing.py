"""Timing work on a device."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lmkiln.plugins.cuda import driver


class Stopwatch:
    """Times a device's work from its making until `stop`: by CUDA events on a GPU, and otherwise by the clock."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._end = self._now()

    def stop(self) -> "Stopwatch":
        self._end = self._now()
        return self

    @property
    def ended(self) -> bool:
        return not self._on_gpu or self._end.query()

    def seconds(self) -> float:
        """The elapsed time. It waits until the work has ended."""
        if not self._on_gpu:
            return self._end - self._start
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

    def _now(self) -> Any:
        if self._on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()


def time_runs(work: Callable[[], object], device: torch.device, runs: int) -> list[float]:
    """Seconds for each run."""
    times = []
    for _ in range(runs):
        stopwatch = Stopwatch(device)
        work()
        times.append(stopwatch.stop().seconds())
    return times


def replay_us(calls: Sequence[Callable[[], Tensor]], repeats: int = 9) -> float:
    """Median microseconds per call, replayed as one CUDA graph so that no Python is charged to them."""
    replay = driver.GraphRecorder().record(lambda: [call() for call in calls][-1])
    return statistics.median(time_runs(replay, driver.current_device(), repeats)) * 1e6 / len(calls)


def copies_to_defeat_l2(weights: int) -> int:
    """How many copies of a weight to rotate over, so that at 4 bits they take 200 MB and stay out of the L2 cache."""
    return min(max(4, 400_000_000 // weights + 1), 128)
