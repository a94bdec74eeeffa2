"""What the `AllReduce` and `AllGather` plugins enqueue: the runtime's own collectives, on TensorRT's stream."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from lmkiln.plugins.cuda import driver
from lmkiln.plugins.tensorrt.plugin import Enqueue
from lmkiln.plugins.tensorrt.spec import PluginSpec

_TYPES = {"HALF": torch.float16, "BF16": torch.bfloat16}


class Collectives(Protocol):
    def all_reduce(self, x: Tensor) -> Tensor: ...

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor: ...


# Those of the engine that this thread is running. Two loads of a plan share their kernels, but not their ranks.
RANKS: ContextVar[Collectives] = ContextVar("ranks")


def collective_enqueuer(spec: PluginSpec) -> Enqueue:
    dtype, [width] = _TYPES[spec.input_types[0]], spec.routine.outputs.values()

    def enqueue(shapes: Sequence[Sequence[int]], addresses: Sequence[int], workspace: int, stream: int) -> None:
        x, out = tensor_at(addresses[0], shapes[0], dtype), tensor_at(addresses[1], (shapes[0][0], width), dtype)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else None):
            # A plugin must leave its input as it was.
            out.copy_(RANKS.get().all_gather(x, spec.widths) if spec.widths else RANKS.get().all_reduce(out.copy_(x)))

    return enqueue


def tensor_at(address: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A view of memory that torch does not own."""
    device, size = driver.current_device(), math.prod(shape) * dtype.itemsize
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage).view(tuple(shape))
