"""Runs a `tensorrt` plan, with or without plugins, on either of NVIDIA's packages."""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import HIDDEN_STATES, IN_PLACE, KERNELS_FILE, PAGE_TABLE, TOKEN_IDS
from lmkiln.errors import CheckError
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.cuda.architectures import gpu_unsupported_reason
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.plugins.tensorrt.collectives import RANKS
from lmkiln.plugins.tensorrt.kernels import LoadedKernels
from lmkiln.plugins.tensorrt.library import PACKAGES, Library, load_library
from lmkiln.plugins.tensorrt.plugin import plugins_of
from lmkiln.plugins.tensorrt.spec import KernelIndex
from lmkiln.runtime.sessions.base import KernelSession, NamedTensors, Run, Session
from lmkiln.runtime.sessions.tensorrt_engine import Context, LoadedEngine


class PluginSession(KernelSession):
    """An engine whose weights are inputs, and whose quantised linears and attention are our plugins."""

    def __init__(self, files: PlanFiles, group: Communicator | None = None) -> None:
        super().__init__(files, group)
        if files.holds(KERNELS_FILE):
            self._index = index = files.record(KernelIndex, KERNELS_FILE)
            loaded = plugins_of(_builder_of(files.entry)).kernels
            self._kernels = cast(LoadedKernels, loaded.setdefault(index.name, LoadedKernels()))
            self._kernels.load(index.routines, files.read)
        self._engine = LoadedEngine(_builder_of(files.entry), files, self.device)
        self._resident = dict(self.load_weights(self.device))  # a context holds only their addresses
        self._in_place: NamedTensors = {}
        self._captured: list[Context] = []

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        return _unsupported_reason(entry)

    def attach_state(self, pools: NamedTensors) -> None:
        self._resident |= pools
        pools = {name: pools[name] for name in (*self.plan.caches, *self.plan.states)}  # adapters' are only read
        self._in_place = {name + IN_PLACE: pool for name, pool in pools.items()}
        self._refuse_copies_of(pools)

    def run(self, inputs: NamedTensors, rows: int) -> NamedTensors:
        return self._run_on(self._any_shape, inputs, rows)

    def run_part(self, inputs: NamedTensors, outputs: Sequence[str]) -> list[Tensor]:
        """An engine runs only whole, so this launches the plugin's kernels itself, on the engine's own weights."""
        [part] = (part for part in self._index.parts if part.outputs == tuple(outputs))
        routine, values = self._index.routines[part.routine], self._resident | inputs
        workspace = torch.zeros(routine.workspace_bytes // self.dtype.itemsize, dtype=self.dtype, device=self.device)
        operands = [values[name] for name in part.inputs]
        return self._kernels.launcher(routine).call(operands, workspace, driver.current_stream())

    def for_capture(self) -> Run:
        self._captured.append(self._new_context(for_capture=True))
        return functools.partial(self._run_on, self._captured[-1])

    def after_probes(self) -> None:
        self._engine.save_cache()

    @functools.cached_property
    def _any_shape(self) -> Context:
        return self._new_context(for_capture=False)

    def _new_context(self, for_capture: bool) -> Context:
        context = self._engine.new_context(for_capture)
        context.bind(self._resident, self._in_place)
        return context

    def _run_on(self, context: Context, inputs: NamedTensors, rows: int) -> NamedTensors:
        if self.group:
            RANKS.set(self.group)
        outputs = context.run(inputs, self.blank_outputs(max(rows, 1), inputs))  # an engine takes no empty tensor
        return {name: output if name == HIDDEN_STATES else output[:rows] for name, output in outputs.items()}

    def _refuse_copies_of(self, pools: NamedTensors) -> None:
        """An engine that copies a pool shows it in its activation memory. Each step would move the whole cache."""
        context = self._any_shape
        context.set_shapes({name: self._engine.smallest_shape(name) for name in (*self.plan.inputs, *pools)})
        with_one_page = context.activation_bytes()
        context.bind(pools, {})
        growth = context.activation_bytes() - with_one_page
        if growth >= min(pool[1:].nbytes for pool in pools.values()) // 2:
            raise CheckError(
                f"The engine of {self.key} copies its KV cache at every step: its activation memory grows by "
                f"{growth / 1e6:.1f} MB with the cache. Compile it again with this lmkiln, or use --target cuda."
            )


class PluginFreeSession(Session):
    """An engine of standard layers, with the weights inside. A run goes to the first profile that takes it.

    No run is captured as a CUDA graph: TensorRT-RTX 1.6 cannot run such an engine if it was built for capture.
    """

    def __init__(self, files: PlanFiles, group: Communicator | None = None) -> None:
        super().__init__(files, driver.current_device(), group)
        self._engine = LoadedEngine(_builder_of(files.entry), files, self.device)
        self._contexts = [self._engine.new_context(False, profile) for profile in range(len(self.plan.profiles) or 1)]

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        return _unsupported_reason(entry)

    def run(self, inputs: NamedTensors, rows: int) -> NamedTensors:
        blanks = self.blank_outputs(rows) | self.blank_new_rows(inputs)
        return self._contexts[self._profile_of(inputs)].run(inputs, blanks)

    def after_probes(self) -> None:
        self._engine.save_cache()

    def _profile_of(self, inputs: NamedTensors) -> int:
        if not self.plan.profiles:
            return 0
        sequences, width = inputs[PAGE_TABLE].shape
        queries, history = len(inputs[TOKEN_IDS]) // sequences, width * self.plan.page_size
        return [profile.most_sequences(queries, history) >= sequences for profile in self.plan.profiles].index(True)


def _package_of(entry: PlanEntry) -> str:
    [package] = entry.built_with.keys() & PACKAGES.keys()
    return package


def _builder_of(entry: PlanEntry) -> Library:
    library = load_library(_package_of(entry))
    assert library is not None
    return library


def _unsupported_reason(entry: PlanEntry) -> str | None:
    """Why an engine cannot run here. It needs its own architecture, and the version that built it."""
    if reason := gpu_unsupported_reason(entry.key.arch, exactly=True, nvrtc=entry.built_with.get("nvrtc")):
        return reason
    package = _package_of(entry)
    library, needed = load_library(package), entry.built_with[package]
    if library is None or library.version != needed:
        return f"it needs {package} {needed}, and this machine has {library or 'none'}"
    return library.driver_refusal()
