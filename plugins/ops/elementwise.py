"""Ops that treat each row on its own."""

import itertools
import math
from collections.abc import Sequence

from lmkiln.artifacts.formats.int8 import SMALLEST_SCALE
from lmkiln.artifacts.programs.cuda import NULL, ROWS, Extent, Launch, Routine, Variant
from lmkiln.plugins.cuda.codegen import Constant, KernelSet

_PER_ROW = Extent(factors={ROWS: 1})
_VECTOR = 8  # scalars in one load


def gather(kernels: KernelSet, width: int) -> Routine:
    threads = _threads(width)
    constants = {"WIDTH": width, "THREADS": threads}
    launch = kernels.launch("gather.cu", constants, [_PER_ROW], threads, ["table", "indices", "out"])
    return _routine(launch, ("table", "indices"), {"out": width}, rows_from=1)


def gather_shard(kernels: KernelSet, width: int, table_rows: int) -> Routine:
    threads, inputs = _threads(width), ("table", "indices", "first")
    constants = {"WIDTH": width, "TABLE_ROWS": table_rows, "THREADS": threads}
    launch = kernels.launch("gather_shard.cu", constants, [_PER_ROW], threads, [*inputs, "out"])
    return _routine(launch, inputs, {"out": width}, rows_from=1)


def splice(kernels: KernelSet, width: int) -> Routine:
    threads, inputs = _threads(width), ("x", "features", "mask")
    launch = kernels.launch(
        "splice_rows.cu", {"WIDTH": width, "THREADS": threads}, [_PER_ROW], threads, [*inputs, "out"]
    )
    return _routine(launch, inputs, {"out": width})


def rms_norm(kernels: KernelSet, width: int, epsilon: float, add: bool) -> Routine:
    threads = _threads(width)
    constants = {"WIDTH": width, "EPSILON": epsilon, "ADD": add, "THREADS": threads}
    arguments = ["x", "y", "gain", "out", "sum"] if add else ["x", NULL, "gain", "out", NULL]
    launch = kernels.launch("rms_norm.cu", constants, [_PER_ROW], threads, arguments, shared_bytes=4 * threads // 32)
    if add:
        return _routine(launch, ("x", "y", "gain"), {"out": width, "sum": width})
    return _routine(launch, ("x", "gain"), {"out": width})


def swiglu(kernels: KernelSet, width: int) -> Routine:
    return _routine(_per_vector(kernels, "swiglu_rows.cu", width, ["x", "out"]), ("x",), {"out": width})


def permute(kernels: KernelSet, source_width: int, width: int) -> Routine:
    launch = _per_vector(kernels, "permute_columns.cu", width, ["x", "order", "out"], SOURCE_WIDTH=source_width)
    return _routine(launch, ("x", "order"), {"out": width})


def concat(kernels: KernelSet, widths: Sequence[int]) -> Routine:
    parts = tuple(f"part_{index}" for index in range(len(widths)))
    launches = tuple(
        _per_vector(kernels, "place_columns.cu", width, [part, "out"], FIRST=end - width, OUT_WIDTH=sum(widths))
        for part, width, end in zip(parts, widths, itertools.accumulate(widths), strict=True)
    )
    return Routine(parts, {"out": sum(widths)}, {ROWS: (0, 0)}, (Variant(launches),))


def quantise_rows(kernels: KernelSet, width: int, stride: int) -> Launch:
    """The first launch of a W8A8 linear."""
    threads = _threads(width, most=256 if width <= 8192 else 512)
    constants = {"WIDTH": width, "STRIDE": stride, "SMALLEST_SCALE": SMALLEST_SCALE, "THREADS": threads}
    arguments = ["x", "row_codes", "row_scales"]
    return kernels.launch("quantise_rows.cu", constants, [_PER_ROW], threads, arguments, shared_bytes=4 * threads // 32)


def _per_vector(kernels: KernelSet, file: str, width: int, arguments: list[str], **more: Constant) -> Launch:
    threads = _threads(width)
    grid = [_PER_ROW, Extent(math.ceil(width / _VECTOR / threads))]
    return kernels.launch(file, {"WIDTH": width, "THREADS": threads, **more}, grid, threads, arguments)


def _threads(width: int, most: int = 256) -> int:
    return min(most, 32 * math.ceil(width / _VECTOR / 32))


def _routine(launch: Launch, inputs: tuple[str, ...], outputs: dict[str, int], rows_from: int = 0) -> Routine:
    return Routine(inputs, outputs, {ROWS: (rows_from, 0)}, (Variant((launch,)),))
