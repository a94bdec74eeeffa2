"""Runs a `tensorrt` plan, with or without plugins, on either of NVIDIA's packages."""

import functools
from typing import Any

import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.reader import Artifact
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.cuda.architectures import gpu_unsupported_reason
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.plugins.tensorrt.collectives import RANKS
from lmkiln.plugins.tensorrt.kernels import LoadedKernels
from lmkiln.plugins.tensorrt.library import PACKAGES, Library, load_library
from lmkiln.plugins.tensorrt.plugin import plugins_of
from lmkiln.plugins.tensorrt.spec import KernelIndex
from lmkiln.runtime.executors.base import Limits
from lmkiln.runtime.executors.cuda_graphs import Forward, GraphedExecutor
from lmkiln.runtime.executors.standard import StandardExecutor


class Session:
    """A deserialised engine."""

    def __init__(
        self, artifact: Artifact, key: plans.PlanKey, path: str, device: torch.device, library: Library
    ) -> None:
        self._library = library
        self._key, self._device = key, device
        self._plugins = plugins_of(library) if key.plugins else None
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(artifact.read(path))
        self._require(self._engine is not None, f"load the plan {self._key}")
        self.contexts = library.contexts(self._engine, artifact.manifest.files[path].sha256)

    def new_context(self, for_capture: bool) -> Any:
        context = self.contexts.create(for_capture)
        self._require(context is not None, f"prepare the plan {self._key}")
        return context

    def bind(self, context: Any, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        for name, tensor in inputs.items():
            if tuple(context.get_tensor_shape(name)) != tensor.shape:
                self._require(context.set_input_shape(name, tensor.shape), f"take {name} as {list(tensor.shape)}")
        for name, tensor in (inputs | outputs).items():
            self._require(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")

    def enqueue(self, context: Any) -> None:
        """In the order of torch's current stream."""
        activations = torch.empty(
            context.update_device_memory_size_for_shapes(), dtype=torch.uint8, device=self._device
        )
        context.set_device_memory(activations.data_ptr(), len(activations))
        with driver.named_stream() as stream:  # on the default stream, TensorRT would wait for the device
            succeeded = context.execute_async_v3(stream)
        self._require(succeeded, f"run the plan {self._key}")

    def _require(self, succeeded: bool, what: str) -> None:
        if self._plugins:
            self._plugins.raise_failure()
        if not succeeded:
            raise self._library.failure(what)


class PluginExecutor(GraphedExecutor):
    def __init__(self, artifact: Artifact, entry: PlanEntry, limits: Limits, group: Communicator | None = None) -> None:
        super().__init__(artifact, entry, limits, group)
        library = builder_of(entry)
        index = self.record(KernelIndex, plans.KERNELS_FILE)
        loaded = plugins_of(library).kernels
        self._kernels = loaded.get(index.name) or loaded.setdefault(
            index.name, LoadedKernels(index.routines, self.read)
        )
        self._session = Session(artifact, self.key, self.path(plans.ENGINE_FILE), self.device, library)
        self._weights = self.load_weights(self.device)
        self._pools = self.allocate_pools()
        self._any_shape = self._new_launcher(for_capture=False)
        self._held: list[Forward] = []  # a captured graph needs its context to live

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        return _unsupported_reason(entry)

    def launcher(self, for_capture: bool) -> Forward:
        if not for_capture:
            return self._any_shape
        self._held.append(self._new_launcher(for_capture))  # a context must not change shape once it is captured
        return self._held[-1]

    def after_probes(self) -> None:
        self._session.contexts.save_cache()

    def _new_launcher(self, for_capture: bool) -> Forward:
        context = self._session.new_context(for_capture)
        in_place = {name + plans.IN_PLACE: pool for name, pool in self._pools.items()}
        self._session.bind(context, self._weights | self._pools, in_place)
        blank = functools.partial(torch.empty, dtype=self.dtype, device=self.device)
        session, group, vocabulary = self._session, self.group, self.artifact.manifest.dimensions.vocabulary

        def launch(step: dict[str, Tensor]) -> Tensor:
            logits = blank(len(step[plans.LOGIT_ROWS]), vocabulary)
            session.bind(context, step, {plans.LOGITS: logits})
            if group:
                RANKS.set(group)
            session.enqueue(context)
            return logits

        return launch


class PluginFreeExecutor(StandardExecutor):
    def __init__(self, artifact: Artifact, entry: PlanEntry, limits: Limits, group: Communicator | None = None) -> None:
        super().__init__(artifact, entry, limits, driver.current_device(), group)
        self._session = Session(artifact, self.key, self.path(plans.ENGINE_FILE), self.device, builder_of(entry))
        self._context = self._session.new_context(for_capture=False)
        self.pools = self.allocate_pools()

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        return _unsupported_reason(entry)

    def execute(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        self._session.bind(self._context, inputs, outputs)
        self._session.enqueue(self._context)

    def after_probes(self) -> None:
        self._session.contexts.save_cache()


def _package_of(entry: PlanEntry) -> str:
    [package] = entry.built_with.keys() & PACKAGES.keys()
    return package


def builder_of(entry: PlanEntry) -> Library:
    library = load_library(_package_of(entry))
    assert library is not None
    return library


def _unsupported_reason(entry: PlanEntry) -> str | None:
    """An engine runs only on its own architecture, under the version that built it."""
    if reason := gpu_unsupported_reason(entry.key.arch, exactly=True, nvrtc=entry.built_with.get("nvrtc")):
        return reason
    package = _package_of(entry)
    library, needed = load_library(package), entry.built_with[package]
    if library is None or library.version != needed:
        return f"it needs {package} {needed}, and this machine has {library or 'none'}"
    return None
