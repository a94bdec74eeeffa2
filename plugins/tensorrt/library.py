"""NVIDIA ships TensorRT as two packages with nearly one API. Their differences are all here."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from lmkiln.artifacts.cache import read_cached, write_cached
from lmkiln.errors import CheckError, MissingExtraError, UsageError
from lmkiln.plugins.cuda import architectures


class Library(ABC):
    """One of the two packages, behind the interface that the builder and the runtime use."""

    package: ClassVar[str]  # also the name of lmkiln's extra

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.version: str = trt.__version__
        self.errors: list[str] = []
        self.logger = _logger(trt, self.errors)

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.version.split(".")[:2])

    def failure(self, what: str) -> CheckError:
        """With the library's own words, which are then forgotten."""
        reasons, self.errors[:] = " ".join(dict.fromkeys(self.errors)), []
        return CheckError(f"{self} could not {what}: {reasons or 'it gave no reason.'}")

    def driver_refusal(self) -> str | None:
        """Why it cannot use this machine's driver, if it cannot. The plain package name brings a build for CUDA 13."""
        driver = architectures.driver_version()
        if driver is None or driver[0] >= 13 or not _is_installed(f"{self.package}-cu13-libs"):
            return None
        builds = " ".join(f"{self.package}{part}" for part in ("", "-cu13", "-cu13-bindings", "-cu13-libs"))
        return (
            f"{self} is a build for CUDA 13, and this driver is for CUDA {driver[0]}.{driver[1]}. Update the driver, "
            f"or run `pip uninstall {builds} && pip install {self.package}-cu12=={self.version}`"
        )

    @abstractmethod
    def refusal(self, arch: str, local_arch: str | None, plugins: bool) -> str | None:
        """Why it cannot build that engine on this machine, if it cannot."""

    @abstractmethod
    def building(self, config: Any, arch: str, plugins: bool) -> contextlib.AbstractContextManager[None]:
        """Aims a builder config at an architecture, for the length of a build."""

    def child_library_folder(self, scratch: Path) -> Path | None:
        """A folder that the builder's process needs on its library path."""
        return None

    @abstractmethod
    def contexts(self, engine: Any, cache_name: str) -> "Contexts": ...


class Contexts:
    """Makes an engine's execution contexts. The caller supplies their activation memory."""

    def __init__(self, library: Library, engine: Any) -> None:
        self._engine = engine
        self._user_managed = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def create(self, for_capture: bool) -> Any:
        return self._engine.create_execution_context(self._user_managed)

    def save_cache(self) -> None:
        """Keeps whatever was compiled for them, for the next start."""


class TensorRT(Library):
    """TensorRT 10 and 11 time their kernels while they build, so they build for the card in the machine."""

    package = "tensorrt"

    def refusal(self, arch: str, local_arch: str | None, plugins: bool) -> str | None:
        if self.release < (10, 16):  # earlier bindings garble a plugin's fields under NumPy 2
            return f"{self} is older than 10.16"
        if arch != local_arch:
            return f"{self} builds only for the GPU in this machine, which is {local_arch or 'missing'}"
        return self.driver_refusal()

    @contextlib.contextmanager
    def building(self, config: Any, arch: str, plugins: bool) -> Iterator[None]:
        name = f"tensorrt/{self.version}-{arch}.timings"
        config.set_timing_cache(config.create_timing_cache(read_cached(name)), ignore_mismatch=True)
        yield
        write_cached(name, bytes(config.get_timing_cache().serialize()))

    def contexts(self, engine: Any, cache_name: str) -> Contexts:
        return Contexts(self, engine)


