"""Runs a `cuda` plan: a list of calls to our kernels, to torch ops such as cuBLAS, and to the other ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import ALL_GATHER, ALL_REDUCE, HIDDEN_STATES
from lmkiln.artifacts.programs.cuda import Call
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.cuda.architectures import gpu_unsupported_reason
from lmkiln.plugins.cuda.launcher import Launcher
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.plugins.ops.torch_ops import TORCH_OPS
from lmkiln.runtime.sessions.base import KernelSession, NamedTensors


class CudaSession(KernelSession):
    """A `cuda` plan's weights and kernels, on the current GPU."""

    def __init__(self, files: PlanFiles, group: Communicator | None = None) -> None:
        super().__init__(files, group)
        program = files.cuda_program()
        self._calls = program.calls
        self._last_reader = {name: call for call in program.calls for name in call.inputs}
        # A pool's first call writes it. Any later one is of a layer that shares it, and only reads.
        first_calls = {name: index for index, call in reversed([*enumerate(program.calls)]) for name in call.inputs}
        self._last_cache_write = max((first_calls[pool] for pool in (*self.plan.caches, *self.plan.states)), default=-1)
        self._launchers = {name: Launcher(routine, files.read) for name, routine in program.routines.items()}
        self._resident = dict(self.load_weights(self.device))
        workspace_bytes = max((routine.workspace_bytes for routine in program.routines.values()), default=0)
        self._workspace = torch.zeros(-(-workspace_bytes // self.dtype.itemsize), dtype=self.dtype, device=self.device)

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        return gpu_unsupported_reason(entry.key.arch, nvrtc=entry.built_with.get("nvrtc"))

    def attach_state(self, pools: NamedTensors) -> None:
        self._resident |= pools

    @property
    def padded_sequences(self) -> int:
        return self.plan.max_sequences + 1

    def run(self, inputs: NamedTensors, rows: int) -> NamedTensors:
        if (
            not rows and HIDDEN_STATES not in self.plan.outputs
        ):  # stopping at the last cache write spares the last layer's MLP and the head
            self._run_calls(self._calls[: self._last_cache_write + 1], inputs)
            return self.blank_outputs(0)
        values = self._run_calls(self._calls, inputs)
        return {name: values[name] for name in self.plan.outputs}

    def run_part(self, inputs: NamedTensors, outputs: Sequence[str]) -> list[Tensor]:
        values = self._run_calls([call for call in self._calls if outputs[0] in call.outputs], inputs)
        return [values[name] for name in outputs]

    def _run_calls(self, calls: Sequence[Call], inputs: NamedTensors) -> NamedTensors:
        values, stream = self._resident | inputs, driver.current_stream()
        for call in calls:
            outputs = self._call(call, [values[name] for name in call.inputs], stream)
            values.update(zip(call.outputs, outputs, strict=True))
            for name in call.inputs:  # frees activations for torch's allocator to hand out again
                if self._last_reader[name] is call and name not in self.plan.outputs:
                    values.pop(name, None)
        return values

    def _call(self, call: Call, inputs: list[Tensor], stream: int) -> Sequence[Tensor]:
        if launcher := self._launchers.get(call.routine):
            inputs[0] = inputs[0].contiguous()  # torch's split gives views
            return launcher.call(inputs, self._workspace, stream)
        if self.group and call.routine == ALL_REDUCE:
            return [self.group.all_reduce(inputs[0])]
        if self.group and call.routine == ALL_GATHER:
            return [self.group.all_gather(inputs[0], call.widths)]
        result = TORCH_OPS[call.routine](*inputs, **call.attributes)
        return result if isinstance(result, tuple) else [result.to(self.dtype)]
