"""A deserialised TensorRT engine and its execution contexts, whose memory comes from torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import ENGINE_FILE
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.tensorrt.library import Library
from lmkiln.plugins.tensorrt.plugin import plugins_of
from lmkiln.runtime.sessions.base import NamedTensors


class LoadedEngine:
    """One plan's engine, on the current GPU."""

    def __init__(self, library: Library, files: PlanFiles, device: torch.device) -> None:
        self.key, self.device = files.key, device
        self._library = library
        self._plugins = plugins_of(library) if files.key.plugins else None
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(files.read(ENGINE_FILE))
        self.require(self._engine is not None, f"load the plan {self.key}")
        self._contexts = library.contexts(self._engine, files.artifact.manifest.files[files.path(ENGINE_FILE)].sha256)
        self._shared: NamedTensors = {}

    def new_context(self, for_capture: bool, profile: int = 0) -> "Context":
        context = self._contexts.create(for_capture)
        self.require(context is not None, f"prepare the plan {self.key}")
        if profile:
            with driver.named_stream() as stream:
                self.require(context.set_optimization_profile_async(profile, stream), f"select profile {profile}")
        return (CapturedContext if for_capture else Context)(self, context)

    def smallest_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._engine.get_tensor_profile_shape(name, 0)[0])

    def share(self, name: str, blank: Tensor) -> Tensor:
        """Memory like `blank`: an earlier graph's of that name, if it is large enough. No two graphs run at once."""
        if name not in self._shared or len(self._shared[name]) < len(blank):
            self._shared[name] = blank
        return self._shared[name][: len(blank)]

    def save_cache(self) -> None:
        self._contexts.save_cache()

    def require(self, succeeded: bool, what: str) -> None:
        if self._plugins:
            self._plugins.raise_failure()
        if not succeeded:
            raise self._library.failure(what)


class Context:
    """An execution context for runs of any shape in its profile. Each run takes the activation memory that it needs."""

    def __init__(self, engine: LoadedEngine, context: Any) -> None:
        self._engine, self._context = engine, context

    def set_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        for name, shape in shapes.items():
            if tuple(self._context.get_tensor_shape(name)) != shape:
                self._engine.require(self._context.set_input_shape(name, shape), f"take {name} as {list(shape)}")

    def bind(self, inputs: NamedTensors, outputs: NamedTensors) -> None:
        self.set_shapes({name: tensor.shape for name, tensor in inputs.items()})
        for name, tensor in (inputs | outputs).items():
            self._engine.require(self._context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")

    def activation_bytes(self) -> int:
        """For the shapes that are set."""
        return int(self._context.update_device_memory_size_for_shapes())

    def run(self, inputs: NamedTensors, blanks: NamedTensors) -> NamedTensors:
        """The outputs, shaped like `blanks`. They are filled in the order of torch's current stream."""
        self.bind(inputs, blanks)
        activations = self._blank_activations()
        self._context.set_device_memory(activations.data_ptr(), len(activations))
        self._enqueue()
        return blanks

    def _blank_activations(self) -> Tensor:
        return torch.empty(self.activation_bytes(), dtype=torch.uint8, device=self._engine.device)

    def _enqueue(self) -> None:
        with driver.named_stream() as stream:  # on the default stream, TensorRT would wait for the device
            succeeded = self._context.execute_async_v3(stream)
        self._engine.require(succeeded, f"run the plan {self._engine.key}")


class CapturedContext(Context):
    """The context of one CUDA graph, which needs it to live.

    TensorRT defers the work of a change of shapes or memory to the next enqueue, and that work cannot be captured. So
    the first run, which is a rehearsal, settles them for good, and the captured one only enqueues.
    """

    _outputs: NamedTensors | None = None

    def run(self, inputs: NamedTensors, blanks: NamedTensors) -> NamedTensors:
        if self._outputs is None:
            self._outputs = {name: self._engine.share(name, blank) for name, blank in blanks.items()}
            self.bind(inputs, self._outputs)
            self._activations = self._engine.share("activations", self._blank_activations())
            self._context.set_device_memory(self._activations.data_ptr(), len(self._activations))
        self._enqueue()
        return self._outputs
