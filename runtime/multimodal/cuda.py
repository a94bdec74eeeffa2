"""Runs a `cuda` plan's tower: a list of calls to cuBLAS and to torch's fused kernels."""

from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import PROGRAM_FILE
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.vision import FEATURES, PIXELS, TowerProgram, tower_path
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.ops.torch_ops import FUNCTIONS
from lmkiln.runtime.multimodal.encoder import Encoder


class CudaEncoder(Encoder):
    def __init__(self, artifact: Artifact, entry: PlanEntry) -> None:
        super().__init__(artifact, entry, driver.current_device())
        self._calls = artifact.record(TowerProgram, tower_path(self.key, PROGRAM_FILE)).calls
        self._last_reader = {name: call for call in self._calls for name in call.inputs}
        self._weights = self.load_weights(self.device)

    def run(self, pixels: Tensor) -> Tensor:
        values = self._weights | {PIXELS: pixels}
        for call in self._calls:
            inputs = [values.pop(name) if self._last_reader[name] is call else values[name] for name in call.inputs]
            result = FUNCTIONS[call.function](*inputs, **call.attributes)
            outputs = result if isinstance(result, tuple) else (result.to(self.dtype),)
            values.update(zip(call.outputs, outputs, strict=True))
        return values[FEATURES]
