"""All that launching needs of a real device: a few driver calls, each with its status checked, and CUDA graphs."""

import contextlib
import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from lmkiln.artifacts.programs.cuda import Launch
from lmkiln.errors import CheckError, MissingExtraError
from lmkiln.plugins.cuda import architectures

_DEPENDENT_LAUNCH_DRIVER = (12, 3)  # the first whose graphs have an edge for it


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise MissingExtraError("cuda-bindings", "cuda") from error
    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status != 0:
        raise CheckError(f"The CUDA driver failed in {name}: {status.name}.")
    return results[0] if results else None


class Kernel:
    """A cubin's kernel, loaded on torch's current device."""

    def __init__(self, cubin: bytes, launch: Launch) -> None:
        torch.cuda.current_stream().query()  # makes the device's primary context current on this thread
        module = _call("cuModuleLoadData", cubin)
        weakref.finalize(self, _unloadable[current_device()].append, module)
        self._function = _call("cuModuleGetFunction", module, launch.function.encode())
        attribute = _api().CUfunction_attribute
        self._set(attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes)
        # Kernels share an SM only while they agree on how its memory is divided between cache and shared.
        self._set(attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        self._config = _configuration(launch)

    def launch(self, grid: tuple[int, ...], parameters: "ctypes.Array[ctypes.c_void_p]", stream: int) -> None:
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.hStream = stream
        _call("cuLaunchKernelEx", config, self._function, ctypes.addressof(parameters), 0)

    def _set(self, attribute: Any, value: int) -> None:
        _call("cuFuncSetAttribute", self._function, attribute, value)


# The collector may run in the middle of a graph capture, where unloading a module is illegal.
_unloadable: dict[torch.device, list[Any]] = defaultdict(list)


def unload_unused_kernels() -> None:
    """Those of the current device, since a module is unloaded from the current context."""
    modules = _unloadable[current_device()]
    while modules:
        _call("cuModuleUnload", modules.pop())


def _configuration(launch: Launch) -> Any:
    api = _api()
    attributes = []
    # Without this attribute a kernel starts when the last has ended, and its own wait returns at once.
    if launch.dependent and (architectures.driver_version() or (0, 0)) >= _DEPENDENT_LAUNCH_DRIVER:
        attributes.append(api.CUlaunchAttribute())
        attributes[-1].id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if launch.cluster > 1:
        attributes.append(api.CUlaunchAttribute())
        attributes[-1].id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster = attributes[-1].value.clusterDim
        cluster.x, cluster.y, cluster.z = 1, 1, launch.cluster
    config = api.CUlaunchConfig()
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, rows: int, columns: int, box_rows: int) -> "ctypes.Array[ctypes.c_char]":
    api = _api()
    encoded = _call(
        "cuTensorMapEncodeTiled",
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [api.cuuint64_t(columns), api.cuuint64_t(rows)],
        [api.cuuint64_t(2 * columns)],
        [api.cuuint32_t(64), api.cuuint32_t(box_rows)],
        [api.cuuint32_t(1), api.cuuint32_t(1)],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return (ctypes.c_char * 128).from_buffer_copy(ctypes.string_at(encoded.getPtr(), 128))


def clear(address: int, size: int, stream: int) -> None:
    _call("cuMemsetD8Async", address, 0, size, stream)


def processor_count() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU the current one for a block. CUDA keeps that for each thread, and a new thread starts on GPU 0."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def current_stream() -> int:
    return torch.cuda.current_stream().cuda_stream


@contextlib.contextmanager
def named_stream() -> Iterator[int]:
    """A stream other than the default one, whose work falls in order with the current stream's."""
    current = torch.cuda.current_stream()
    if current.cuda_stream:
        yield current.cuda_stream
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(current)
    yield stream.cuda_stream
    current.wait_stream(stream)


class GraphRecorder:
    """Captures CUDA graphs that share their temporary memory, and so must not run at the same time."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], torch.Tensor], keep_result: bool = True) -> Callable[[], torch.Tensor]:
        """Runs `work` once, so that libraries set themselves up, then captures it. Returns what replays it.

        Without `keep_result`, the result is temporary memory too, and lasts until any of these graphs next runs.
        """
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        if not keep_result and result.numel():
            result = _unowned(result)

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor that does not keep torch's allocator from handing its memory out again."""
    assert tensor.is_contiguous()
    interface = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "|u1", "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return memory.view(tensor.dtype).view(tensor.shape)
