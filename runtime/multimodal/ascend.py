"""Runs an `ascend` plan's tower on the first NPU."""

import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import PROGRAM_FILE
from lmkiln.artifacts.programs.ascend import ENCODE, AscendProgram
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.vision import PIXELS, tower_path
from lmkiln.runtime.executors.ascend.runner import Runner
from lmkiln.runtime.executors.base import lay_out
from lmkiln.runtime.multimodal.encoder import Encoder


class AscendEncoder(Encoder):
    def __init__(self, artifact: Artifact, entry: PlanEntry) -> None:
        super().__init__(artifact, entry, torch.device("cpu"))
        self._runner = runner = Runner(artifact.record(AscendProgram, tower_path(self.key, PROGRAM_FILE)), device=0)
        with runner.closing_on_failure():
            runner.load_models(artifact, self.key, tower_path)
            runner.load_weights(lay_out(self.plan.weights, artifact.tensor, self.dtype, self.device))

    def run(self, pixels: Tensor) -> Tensor:
        rows = len(pixels) * self.config.tokens_per_tile
        return self._runner.run(ENCODE, {PIXELS: pixels}, {"image_tokens": rows}, rows)

    def close(self) -> None:
        self._runner.close()
