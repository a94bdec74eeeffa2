"""Ops that treat each row on its own."""

import math

from lmkiln.plugins.launches import NULL, ROWS, Extent, Launch, Routine, Variant
from lmkiln.plugins.sources import KernelSet

_PER_ROW = Extent(factors={ROWS: 1})
_VECTOR = 8  # scalars in one load


def gather(kernels: KernelSet, width: int) -> Routine:
    threads = _threads(width)
    constants = {"WIDTH": width, "THREADS": threads}
    launch = kernels.launch("gather.cu", constants, [_PER_ROW], threads, ["table", "indices", "out"])
    return _routine(launch, ("table", "indices"), {"out": width}, rows_from=1)


def rms_norm(kernels: KernelSet, width: int, epsilon: float, add: bool) -> Routine:
    threads = _threads(width)
    constants = {"WIDTH": width, "EPSILON": epsilon, "ADD": add, "THREADS": threads}
    arguments = ["x", "y", "gain", "out", "sum"] if add else ["x", NULL, "gain", "out", NULL]
    launch = kernels.launch("rms_norm.cu", constants, [_PER_ROW], threads, arguments, shared_bytes=4 * threads // 32)
    if add:
        return _routine(launch, ("x", "y", "gain"), {"out": width, "sum": width})
    return _routine(launch, ("x", "gain"), {"out": width})


def swiglu(kernels: KernelSet, width: int) -> Routine:
    threads = _threads(width)
    grid = [_PER_ROW, Extent(math.ceil(width / _VECTOR / threads))]
    launch = kernels.launch("swiglu_rows.cu", {"WIDTH": width, "THREADS": threads}, grid, threads, ["x", "out"])
    return _routine(launch, ("x",), {"out": width})


def _threads(width: int) -> int:
    return min(256, 32 * math.ceil(width / _VECTOR / 32))


def _routine(launch: Launch, inputs: tuple[str, ...], outputs: dict[str, int], rows_from: int = 0) -> Routine:
    return Routine(inputs, outputs, {ROWS: (rows_from, 0)}, (Variant((launch,)),))
