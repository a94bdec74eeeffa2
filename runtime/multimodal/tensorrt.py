"""Runs a `tensorrt` plan's tower, which is an engine of standard layers."""

from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import ENGINE_FILE
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.vision import FEATURES, PIXELS, tower_path
from lmkiln.plugins.cuda import driver
from lmkiln.runtime.executors.tensorrt import Session, builder_of
from lmkiln.runtime.multimodal.encoder import Encoder


class TensorRTEncoder(Encoder):
    def __init__(self, artifact: Artifact, entry: PlanEntry) -> None:
        super().__init__(artifact, entry, driver.current_device())
        self._session = Session(artifact, self.key, tower_path(self.key, ENGINE_FILE), self.device, builder_of(entry))
        self._context = self._session.new_context(for_capture=False)
        self._weights = self.load_weights(self.device)  # the context holds only their addresses
        self._session.bind(self._context, self._weights, {})

    def run(self, pixels: Tensor) -> Tensor:
        features = self.blank_features(len(pixels))
        self._session.bind(self._context, {PIXELS: pixels}, {FEATURES: features})
        self._session.enqueue(self._context)
        return features

    def after_probes(self) -> None:
        self._session.contexts.save_cache()
