"""Instantiates the kernel templates for a model's shapes, and compiles them all at once."""

import hashlib
import itertools
import os
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lmkiln.artifacts.programs.cuda import (
    ROWS,
    SEQUENCES,
    TABLE_WIDTH,
    VOCABULARY,
    WIDTH,
    Extent,
    Launch,
    TmaDescriptor,
)
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.architectures import Architecture


class CppType(str):
    """A member of a config that is a type."""


Constant = bool | int | float | str | tuple[float, ...]  # a plain string is a C++ expression
Constants = Mapping[str, Constant]

_INTEGER_ARGUMENTS = (ROWS, SEQUENCES, TABLE_WIDTH, WIDTH, VOCABULARY)  # any other is an address or a TMA descriptor
_WGMMA_FORMS = {
    "float16": ("F16_OPERAND", "k16.f32.f16.f16", "f", ", 1, 1, {transposes}"),
    "bfloat16": ("BF16_OPERAND", "k16.f32.bf16.bf16", "f", ", 1, 1, {transposes}"),
    "int8": ("INT8_OPERAND", "k32.s32.s8.s8", "r", ""),
    "fp8": ("E4M3_OPERAND", "k32.f32.e4m3.e4m3", "f", ", 1, 1"),
}


class KernelSet:
    """The kernels of one plan. Launches that need the same source share one cubin."""

    def __init__(self, architecture: Architecture, dtype: str) -> None:
        self.architecture = architecture
        self.dtype = dtype
        self.sources: dict[str, str] = {}

    def launch(
        self,
        header: str,
        config: Constants,
        grid: Sequence[Extent | int],
        threads: int,
        arguments: Sequence[str],
        shared_bytes: int = 0,
        *,
        preamble: Sequence[str] = (),
        blocks_per_sm: int | None = None,
        cluster: int = 1,
        tensor_maps: Mapping[str, TmaDescriptor] | None = None,
    ) -> Launch:
        """A launch of the template that `header` is named for: `GemmMma` in gemm/gemm_mma.cuh, say.

        `preamble` is C++ that the config needs, and `blocks_per_sm` is how many blocks the registers must fit.
        """
        assert shared_bytes <= self.architecture.shared_bytes, (header, config)
        function, tensor_maps = Path(header).stem, dict(tensor_maps or {})
        bounds = f"{threads}, {blocks_per_sm}" if blocks_per_sm else str(threads)
        lines = [
            f"#define BFLOAT16 {int(self.dtype == 'bfloat16')}",
            include(header),
            *preamble,
            "struct Config {",
            *(f"  {_member(name, value)}" for name, value in {**config, "SHARED_BYTES": shared_bytes}.items()),
            "};",
            _entry_point(function, bounds, arguments, tensor_maps),
        ]
        source = "\n".join(lines)
        cubin = f"{function}-{hashlib.sha256(source.encode()).hexdigest()[:12]}.cubin"
        self.sources[cubin] = source
        extents = tuple(Extent(extent) if isinstance(extent, int) else extent for extent in grid)
        pdl = self.architecture.has_dependent_launch
        return Launch(cubin, function, extents, threads, tuple(arguments), shared_bytes, cluster, pdl, tensor_maps)

    def build(self, progress: Callable[[float], None] = lambda share: None) -> dict[str, bytes]:
        cubins: dict[str, bytes] = {}
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            targets = itertools.repeat(self.architecture.compiler_target)
            binaries = pool.map(nvrtc.compile_source, self.sources.values(), targets)
            for name, binary in zip(self.sources, binaries, strict=True):
                cubins[name] = binary.content
                progress(len(cubins) / len(self.sources))
        finally:
            pool.shutdown(cancel_futures=True)  # `progress` may raise, to abandon the build
        return cubins


def include(header: str) -> str:
    return f'#include "{header}"'


def define_wgmma(columns: int, dtype: str) -> str:
    """The definition of one size of `wgmma`, which ptx_hopper.cuh explains."""
    operand, form, register, options = _WGMMA_FORMS[dtype]
    count = columns // 2
    *sums, a0, a1, a2, a3, descriptor, adds, transposes = (f"%{index}" for index in range(count + 7))
    operands = f"{{{', '.join(sums)}}}, {{{a0}, {a1}, {a2}, {a3}}}, {descriptor}, {adds}"
    instruction = f"m64n{columns}{form} {operands}{options.format(transposes=transposes)};"
    accumulators = ", ".join(f'"+{register}"(c[{i // 4}][{i % 4}])' for i in range(count))
    return f'DEFINE_WGMMA({operand}, {columns}, "{instruction}", {accumulators})'


def _member(name: str, value: Constant) -> str:
    match value:
        case CppType():
            return f"using {name} = {value};"
        case tuple():
            table = f"static const float table[] = {{{', '.join(f'{item!r}f' for item in value)}}};"
            return f"static INLINE float {name}(int i) {{ {table} return table[i]; }}"
        case float():
            value = f"{value!r}f"
        case bool():
            value = str(value).lower()
    return f"static constexpr auto {name} = {value};"


def _entry_point(function: str, bounds: str, arguments: Sequence[str], tensor_maps: Container[str]) -> str:
    parameters, values = [], []
    for index, argument in enumerate(arguments):
        kind = "int" if argument in _INTEGER_ARGUMENTS else "void*"
        kind = "const __grid_constant__ TensorMap" if argument in tensor_maps else kind
        parameters.append(f"{kind} a{index}")
        values.append(f"Address{{a{index}}}" if kind == "void*" else f"a{index}")
    template = function.title().replace("_", "")
    return (
        f'extern "C" __global__ void __launch_bounds__({bounds}) {function}({", ".join(parameters)}) {{\n'
        f"  {template}<Config>::run({', '.join(values)});\n"
        "}\n"
    )
