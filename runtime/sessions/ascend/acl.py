"""pyACL with every status checked. Its handles and pointers are ints."""

import contextlib
import functools
import operator
import weakref
from typing import Any

from lmkiln.errors import CheckError, UsageError

_ALREADY_INITIALISED = 100002
_OUT_OF_MEMORY = (200000, 207001, 245000)  # from ACL, its runtime and its graph engine


class Acl:
    """The `acl` module, wrapped so that a failed call raises."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def call(self, function: str, *arguments: Any) -> Any:
        """For a function that gives a status, alone or after its results. Returns the first result."""
        given = self.get(function, *arguments)
        *results, status = given if isinstance(given, tuple) else (given,)
        self.check(function, status)
        return results[0] if results else None

    def create(self, function: str, *arguments: Any) -> int:
        """For a function that gives a handle, or nothing if it fails."""
        if not (handle := self.get(function, *arguments)):
            raise self._failure(f"acl.{function} gave no handle")
        return int(handle)

    def get(self, function: str, *arguments: Any) -> Any:
        """For a function that has no status."""
        return operator.attrgetter(function)(self.module)(*arguments)

    def check(self, function: str, status: int) -> None:
        if status in _OUT_OF_MEMORY:
            raise UsageError(f"The NPU has too little free memory (acl.{function} gave status {status}).")
        if status:
            raise self._failure(f"acl.{function} failed with status {status}")

    def _failure(self, what: str) -> CheckError:
        return CheckError(f"{what}. {self.module.get_recent_err_msg() or 'The log in ~/ascend/log may say why.'}")


@functools.cache
def open_context(module: Any, device: int) -> int:
    """One for each NPU, which lasts until the process ends: resetting a device would end its other engines too."""
    acl, at_exit = Acl(module), _initialise(module)
    count = acl.call("rt.get_device_count")
    if device >= count:
        raise UsageError(f"A rank needs NPU {device}, but CANN sees only {count}. Use a lower --tp.")
    acl.call("rt.set_device", device)
    at_exit.callback(acl.call, "rt.reset_device", device)
    context: int = acl.call("rt.create_context", device)
    at_exit.callback(acl.call, "rt.destroy_context", context)
    return context


@functools.cache
def _initialise(module: Any) -> contextlib.ExitStack:
    """A process may do this once. If another library has, finalising is that library's to do."""
    acl, at_exit = Acl(module), contextlib.ExitStack()
    if (status := acl.get("init")) != _ALREADY_INITIALISED:
        acl.check("init", status)
        at_exit.callback(acl.call, "finalize")
    weakref.finalize(module, at_exit.close)  # these run last first, so after that of any engine left open
    return at_exit
