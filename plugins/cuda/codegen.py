"""Specialises kernels to a model's shapes, and builds them all at once."""

import hashlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lmkiln.artifacts.programs.cuda import Extent, Launch
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.architectures import Architecture

Constant = bool | int | float | tuple[float, ...]


class KernelSet:
    """The kernels of one plan. Launches that need the same source share one cubin."""

    def __init__(self, architecture: Architecture, dtype: str) -> None:
        self.architecture = architecture
        self.dtype = dtype
        self.sources: dict[str, str] = {}

    def launch(
        self,
        file: str,
        constants: Mapping[str, Constant],
        grid: Sequence[Extent | int],
        threads: int,
        arguments: Sequence[str],
        shared_bytes: int = 0,
        macros: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Launch:
        """A launch of the kernel that `file` is named for."""
        assert shared_bytes <= self.architecture.shared_bytes, (file, constants)
        definitions = {"BFLOAT16": str(int(self.dtype == "bfloat16")), **(macros or {})}
        lines = [f"#define {name} {body}" for name, body in definitions.items()]
        lines += [_declare(name, value) for name, value in {**constants, "SHARED_BYTES": shared_bytes}.items()]
        source = "\n".join([*lines, f'#include "{file}"', ""])
        function = Path(file).stem
        cubin = f"{function}-{hashlib.sha256(source.encode()).hexdigest()[:12]}.cubin"
        self.sources[cubin] = source
        extents = tuple(Extent(extent) if isinstance(extent, int) else extent for extent in grid)
        dependent = self.architecture.has_dependent_launch
        return Launch(cubin, function, extents, threads, tuple(arguments), shared_bytes, dependent=dependent, **options)

    def build(self, progress: Callable[[float], None] = lambda share: None) -> dict[str, bytes]:
        cubins: dict[str, bytes] = {}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            targets = itertools.repeat(self.architecture.compiler_target)
            binaries = pool.map(nvrtc.compile_source, self.sources.values(), targets)
            for name, binary in zip(self.sources, binaries, strict=True):
                cubins[name] = binary.content
                progress(len(cubins) / len(self.sources))
        return cubins


def wgmma_macros(columns: int, dtype: str) -> dict[str, str]:
    """For ptx_hopper.cuh. The instruction names every accumulator, and C++ cannot loop inside an `asm` statement."""
    count = columns // 2
    *sums, a0, a1, a2, a3, descriptor, adds, as_it_lies = (f"%{index}" for index in range(count + 7))
    operands = f"{{{', '.join(sums)}}}, {{{a0}, {a1}, {a2}, {a3}}}, {descriptor}, {adds}"
    if dtype == "int8":
        instruction, register = f"m64n{columns}k32.s32.s8.s8 {operands}", "r"
    else:
        scalar = "bf16" if dtype == "bfloat16" else "f16"
        instruction, register = f"m64n{columns}k16.f32.{scalar}.{scalar} {operands}, 1, 1, {as_it_lies}", "f"
    return {
        "WGMMA_INSTRUCTION": f'"{instruction};"',
        "WGMMA_ACCUMULATORS(c)": ", ".join(f'"+{register}"(c[{i // 4}][{i % 4}])' for i in range(count)),
    }


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, tuple):
        return f"__device__ const float {name}[] = {{{', '.join(f'{item!r}f' for item in value)}}};"
    literal = f"{value!r}f" if isinstance(value, float) else str(value).lower()
    return f"constexpr {type(value).__name__} {name} = {literal};"
