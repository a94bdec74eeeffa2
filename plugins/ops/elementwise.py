"""Ops that treat each row on its own."""

import itertools
import math
from collections.abc import Sequence

from lmkiln.artifacts.formats.activations import SMALLEST_SCALE, UNROUNDED
from lmkiln.artifacts.programs.cuda import EACH_ROW, NULL, ROWS, Extent, Launch, Routine, Variant
from lmkiln.plugins.cuda.codegen import Constant, CppType, KernelSet

_VECTOR = 8  # scalars in one load


def gather(kernels: KernelSet, width: int) -> Routine:
    threads = _threads(width)
    constants = {"WIDTH": width, "THREADS": threads}
    launch = kernels.launch("elementwise/gather.cuh", constants, [EACH_ROW], threads, ["table", "indices", "out"])
    return _routine(launch, ("table", "indices"), {"out": width}, rows_from=1)


def gather_shard(kernels: KernelSet, width: int, table_rows: int) -> Routine:
    threads, inputs = _threads(width), ("table", "indices", "first")
    constants = {"WIDTH": width, "TABLE_ROWS": table_rows, "THREADS": threads}
    launch = kernels.launch("elementwise/gather_shard.cuh", constants, [EACH_ROW], threads, [*inputs, "out"])
    return _routine(launch, inputs, {"out": width}, rows_from=1)


def splice(kernels: KernelSet, width: int, stride: int, start: int, adds: bool) -> Routine:
    threads, inputs = _threads(width), ("x", "features", "mask")
    constants = {"WIDTH": width, "STRIDE": stride, "START": start, "ADDS": adds, "THREADS": threads}
    launch = kernels.launch("elementwise/splice_rows.cuh", constants, [EACH_ROW], threads, [*inputs, "out"])
    return _routine(launch, inputs, {"out": width})


