"""Where a step's time goes, kernel by kernel.

Kernels overlap under dependent launch, so each is charged the time from its predecessor's end to its own.
"""

import argparse
import collections
import itertools
from collections.abc import Callable
from pathlib import Path

import torch

from lmkiln.artifacts.plans import pages_for
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.loader import load_model

STEPS = 3
UNEVEN = [200] * 63 + [30_000]


def profile(step: Callable[[], object], layers: int) -> None:
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    events = sorted(on_gpu, key=lambda event: event.time_range.end)
    events = events[-(len(events) // STEPS) - 1 :]
    times = collections.defaultdict(list)
    for before, event in itertools.pairwise(events):  # what a kernel follows tells a layer's GEMMs apart
        times[before.name[:18], event.name[:24]].append(event.time_range.end - before.time_range.end)
    print(f"  {events[-1].time_range.end - events[0].time_range.end:.0f} us")
    for (before, name), spent in times.items():
        per_layer = max(1, len(spent) // layers)
        means = [sum(spent[i::per_layer]) / len(spent[i::per_layer]) for i in range(per_layer)]
        print(f"  {len(spent):3} x {name:24} after {before:18} {' '.join(f'{mean:.1f}' for mean in means)} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    executor = load_model(parser.parse_args().artifact).executor
    layers = executor.artifact.manifest.dimensions.layers
    batches = {f"batch {n}": [512] * n for n in (1, 4, 16, 64, 256) if n <= executor.max_sequences}
    steps = {}
    for name, lengths in (batches | {"64 of 666": [666] * 64, "63 of 200 and one of 30,000": UNEVEN}).items():
        ends = list(itertools.accumulate(pages_for(length, executor.plan.page_size) for length in lengths))
        pages = itertools.starmap(range, itertools.pairwise([0, *ends]))
        steps[f"decode, {name}"] = [  # each has a token of its own, and so experts of its own
            SeqSlice([i], length - 1, own, state_slots=(i, i))
            for i, (length, own) in enumerate(zip(lengths, pages, strict=True))
        ]
    steps["prefill, 2048 tokens"] = [SeqSlice(range(2048), 0, range(32))]
    for name, chunks in steps.items():
        print(name)
        profile(lambda chunks=chunks: executor.forward(Batch(chunks)), layers)


if __name__ == "__main__":
    main()
