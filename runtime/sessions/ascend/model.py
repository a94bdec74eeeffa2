"""A loaded model, and the datasets that bind its ports to memory."""

import contextlib
import math
from collections.abc import Mapping, Sequence

from lmkiln.artifacts.programs.ascend import TYPE_CODES, AscendCall, Port
from lmkiln.errors import CheckError
from lmkiln.runtime.sessions.ascend.acl import Acl
from lmkiln.runtime.sessions.ascend.memory import Buffer, Memory

_ND = 2  # the format of a plain row-major array

Sizes = Mapping[str, int]


def dimensions(port: Port, sizes: Sizes) -> list[int]:
    return [size if isinstance(size, int) else sizes[size] for size in port.shape]


def elements(port: Port, sizes: Sizes) -> int:
    return math.prod(dimensions(port, sizes))


def load(acl: Acl, content: bytes, call: AscendCall, cleanup: contextlib.ExitStack) -> int:
    """Returns the model's id. Ports are bound by position, so it makes sure that atc has left them as they were."""
    model: int = acl.call("mdl.load_from_mem", acl.create("util.bytes_to_ptr", content), len(content))
    cleanup.callback(_unload, acl, model, content)
    description = acl.create("mdl.create_desc")
    try:
        acl.call("mdl.get_desc", description, model)
        found = tuple(acl.get(f"mdl.get_num_{side}", description) for side in ("inputs", "outputs"))
    finally:
        acl.call("mdl.destroy_desc", description)
    if found != (len(call.inputs), len(call.outputs)):
        raise CheckError(
            f"The model built from {call.routine} has {found[0]} inputs and {found[1]} outputs, where its graph has "
            f"{len(call.inputs)} and {len(call.outputs)}. This release of CANN cannot run the plan."
        )
    return model


def _unload(acl: Acl, model: int, content: bytes) -> None:
    """`content` is here to be kept alive, since the model may point into it."""
    acl.call("mdl.unload", model)


class Dataset:
    """The inputs of one call, or its outputs. Weights are bound once, and the rest when they move or change shape."""

    def __init__(self, acl: Acl, memory: Memory, ports: Sequence[Port], cleanup: contextlib.ExitStack) -> None:
        self._acl = acl
        self._memory = memory
        self._cleanup = cleanup
        self._unsettled = list(enumerate(ports))
        self._slots: list[int] = []
        self._descriptions: dict[int, int] = {}
        self._bound: dict[int, tuple[Buffer, list[int]]] = {}
        self._handle = acl.create("mdl.create_dataset")
        cleanup.callback(acl.call, "mdl.destroy_dataset", self._handle)
        cleanup.callback(self._forget_shapes)

    def bind(self, sizes: Sizes) -> int:
        """Returns the dataset's handle."""
        for index, port in self._unsettled:
            state = (self._memory[port.buffer], dimensions(port, sizes))
            if self._bound.get(index) != state:
                self._point(index, state[0])
                self._describe(index, port.dtype, state[1])
                self._bound[index] = state
        self._unsettled = [item for item in self._unsettled if any(isinstance(size, str) for size in item[1].shape)]
        return self._handle

    def _point(self, index: int, buffer: Buffer) -> None:
        if index < len(self._slots):
            self._acl.call("update_data_buffer", self._slots[index], *buffer)
            return
        slot = self._acl.create("create_data_buffer", *buffer)
        self._cleanup.callback(self._acl.call, "destroy_data_buffer", slot)
        self._acl.call("mdl.add_dataset_buffer", self._handle, slot)
        self._slots.append(slot)

    def _describe(self, index: int, dtype: str, shape: list[int]) -> None:
        new = self._acl.create("create_tensor_desc", TYPE_CODES[dtype], shape, _ND)
        old, self._descriptions[index] = self._descriptions.get(index), new
        try:
            self._acl.call("mdl.set_dataset_tensor_desc", self._handle, new, index)
        finally:
            if old is not None:
                self._acl.get("destroy_tensor_desc", old)

    def _forget_shapes(self) -> None:
        for description in self._descriptions.values():
            self._acl.get("destroy_tensor_desc", description)
