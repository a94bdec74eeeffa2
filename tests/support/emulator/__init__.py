"""Runs the real CUDA sources on a CPU, so that machines without a GPU test their indexing and synchronisation.

g++ builds each kernel against stand-ins for the PTX wrappers, and a fake driver launches it on host tensors.
Timing, memory ordering and the PTX itself are left to the GPU tests.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.plugins.cuda import architectures, driver, nvrtc
from tests.support import ROOT

AVAILABLE = platform.machine() == "x86_64" and shutil.which("g++") is not None

_HERE = Path(__file__).parent
_BUILDS = ROOT / "build" / "emulator"
_FLAGS = ["-std=c++20", "-mf16c", "-fno-strict-aliasing", "-fcf-protection=none", "-w", "-shared", "-fPIC"]
_FLAGS += ["-Wl,-Bsymbolic"]  # a kernel may have the name of a function in libc
_FLAGS += ["-fno-gnu-unique"]  # or all kernels would share the tables of the first `Config` that was loaded
# Building takes longer than running, so these make the build short.
_FLAGS += ["-Og", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fvisibility-inlines-hidden"]
_WEIGHTS = PlanFiles.weights
_FAULTS = [None, "deadlock", "shared memory overrun", "misaligned access"]


@functools.cache
def _include_folder():
    files = nvrtc.kernel_files() | {
        str(path.relative_to(_HERE)): path.read_text() for path in sorted(_HERE.rglob("*.*h"))
    }
    folder = _BUILDS / hashlib.sha256(repr((files, _FLAGS)).encode()).hexdigest()[:16]
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{name}.{os.getpid()}"  # other processes may be reading the same file
        partial.write_text(text)
        partial.rename(folder / name)
    return folder


@functools.cache
def _build(source, function):
    library = _include_folder() / f"{hashlib.sha256(source).hexdigest()[:16]}.so"
    if not library.exists():
        text = f"#define __device__\n{source.decode()}\nEXPORT_KERNEL({function})\n"
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *_FLAGS, "-I", library.parent, "-x", "c++", "-", "-o", partial]
        subprocess.run(command, input=text, text=True, check=True)
        partial.rename(library)
    return ctypes.CDLL(str(library))


class _Kernel:
    def __init__(self, cubin, launch):
        self.source, self.spec = cubin, launch

    def launch(self, grid, parameters, stream):
        spec = self.spec
        status = _build(self.source, spec.function).launch(
            *grid, spec.threads, spec.cluster, spec.shared_bytes, parameters
        )
        assert not status, f"{spec.function}: {_FAULTS[status]}"


class _GraphRecorder:
    def record(self, work, keep_result=True):
        return work


def install(monkeypatch, arch):
    """From here on, a "cubin" is its source, and the GPU is this CPU."""
    architecture = architectures.ARCHITECTURES[arch]
    gpu = architectures.Gpu("emulator", architecture.number, architecture.shared_bytes)
    monkeypatch.setattr(architectures, "local_gpu", lambda: gpu)
    header = f"#define __CUDA_ARCH__ {700 if architecture.is_volta else 890}\n"  # the others differ only in PTX
    monkeypatch.setattr(nvrtc, "compile_source", lambda source, target: nvrtc.Binary((header + source).encode(), ""))
    # A copy to a GPU aligns a weight, which in the mapped file may lie anywhere.
    monkeypatch.setattr(PlanFiles, "weights", lambda *given: map(torch.clone, _WEIGHTS(*given)))
    fakes = {
        "Kernel": _Kernel,
        "GraphRecorder": _GraphRecorder,
        "tensor_map": ctypes.c_long * 4,
        "clear": lambda address, size, stream: ctypes.memset(address, 0, size),
        "processor_count": lambda: 3,
        "current_device": lambda: torch.device("cpu"),
        "current_stream": lambda: 0,
        "named_stream": lambda: contextlib.nullcontext(0),
        "unload_unused_kernels": lambda: None,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(driver, name, fake)
