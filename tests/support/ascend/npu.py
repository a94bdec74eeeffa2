"""The state behind the stand-in for pyACL: an NPU's memory, and every handle that has been given out."""

import functools
import itertools
import threading
from collections import Counter

import torch

INVALID_PARAMETER, REPEATED_INITIALISATION, OUT_OF_MEMORY, INTERNAL_ERROR = 100000, 100002, 207001, 500000


class Refusal(Exception):
    def __init__(self, message, status=INVALID_PARAMETER):
        super().__init__(message)
        self.status = status


def require(condition, message):
    if not condition:
        raise Refusal(message)


class Npu:
    def __init__(self):
        self.thread = threading.local()
        self.initialised = False
        self._things = {}
        self._handles = itertools.count(1 << 60, 1 << 40)  # no host memory lies there, so touching one crashes
        self.reset()

    def reset(self):
        """Puts back what a test may change."""
        self.chip, self.devices, self.capacity = "Ascend910B4", 4, 48 << 20
        self.calls, self.failing, self.message = Counter(), None, None  # `failing` is a function and which call of it

    def new(self, kind, thing=None):
        self._things[handle := next(self._handles)] = (kind, thing)
        return handle

    def find(self, kind, handle):
        require(type(handle) is int and self._things.get(handle, [None])[0] == kind, f"{handle} is no live {kind}")
        return self._things[handle][1]

    def delete(self, kind, handle):
        self.find(kind, handle)
        return self._things.pop(handle)[1]

    def live(self):
        return Counter(kind for kind, _ in self._things.values())

    def current_device(self):
        return self.find("context", getattr(self.thread, "context", None))

    def free_bytes(self):
        return self.capacity - sum(len(thing) for kind, thing in self._things.values() if kind == "memory")

    def allocate(self, size):
        require(size > 0, "malloc takes a size above 0")
        if size > self.free_bytes():
            raise Refusal("there is too little memory", OUT_OF_MEMORY)
        return self.new("memory", torch.full([size], 255, dtype=torch.uint8))  # NaN in every float type

    def span(self, pointer, size):
        memory = self.find("memory", pointer)
        require(size <= len(memory), f"{size} bytes overrun a buffer of {len(memory)}")
        return memory[:size]

    def function(self, results=0, status=True, needs_context=True):
        """pyACL raises nothing. It gives a status after any results, or a null handle, and keeps a message."""

        def decorate(body):
            @functools.wraps(body)
            def call(*arguments):  # it takes no keywords either
                self.calls[body.__name__] += 1
                try:
                    if self.failing == (body.__name__, self.calls[body.__name__]):
                        raise Refusal("a fault was injected", INTERNAL_ERROR)
                    if needs_context:
                        self.current_device()
                    given, code = body(*arguments), 0
                except Refusal as refusal:
                    given, code = (0,) * results if results > 1 else 0, refusal.status
                    self.message = f"{body.__name__}: {refusal}"
                if not status:
                    return given
                return (*given, code) if results > 1 else (given, code) if results else code

            return call

        return decorate
