"""Runs an `onnx` plan in ONNX Runtime: on the GPU where `onnxruntime-gpu` is installed, and otherwise on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import ONNX_FILE, TOKEN_IDS
from lmkiln.errors import UsageError
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.runtime.sessions.base import NamedTensors, Session
from lmkiln.runtime.sessions.onnx_segments import Segment, split_into_segments

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_NUMPY_TYPES = {
    torch.uint8: np.uint8,
    torch.int8: np.int8,
    torch.int32: np.int32,
    torch.float16: np.float16,
    torch.float32: np.float32,
}
_TO_USE_THE_CPU = "To run on the CPU, replace onnxruntime-gpu with onnxruntime."


class OnnxSession(Session):
    """An `onnx` plan, as one ONNX Runtime session for each of its segments."""

    def __init__(self, files: PlanFiles, group: Communicator | None = None) -> None:
        on_gpu = _has_cuda_provider()
        super().__init__(
            files, torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"), group
        )
        self._segmented = group is not None or bool(self.plan.mixtures)
        segments = split_into_segments(files.read(ONNX_FILE), self.plan.mixtures.values())
        self._segments = [(segment, self._open(segment)) for segment in segments]

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        if _has_cuda_provider() and not torch.cuda.is_available():
            return f"onnxruntime-gpu is installed, but torch sees no GPU to keep the cache on. {_TO_USE_THE_CPU}"
        return None

    def run(self, inputs: NamedTensors, rows: int) -> NamedTensors:
        outputs = self.blank_outputs(rows, inputs) | self.blank_new_rows(inputs)
        values, sizes = inputs | outputs, {"tokens": len(inputs.get(TOKEN_IDS, ())), "outputs": rows}
        for segment, session in self._segments:
            self._run_segment(segment, session, values, sizes)
            if self.group and (exchange := segment.exchange):
                part, widths = values.pop(exchange.source), exchange.widths
                values[exchange.result] = self.group.all_gather(part, widths) if widths else self.group.all_reduce(part)
            for name in segment.spent:
                del values[name]
        return {name: values[name] for name in outputs}

    def run_part(self, inputs: NamedTensors, outputs: Sequence[str]) -> list[Tensor]:
        [found] = (pair for pair in self._segments if outputs[0] in pair[0].outputs)
        values = dict(inputs)
        self._run_segment(*found, values, {"tokens": len(next(iter(inputs.values())))})
        return [values[name] for name in outputs]

    def _run_segment(self, segment: Segment, session: Any, values: NamedTensors, sizes: dict[str, int]) -> None:
        for name, (size, width, integer) in segment.activations.items():
            dtype = torch.int32 if integer else self.dtype
            values[name] = torch.empty(sizes[size], width, dtype=dtype, device=self.device)
        taken, given = ({name: values[name] for name in names} for names in (segment.inputs, segment.outputs))
        _run_model(session, taken, given, self.device, self._segmented)

    def _open(self, segment: Segment) -> Any:
        weights = dict(self.load_weights(torch.device("cpu"), filter(self.plan.weights.get, segment.weights)))
        threads = max(torch.get_num_threads() // self.sharers, 1)
        return _open_model(segment.model, weights, self.device, threads, self._segmented)


def _open_model(
    model: bytes, weights: dict[str, Tensor], device: torch.device, threads: int | None = None, segmented: bool = False
) -> Any:
    """A `segmented` session is one of many that run in turn, so it keeps no working memory between its runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.enable_cpu_mem_arena = not segmented
    options.enable_mem_pattern = False  # it would keep a pattern for every shape of step
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores between runs
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(weight.numpy()) for weight in weights.values()]
    options.add_external_initializers(list(weights), values)  # the session copies them

    wanted, settings = _CPU, {}
    if device.type == "cuda":
        wanted, settings = _CUDA, {"device_id": device.index, "use_tf32": 0}
    session = onnxruntime.InferenceSession(model, options, [(wanted, settings)], enable_fallback=0)
    if session.get_providers()[0] != wanted:
        raise UsageError(f"ONNX Runtime could not start {wanted}; its log says why. {_TO_USE_THE_CPU}")
    return session


def _run_model(
    session: Any, inputs: dict[str, Tensor], outputs: dict[str, Tensor], device: torch.device, segmented: bool = False
) -> None:
    binding, options = session.io_binding(), onnxruntime.RunOptions()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in tensors.items():
            bind(name, x.device.type, x.device.index or 0, _NUMPY_TYPES[x.dtype], x.shape, x.data_ptr())
    if device.type == "cuda":  # ONNX Runtime has a stream of its own, which it waits for before it returns
        torch.cuda.current_stream().synchronize()
        if segmented:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{device.index}")
    session.run_with_iobinding(binding, options)


def _has_cuda_provider() -> bool:
    return _CUDA in onnxruntime.get_available_providers()
