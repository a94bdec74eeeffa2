"""Which executor runs which kind of plan."""

import importlib
from typing import Any

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.reader import Artifact
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.runtime.executors.base import Executor, Limits

# In order of preference. Each module is imported only when a plan needs it.
EXECUTORS = {
    "cuda": "cuda.CudaExecutor",
    "tensorrt": "tensorrt.PluginExecutor",
    "tensorrt-noplugins": "tensorrt.PluginFreeExecutor",
    "ascend": "ascend.executor.AscendExecutor",
    "onnx": "onnx.OnnxExecutor",
}


def unsupported_reason(entry: PlanEntry) -> str | None:
    """Why this machine cannot run that plan, if it cannot."""
    return _class_of(entry).unsupported_reason(entry) if entry.key.kind in EXECUTORS else "it needs a newer lmkiln"


def open_executor(artifact: Artifact, entry: PlanEntry, limits: Limits, group: Communicator | None) -> Executor:
    executor: Executor = _class_of(entry)(artifact, entry, limits, group)
    return executor


def _class_of(entry: PlanEntry) -> Any:
    module, _, name = EXECUTORS[entry.key.kind].rpartition(".")
    return getattr(importlib.import_module(f"lmkiln.runtime.executors.{module}"), name)
