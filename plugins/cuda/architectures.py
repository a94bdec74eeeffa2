"""The NVIDIA architectures that the kernels are built for."""

import ctypes
import re
from dataclasses import dataclass
from typing import Any

import torch

from lmkiln.errors import UsageError

_KIB = 1024


@dataclass(frozen=True)
class Architecture:
    """A compute capability, with the figures that choose its kernels' configs."""

    number: int  # ten times the compute capability
    cards: str
    shared_bytes: int  # the most that one block may ask for
    processors: int  # on a typical card; it shapes the grids, and any card runs them correctly

    @property
    def name(self) -> str:
        return f"sm_{self.number}"

    @property
    def has_bfloat16(self) -> bool:
        return self.number >= 80

    @property
    def has_fp8(self) -> bool:
        return self.number >= 89

    @property
    def is_volta(self) -> bool:
        """Its tensor cores take four times the registers for their sums; `volta.cuh` says why."""
        return self.number == 70

    @property
    def has_dependent_launch(self) -> bool:
        return self.number >= 90

    @property
    def has_wgmma(self) -> bool:
        return self.number == 90

    @property
    def compiler_target(self) -> str:
        return f"{self.name}a" if self.has_wgmma else self.name


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(70, "V100", 96 * _KIB, 80),
        Architecture(75, "T4, RTX 20", 64 * _KIB, 40),
        Architecture(80, "A100, A30", 163 * _KIB, 108),
        Architecture(86, "A10, A40, RTX 30", 99 * _KIB, 72),
        Architecture(89, "L4, L40, RTX 40", 99 * _KIB, 128),
        Architecture(90, "H100, H200", 227 * _KIB, 132),
        Architecture(100, "B200", 227 * _KIB, 148),
        Architecture(120, "RTX 50", 99 * _KIB, 170),
    )
}


@dataclass(frozen=True)
class Gpu:
    """A card in this machine."""

    name: str
    number: int
    shared_bytes: int

    @property
    def arch(self) -> str:
        return f"sm_{self.number}"

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"

    def runs(self, architecture: Architecture) -> bool:
        """Whether it runs that architecture's cubins: the same generation, no older, and with enough shared memory."""
        same_generation = self.number // 10 == architecture.number // 10
        return same_generation and self.number >= architecture.number and self.shared_bytes >= architecture.shared_bytes


def local_gpu() -> Gpu | None:
    """torch's current device, if it has one."""
    if not torch.cuda.is_available():
        return None
    card: Any = torch.cuda.get_device_properties()
    return Gpu(card.name, 10 * card.major + card.minor, card.shared_memory_per_block_optin)


def local_architecture() -> Architecture:
    gpu = local_gpu()
    for architecture in reversed(ARCHITECTURES.values()):
        if gpu and gpu.runs(architecture):
            return architecture
    raise UsageError(f"lmkiln has no kernels for {gpu}, only for {', '.join(ARCHITECTURES)}. Use --target onnx.")


def is_local(arch: str | None) -> bool:
    return local_gpu() is not None and local_architecture().name == arch


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver runs, if there is a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def torch_unsupported_reason() -> str | None:
    """Why torch cannot compute on this machine's GPU, if it cannot."""
    if (gpu := local_gpu()) is not None:
        return None if _torch_has_code_for(gpu) else f"torch {torch.__version__} has no code for {gpu}. {_advice(gpu)}"
    if not torch.version.cuda:
        return "it needs an NVIDIA GPU, and this torch is CPU-only"
    if (driver := driver_version()) and driver[0] < int(torch.version.cuda.split(".")[0]):
        needs = f"torch {torch.__version__} needs a CUDA {torch.version.cuda} driver"
        return f"{needs}, and this one is for {driver[0]}.{driver[1]}. Update it, or install torch's cu126 build"
    return "it needs an NVIDIA GPU, and none is visible"


def gpu_unsupported_reason(arch: str | None, exactly: bool = False, nvrtc: str | None = None) -> str | None:
    """Why machine code for `arch`, from that version of NVRTC, cannot run here, if it cannot."""
    gpu = local_gpu()
    if gpu and (arch not in ARCHITECTURES or not gpu.runs(ARCHITECTURES[arch]) or (exactly and arch != gpu.arch)):
        return f"it was built for {arch}, and this GPU is {gpu}"
    if gpu and nvrtc and (driver := driver_version()) and driver[0] < int(nvrtc.split(".")[0]):
        built = f"NVRTC {nvrtc} built its kernels, and this driver is for CUDA {driver[0]}.{driver[1]}"
        return f"{built}. Update the driver, or compile with lmkiln's `cuda` extra, which brings NVRTC 12.9"
    return torch_unsupported_reason()


def _torch_has_code_for(gpu: Gpu) -> bool:
    """Whether torch was built for the card, as machine code (sm_86) or as PTX that later cards compile (compute_90)."""
    listed = [
        (kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    fits = (number <= gpu.number and (kind == "compute" or number // 10 == gpu.number // 10) for kind, number in listed)
    return not listed or any(fits)


def _advice(gpu: Gpu) -> str:
    return f"Install torch's {'cu126' if gpu.number < 100 else 'cu130'} build"
