"""Runs a `cuda` plan: a list of calls to our kernels, to cuBLAS and to the other ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import ALL_GATHER, ALL_REDUCE, LOGITS, PROGRAM_FILE
from lmkiln.artifacts.programs.cuda import CUBLAS_LINEAR, ROWS, Call, Program
from lmkiln.artifacts.reader import Artifact
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.cuda.architectures import gpu_unsupported_reason
from lmkiln.plugins.cuda.launcher import Launcher
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.runtime.executors.base import Limits
from lmkiln.runtime.executors.cuda_graphs import Forward, GraphedExecutor


class CudaExecutor(GraphedExecutor):
    def __init__(self, artifact: Artifact, entry: PlanEntry, limits: Limits, group: Communicator | None = None) -> None:
        super().__init__(artifact, entry, limits, group)
        program = self.record(Program, PROGRAM_FILE)
        launchers = {name: Launcher(routine, self.read) for name, routine in program.routines.items()}
        resident = self.load_weights(self.device)
        resident |= self.allocate_pools()
        self._run = _Interpreter(program, launchers, resident, self.dtype, self.device, group)

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        return gpu_unsupported_reason(entry.key.arch, nvrtc=entry.built_with.get("nvrtc"))

    def launcher(self, for_capture: bool) -> Forward:
        return self._run


class _Interpreter:
    def __init__(
        self,
        program: Program,
        launchers: dict[str, Launcher],
        resident: dict[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        group: Communicator | None,
    ) -> None:
        self._group = group
        self._calls = program.calls
        self._launchers = launchers
        self._resident = resident
        workspace_bytes = max(routine.workspace_bytes for routine in program.routines.values())
        self._workspace = torch.zeros(-(-workspace_bytes // dtype.itemsize), dtype=dtype, device=device)
        self._last_reader = {name: call for call in program.calls for name in call.inputs}

    def __call__(self, step: dict[str, Tensor]) -> Tensor:
        values, stream = self._resident | step, driver.current_stream()
        for call in self._calls:
            outputs = self._call(call, [values[name] for name in call.inputs], stream)
            values.update(zip(call.outputs, outputs, strict=True))
            for name in call.inputs:  # frees activations for torch's allocator to hand out again
                if self._last_reader[name] is call:
                    values.pop(name, None)
        return values[LOGITS]

    def _call(self, call: Call, inputs: list[Tensor], stream: int) -> list[Tensor]:
        if call.routine == CUBLAS_LINEAR:
            return [F.linear(*inputs)]
        if self._group and call.routine == ALL_REDUCE:
            return [self._group.all_reduce(inputs[0])]
        if self._group and call.routine == ALL_GATHER:
            return [self._group.all_gather(inputs[0], call.widths)]
        launcher = self._launchers[call.routine]
        sizes = launcher.sizes([x.shape for x in inputs])
        outputs = [self._workspace.new_empty(sizes[ROWS], width) for width in launcher.routine.outputs.values()]
        launcher.run([x.data_ptr() for x in (*inputs, *outputs)], sizes, self._workspace.data_ptr(), stream)
        return outputs