class TensorRTRTX(Library):
    """TensorRT-RTX builds with no GPU, and finishes its kernels on the card when a context is made."""

    package = "tensorrt-rtx"
    # Ours -> its `ComputeCapability`.
    architectures: ClassVar = {f"sm_{number}": f"SM{number}" for number in (75, 80, 86, 89, 120)}

    def refusal(self, arch: str, local_arch: str | None, plugins: bool) -> str | None:
        if arch not in self.architectures:
            return f"{self} builds only for {', '.join(self.architectures)}"
        if plugins and self.release < (1, 7):
            return f"{self} takes no plugins, which need 1.7; --no-plugins does without"
        return None

    @contextlib.contextmanager
    def building(self, config: Any, arch: str, plugins: bool) -> Iterator[None]:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(getattr(self.trt.ComputeCapability, self.architectures[arch]), 0):
            raise self.failure(f"build for {arch}")
        if plugins:  # whose contexts are captured. In 1.6, an engine of standard layers with this flag cannot run
            config.set_flag(self.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        yield

    def child_library_folder(self, scratch: Path) -> Path | None:
        """Its ONNX parser aborts at the first plugin unless it can open a name that the wheel lacks."""
        spec = importlib.util.find_spec("tensorrt_rtx_libs")
        if spec is None or spec.origin is None:  # a system install has the name
            return None
        (scratch / "libtensorrt_rtx.so").symlink_to(Path(spec.origin).with_name("libtensorrt_rtx.so.1"))
        return scratch

    def contexts(self, engine: Any, cache_name: str) -> Contexts:
        return _JitContexts(self, engine, f"{self.package}/{cache_name}.kernels")


class _JitContexts(Contexts):
    def __init__(self, library: Library, engine: Any, cache_name: str) -> None:
        super().__init__(library, engine)
        self._cache_name = cache_name
        strategy = library.trt.DynamicShapesKernelSpecializationStrategy
        # A captured graph keeps the kernels that it first saw, so those must be the specialised ones.
        self._configs = {True: self._config(strategy.EAGER), False: self._config(strategy.LAZY)}
        self._cache = self._configs[True].create_runtime_cache()
        if saved := read_cached(cache_name):
            self._cache.deserialize(saved)  # it ignores one from another card, driver or version
        for config in self._configs.values():
            config.set_runtime_cache(self._cache)

    def create(self, for_capture: bool) -> Any:
        return self._engine.create_execution_context(self._configs[for_capture])

    def save_cache(self) -> None:
        write_cached(self._cache_name, bytes(self._cache.serialize()))

    def _config(self, strategy: Any) -> Any:
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._user_managed)
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        return config


PACKAGES: dict[str, type[Library]] = {kind.package: kind for kind in (TensorRT, TensorRTRTX)}


@functools.cache
def load_library(package: str) -> Library | None:
    """The library of that package, or None if it is not installed."""
    module = package.replace("-", "_")
    if importlib.util.find_spec(module) is None:
        return None
    try:
        return PACKAGES[package](importlib.import_module(module))
    except (ImportError, OSError) as error:
        raise UsageError(f"{package} is installed, but does not load: {error}.") from error


def library_for(arch: str, plugins: bool) -> Library:
    """The installed library that can build such an engine on this machine."""
    gpu = architectures.local_gpu()
    return library_that_builds(arch, gpu.arch if gpu else None, plugins)


def library_that_builds(arch: str, local_arch: str | None, plugins: bool) -> Library:
    refusals = []
    for library in filter(None, map(load_library, PACKAGES)):
        if (refusal := library.refusal(arch, local_arch, plugins)) is None:
            return library
        refusals.append(refusal)
    if arch not in TensorRTRTX.architectures:
        remedy = f"Install the `tensorrt` extra on a machine with an {arch} card, or use --target cuda."
    elif refusals:
        remedy = "The `tensorrt-rtx` extra builds it with no GPU."
    else:
        raise MissingExtraError("TensorRT", "tensorrt-rtx")
    raise UsageError(
        f"Cannot build an engine for {arch}: {'; '.join(refusals) or 'no TensorRT is installed'}. {remedy}"
    )


def _is_installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def _logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message.strip())

    return Logger()
