"""Runs a program's routes on one NPU."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor

from lmkiln.artifacts.plans import DTYPES, PlanKey
from lmkiln.artifacts.programs.ascend import AscendCall, AscendProgram, piece_name
from lmkiln.artifacts.reader import Artifact
from lmkiln.plugins.ascend import atc, chips
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.runtime.executors.ascend import model
from lmkiln.runtime.executors.ascend.acl import Acl, open_context
from lmkiln.runtime.executors.ascend.hccl import Hccl
from lmkiln.runtime.executors.ascend.memory import Memory

Locate = Callable[[PlanKey, str], str]  # from a plan and one of its files to the name within the artifact

_OUTPUT_SLACK = 64  # bytes; kernels write in blocks of 32, and CANN asks for one block more


class Runner:
    """What it holds on the NPU is freed by `close`, or when it is dropped, or when the process ends."""

    def __init__(self, program: AscendProgram, device: int) -> None:
        module = chips.import_acl()
        self._program = program
        self._reads = {
            route: {port.buffer: port for call in calls for port in call.inputs}
            for route, calls in program.routes.items()
        }
        self._acl = Acl(module)
        self._context = open_context(module, device)
        self._cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, _release, self._acl, self._context, self._cleanup)
        self.memory = Memory(self._acl)
        self._cleanup.callback(self.memory.close)
        self._models: dict[str, int] = {}
        self._datasets: dict[tuple[str, int], list[model.Dataset]] = {}
        self._communicator: Hccl | None = None
        self._acl.call("rt.set_context", self._context)

    @contextlib.contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        """An exception's traceback would keep it alive, and the NPU full."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def load_models(self, artifact: Artifact, key: PlanKey, locate: Locate) -> None:
        """Takes each from the artifact if it is there for this chip and host, and otherwise has atc build it."""
        chip = chips.require_local_chip()
        calls = {call.routine: call for route in self._program.routes.values() for call in route}
        for graph in self._program.commands:
            stored = locate(dataclasses.replace(key, arch=chip), atc.model_file(graph))
            if stored in artifact.manifest.files:
                content = artifact.read(stored)
            else:
                content = atc.build(graph, artifact.read(locate(key, atc.graph_file(graph))), chip)
            self._models[graph] = model.load(self._acl, content, calls[graph], self._cleanup)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            if name in self._program.stacked:
                for index, piece in enumerate(weight):
                    self.memory.upload(piece_name(name, index), piece)
            else:
                self.memory.upload(name, weight)

    def connect(self, group: Communicator) -> None:
        self._communicator = Hccl(self._acl, group, self._cleanup)

    def run(self, route: str, inputs: Mapping[str, Tensor], sizes: Mapping[str, int], rows: int) -> Tensor:
        """The first `rows` of the route's result, on the host. `sizes` are those that no input shows."""
        self._acl.call("rt.set_context", self._context)  # it belongs to the thread, and any thread may take a step
        sizes = dict(sizes)
        for name, tensor in inputs.items():
            if port := self._reads[route].get(name):
                sizes |= {label: size for label, size in zip(port.shape, tensor.shape, strict=True) if label != size}
                self.memory.upload(name, tensor)
        for place, call in enumerate(self._program.routes[route]):
            for port in call.outputs:
                self.memory.reserve(
                    port.buffer, model.elements(port, sizes) * DTYPES[port.dtype].itemsize + _OUTPUT_SLACK
                )
            if call.routine in self._models:
                datasets = (dataset.bind(sizes) for dataset in self._datasets_of(route, place, call))
                self._acl.call("mdl.execute", self._models[call.routine], *datasets)
            else:
                self._exchange(call, sizes)
        [result] = call.outputs
        return self.memory.download(result.buffer, [rows, result.shape[1]], DTYPES[result.dtype])

    def _datasets_of(self, route: str, place: int, call: AscendCall) -> list[model.Dataset]:
        if (route, place) not in self._datasets:
            sides = (call.inputs, call.outputs)
            self._datasets[route, place] = [model.Dataset(self._acl, self.memory, x, self._cleanup) for x in sides]
        return self._datasets[route, place]

    def _exchange(self, call: AscendCall, sizes: Mapping[str, int]) -> None:
        assert self._communicator is not None
        [source], [destination] = call.inputs, call.outputs
        pointers = (self.memory[source.buffer].pointer, self.memory[destination.buffer].pointer)
        self._communicator.run(call.routine, *pointers, model.elements(source, sizes), source.dtype)


def _release(acl: Acl, context: int, cleanup: contextlib.ExitStack) -> None:
    with cleanup:
        acl.call("rt.set_context", context)
