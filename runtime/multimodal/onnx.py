"""Runs an `onnx` plan's tower in ONNX Runtime."""

import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import ONNX_FILE
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.vision import FEATURES, PIXELS
from lmkiln.runtime.executors.onnx import onnx_device, open_session, run_session
from lmkiln.runtime.multimodal.encoder import Encoder


class OnnxEncoder(Encoder):
    def __init__(self, artifact: Artifact, entry: PlanEntry) -> None:
        super().__init__(artifact, entry, onnx_device())
        self._session = open_session(self.read(ONNX_FILE), self.load_weights(torch.device("cpu")), self.device)

    def run(self, pixels: Tensor) -> Tensor:
        features = self.blank_features(len(pixels))
        run_session(self._session, {PIXELS: pixels}, {FEATURES: features}, self.device)
        return features
