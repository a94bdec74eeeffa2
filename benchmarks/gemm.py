"""One Llama-3-8B layer's four GEMMs with a cold L2, in microseconds: ours, and the peers' in the same run."""

import functools
import json
from collections.abc import Callable

import torch

from benchmarks import peers, w4a16
from benchmarks.timing import copies_to_defeat_l2, random, replay_us
from lmkiln.plugins.architectures import local_architecture, local_gpu
from lmkiln.plugins.dispatch import Dispatcher
from lmkiln.plugins.routines.tilings import GemmShape
from lmkiln.plugins.routines.w4a16 import w4a16 as routine_for
from lmkiln.plugins.sources import KernelSet

ROWS = (1, 16, 64, 256, 2048)


@functools.cache
def _kernels(shape: GemmShape) -> w4a16.Linear:
    kernels = KernelSet(local_architecture(), "float16")
    routine = routine_for(kernels, shape)
    return w4a16.Linear(Dispatcher(routine, kernels.build().__getitem__))


def lmkiln(features: int, depth: int) -> peers.Linear:
    shape = GemmShape(features, depth, 128)
    return functools.partial(_kernels(shape), weights=w4a16.records(shape, w4a16.random_weight(shape)))


def layer_us(make: Callable[[int, int], peers.Linear]) -> dict[int, float]:
    totals = dict.fromkeys(ROWS, 0.0)
    for shape in peers.MODEL.linears().values():
        copies = [make(shape.features, shape.depth) for _ in range(copies_to_defeat_l2(shape.features * shape.depth))]
        for rows in ROWS:
            x = random(rows, shape.depth)
            totals[rows] += replay_us([functools.partial(linear, x) for linear in copies])
    return {rows: round(total, 1) for rows, total in totals.items()}


if __name__ == "__main__":
    with torch.no_grad():
        times = {make.__name__: layer_us(make) for make in (lmkiln, peers.cublas, peers.humming)}
    ratios = {
        rows: round(min(times["cublas"][rows], times["humming"][rows]) / times["lmkiln"][rows], 2) for rows in ROWS
    }
    print(json.dumps({"card": str(local_gpu()), "microseconds": times, "against_the_faster_peer": ratios}))
