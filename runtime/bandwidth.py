"""How much a decode step must read, and how fast this device can read at all."""

import time

import torch

from lmkiln.runtime.executors.base import Executor

_SWEPT_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far more than any cache holds
_SWEEPS = 5


def measure_bandwidth(device: torch.device) -> float:
    """Bytes a second, in the fastest of a few sums over a large tensor."""
    swept, times = torch.ones(_SWEPT_BYTES[device.type] // 4, device=device), []
    for _ in range(_SWEEPS):
        start = now(device)
        for _ in range(_SWEEPS):
            swept.sum()
        times.append(now(device) - start)
    return _SWEEPS * swept.nbytes / min(times)


def step_bytes(executor: Executor, cached_tokens: int) -> int:
    """This rank's weights and that much of its cache. An embedding counts only where it is also the head."""
    plan = executor.plan
    modules = {name: binding.sources[0].split(".")[0] for name, binding in plan.weights.items()}
    unread = "embedding" if {"head", "logits"} & set(modules.values()) else None
    weights = sum(size for name, size in executor.session.weight_bytes.items() if modules[name] != unread)
    return weights + cached_tokens * plan.page_bytes(executor.key) // plan.page_size


def now(device: torch.device) -> float:
    """Seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
