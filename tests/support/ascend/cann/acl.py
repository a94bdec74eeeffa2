"""Stands in for pyACL, and holds its caller to that library's conventions. Models run in the tests' interpreter."""

import ctypes
import os
from types import SimpleNamespace

import torch

from tests.support.ascend.hccl import Hccl
from tests.support.ascend.interpreter import Interpreter
from tests.support.ascend.npu import REPEATED_INITIALISATION, Npu, Refusal, require
from tests.support.ascend.prototypes import GraphError, Huawei

npu = Npu()
_huawei = Huawei(os.environ["STAND_IN_WHEEL"])
_hccl = Hccl(os.environ["STAND_IN_HCCL"], npu)
_open_devices = {}
_on_host = {"needs_context": False}


def get_soc_name():
    return npu.chip


def get_recent_err_msg():
    message, npu.message = npu.message, None
    return message


@npu.function(**_on_host)
def init():
    if npu.initialised:
        raise Refusal("a process initialises once", REPEATED_INITIALISATION)
    npu.initialised = True


@npu.function(**_on_host)
def finalize():
    require(not npu.live(), f"these were never freed: {npu.live()}")
    npu.initialised = False


@npu.function(results=1, **_on_host)
def get_device_count():
    return npu.devices


@npu.function(**_on_host)
def set_device(index):
    require(npu.initialised and 0 <= index < npu.devices, "there is no such device")
    _open_devices[index] = npu.new("device")


@npu.function(**_on_host)
def reset_device(index):
    npu.delete("device", _open_devices.pop(index, None))


@npu.function(results=1, **_on_host)
def create_context(index):
    require(index in _open_devices, "the device has not been set")
    npu.thread.context = npu.new("context", index)
    return npu.thread.context


@npu.function(**_on_host)
def set_context(context):
    npu.find("context", context)
    npu.thread.context = context


@npu.function(results=1)
def create_stream():
    return npu.new("stream", [])


@npu.function()
def synchronize_stream_with_timeout(stream, milliseconds):
    require(type(milliseconds) is int, "the timeout is an int")
    queue = npu.find("stream", stream)
    try:
        while queue:
            queue.pop(0)()
    except (EOFError, OSError):
        raise Refusal("a peer has gone") from None


@npu.function(results=2)
def get_mem_info(kind):
    require(kind == 1, "an Atlas A2 has only HBM")
    return npu.free_bytes(), npu.capacity


@npu.function(results=1)
def malloc(size, policy):
    require(policy in (0, 1, 2), "there is no such policy")
    return npu.allocate(size)


@npu.function()
def memset(pointer, capacity, value, count):
    require(count <= capacity, "the count exceeds the capacity")
    npu.span(pointer, capacity)[:count] = value


@npu.function()
def memcpy(destination, capacity, source, count, kind):
    require(kind in (1, 2) and 0 < count <= capacity and source and destination, "a copy's arguments are wrong")
    if kind == 1:
        ctypes.memmove(npu.span(destination, capacity).data_ptr(), source, count)
    else:
        ctypes.memmove(destination, npu.span(source, count).data_ptr(), count)


@npu.function(results=1)
def load_from_mem(pointer, size):
    chip, _, graph = ctypes.string_at(pointer, size).partition(b"\n")
    require(chip == npu.chip.encode(), "this is no model for this chip")
    try:
        return npu.new("model", Interpreter(_huawei, graph))
    except GraphError as error:
        raise Refusal(str(error)) from None


@npu.function(**_on_host)
def get_desc(description, model):
    npu.find("model description", description).append(npu.find("model", model))


@npu.function(results=1, **_on_host)
def add_dataset_buffer(dataset, buffer):
    npu.find("data buffer", buffer)
    npu.find("dataset", dataset).append(SimpleNamespace(buffer=buffer, description=None))
    return dataset


@npu.function(**_on_host)
def update_data_buffer(buffer, pointer, size):
    npu.find("data buffer", buffer)[:] = pointer, size


@npu.function(results=1, **_on_host)
def set_dataset_tensor_desc(dataset, description, index):
    require(index < len(slots := npu.find("dataset", dataset)), "the dataset has no such buffer")
    slots[index].description = description
    return dataset


@npu.function()
def execute(model, inputs, outputs):
    model, inputs, outputs = npu.find("model", model), npu.find("dataset", inputs), npu.find("dataset", outputs)
    require((len(inputs), len(outputs)) == (len(model.inputs), len(model.outputs)), "a dataset has the wrong length")
    sources, targets = ([npu.find("data buffer", slot.buffer) for slot in side] for side in (inputs, outputs))
    pointers = [pointer for pointer, _ in sources + targets]
    require(len(set(pointers)) == len(pointers), "two ports share memory")
    shapes = (npu.find("tensor description", slot.description) for slot in inputs)
    try:
        results = model.run([(npu.span(*source), shape) for source, shape in zip(sources, shapes, strict=True)])
    except GraphError as error:
        raise Refusal(str(error)) from None
    for target, result in zip(targets, results, strict=True):
        require(result.nbytes <= target[1], "an output's buffer is too small")
        npu.span(*target)[: result.nbytes] = result.contiguous().flatten().view(torch.uint8)


def _maker(name, kind, make):
    def body(*arguments):
        return npu.new(kind, make(*arguments))

    body.__name__ = name
    return npu.function(status=False, **_on_host)(body)


def _destroyer(name, kind, **options):
    def body(handle):
        npu.delete(kind, handle)

    body.__name__ = name
    return npu.function(**options)(body)


create_data_buffer = _maker("create_data_buffer", "data buffer", lambda pointer, size: [pointer, size])
create_tensor_desc = _maker("create_tensor_desc", "tensor description", lambda dtype, shape, layout: list.copy(shape))
destroy_data_buffer = _destroyer("destroy_data_buffer", "data buffer", **_on_host)
destroy_tensor_desc = _destroyer("destroy_tensor_desc", "tensor description", status=False, **_on_host)
util = SimpleNamespace(bytes_to_ptr=lambda content: ctypes.cast(content, ctypes.c_void_p).value)
rt = SimpleNamespace(
    **{f.__name__: f for f in (get_device_count, set_device, reset_device, create_context, set_context)},
    **{f.__name__: f for f in (create_stream, synchronize_stream_with_timeout)},
    **{f.__name__: f for f in (get_mem_info, malloc, memset, memcpy)},
    destroy_context=_destroyer("destroy_context", "context", **_on_host),
    destroy_stream_force=_destroyer("destroy_stream_force", "stream"),
    free=_destroyer("free", "memory"),
)
mdl = SimpleNamespace(
    **{f.__name__: f for f in (load_from_mem, get_desc, add_dataset_buffer, set_dataset_tensor_desc, execute)},
    create_desc=_maker("create_desc", "model description", list),
    create_dataset=_maker("create_dataset", "dataset", list),
    destroy_desc=_destroyer("destroy_desc", "model description", **_on_host),
    destroy_dataset=_destroyer("destroy_dataset", "dataset", **_on_host),
    unload=_destroyer("unload", "model"),
    get_num_inputs=lambda description: len(npu.find("model description", description)[0].inputs),
    get_num_outputs=lambda description: len(npu.find("model description", description)[0].outputs),
)
