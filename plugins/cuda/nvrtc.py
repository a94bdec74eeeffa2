"""Compiles CUDA C++ with NVRTC, which needs neither a GPU nor a toolkit.

NVRTC 12 is preferred: its cubins load on CUDA 12 and 13 drivers alike. It is opened directly, because `cuda-bindings`
would open the version that torch was built with.
"""

import ctypes
import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from lmkiln.errors import CheckError, MissingExtraError
from lmkiln.plugins import kernels

_LIBRARIES = ("cuda_nvrtc/lib/libnvrtc.so.12", "cu13/lib/libnvrtc.so.13")  # within NVIDIA's `nvidia` package
_OPTIONS = ("--std=c++17", "-default-device", "--ptxas-options=-v", "--diag-suppress=177")  # 177: an unused constant


@dataclass(frozen=True)
class Binary:
    content: bytes
    log: str  # holds the assembler's report of registers and spills


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.lru_cache(maxsize=1024)
def compile_source(source: str, target: str) -> Binary:
    """A cubin for a target such as `sm_86`, or PTX for one such as `compute_86`."""
    nvrtc, program = _library(), ctypes.c_void_p()
    files = kernel_files()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernel.cu", len(files), _strings(*files.values()), _strings(*files)
    )
    try:
        options = _strings(f"--gpu-architecture={target}", *_OPTIONS)
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise CheckError(f"NVRTC {version()} could not build a kernel for {target}:\n{log}")
        return Binary(_fetch(program, "CUBIN" if target.startswith("sm_") else "PTX"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def kernel_files() -> dict[str, str]:
    """The source of every header, by the path that includes it."""
    root = Path(kernels.__file__).parent
    return {str(path.relative_to(root)): path.read_text("utf-8") for path in sorted(root.glob("*/*.cuh"))}


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    for path in (Path(root, name) for name in _LIBRARIES for root in roots):
        if path.exists():
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC looks for it by name alone
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    raise MissingExtraError("NVRTC", "cuda")


def _strings(*texts: str) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(program: ctypes.c_void_p, product: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{product}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{product}")(program, buffer)
    return buffer.raw
