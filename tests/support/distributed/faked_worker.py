"""A rank with the stand-ins that the tests give rank 0."""

import os

import pytest

from lmkiln.plugins.tensorrt.library import load_library
from lmkiln.runtime.distributed import worker
from tests.support import emulator
from tests.support.tensorrt import walker

if __name__ == "__main__":
    if arch := os.environ.get("EMULATED_ARCH"):
        emulator.install(pytest.MonkeyPatch(), arch)
    if rtx := load_library("tensorrt-rtx"):
        walker.install(pytest.MonkeyPatch(), rtx)
    worker.main()