def rms_norm(kernels: KernelSet, width: int, epsilon: float, add: bool, scale: float = 1.0, runs: int = 1) -> Routine:
    """RMSNorm of each of a row's `runs`. With `add`, it normalises x * scale + y, and gives that sum too."""
    threads, grid = _threads(width // runs), [Extent(factors={ROWS: runs})]
    constants = {"WIDTH": width // runs, "EPSILON": epsilon, "ADD": add, "SCALE": scale, "THREADS": threads}
    arguments = ["x", "y", "gain", "out", "sum"] if add else ["x", NULL, "gain", "out", NULL]
    launch = kernels.launch("elementwise/rms_norm.cuh", constants, grid, threads, arguments, 4 * threads // 32)
    if add:
        return _routine(launch, ("x", "y", "gain"), {"out": width, "sum": width})
    return _routine(launch, ("x", "gain"), {"out": width})


def glu(kernels: KernelSet, width: int, function: str, limit: float = 0) -> Routine:
    constants = gate_constants(function, limit) | {"HALVES": True}
    launch = per_vector(kernels, "elementwise/glu_rows.cuh", width, ["x", "x", "out"], **constants)
    return _routine(launch, ("x",), {"out": width})


def gate(kernels: KernelSet, width: int, function: str) -> Routine:
    constants = gate_constants(function, 0) | {"HALVES": False}
    launch = per_vector(kernels, "elementwise/glu_rows.cuh", width, ["gate", "x", "out"], **constants)
    return _routine(launch, ("x", "gate"), {"out": width})


def gate_constants(function: str | None, limit: float) -> dict[str, Constant]:
    """A gated linear unit's activation function, as a `Gate` of common.cuh."""
    return {"GATE": f"Gate::{'CLAMPED' if limit else (function or 'none').upper()}", "GATE_LIMIT": float(limit)}


def scale_add(kernels: KernelSet, width: int, scale: float, add: bool) -> Routine:
    """x * scale, plus y if `add`."""
    arguments = ["x", "y" if add else NULL, NULL, "out"]
    launch = per_vector(kernels, "elementwise/scale_add.cuh", width, arguments, SCALE=scale, ADD=add, LEARNT=False)
    return _routine(launch, ("x", "y") if add else ("x",), {"out": width})


def learnt_scale(kernels: KernelSet, width: int) -> Routine:
    arguments = ["x", NULL, "factor", "out"]
    launch = per_vector(kernels, "elementwise/scale_add.cuh", width, arguments, SCALE=1.0, ADD=False, LEARNT=True)
    return _routine(launch, ("x", "factor"), {"out": width})


def soft_cap(kernels: KernelSet, width: int, limit: float) -> Routine:
    launch = per_vector(kernels, "elementwise/soft_cap.cuh", width, ["x", "out"], LIMIT=float(limit))
    return _routine(launch, ("x",), {"out": width})


def permute(kernels: KernelSet, source_width: int, width: int) -> Routine:
    launch = per_vector(
        kernels, "elementwise/permute_columns.cuh", width, ["x", "order", "out"], SOURCE_WIDTH=source_width
    )
    return _routine(launch, ("x", "order"), {"out": width})


def concat(kernels: KernelSet, widths: Sequence[int]) -> Routine:
    parts = tuple(f"part_{index}" for index in range(len(widths)))
    launches = tuple(
        _place_columns(kernels, part, width, source=(0, width), out=(end - width, sum(widths)))
        for part, width, end in zip(parts, widths, itertools.accumulate(widths), strict=True)
    )
    return Routine(parts, {"out": sum(widths)}, {ROWS: (0, 0)}, (Variant(launches),))


def columns(kernels: KernelSet, source_width: int, start: int, end: int) -> Routine:
    width = end - start
    launch = _place_columns(kernels, "x", width, source=(start, source_width), out=(0, width))
    return _routine(launch, ("x",), {"out": width})


def _place_columns(kernels: KernelSet, x: str, width: int, source: tuple[int, int], out: tuple[int, int]) -> Launch:
    """`source` and `out` each give the first column, and the width of the whole."""
    constants = dict(zip(("SOURCE_FIRST", "SOURCE_WIDTH", "FIRST", "OUT_WIDTH"), (*source, *out), strict=True))
    return per_vector(kernels, "elementwise/place_columns.cuh", width, [x, "out"], **constants)


def quantise_rows(kernels: KernelSet, width: int, stride: int, activations: str, interleaved: bool) -> Launch:
    """The first launch of a linear that multiplies 8-bit activations."""
    threads = _threads(stride // 2, most=256 if width <= 8192 else 512)  # each takes two vectors at a time
    constants: dict[str, Constant] = {
        "WIDTH": width,
        "STRIDE": stride,
        "INTERLEAVED": interleaved,
        "SMALLEST_SCALE": SMALLEST_SCALE,
        "THREADS": threads,
    }
    constants["Activations"] = activations_type(activations)
    arguments = ["x", "row_codes", "row_scales"]
    return kernels.launch(
        "gemm/quantise_rows.cuh", constants, [EACH_ROW], threads, arguments, shared_bytes=4 * threads // 32
    )


def activations_type(activations: str) -> CppType:
    """The C++ type in operands.cuh for those activations."""
    return CppType("Float16Activations" if activations == UNROUNDED else f"{activations.title()}Activations")


def per_vector(kernels: KernelSet, header: str, width: int, arguments: list[str], **more: Constant) -> Launch:
    """A launch with a thread for each vector of each row."""
    threads = _threads(width)
    grid = [EACH_ROW, Extent(math.ceil(width / _VECTOR / threads))]
    return kernels.launch(header, {"WIDTH": width, "THREADS": threads, **more}, grid, threads, arguments)


def _threads(width: int, most: int = 256) -> int:
    return min(most, 32 * math.ceil(width / _VECTOR / 32))


def _routine(launch: Launch, inputs: tuple[str, ...], outputs: dict[str, int], rows_from: int = 0) -> Routine:
    return Routine(inputs, outputs, {ROWS: (rows_from, 0)}, (Variant((launch,)),))
