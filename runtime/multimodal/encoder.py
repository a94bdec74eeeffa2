"""The interface of whatever runs a vision tower."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lmkiln.artifacts.images import VISION_FILE, VisionConfig
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import DTYPES, PLAN_FILE
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.vision import TowerPlan, tower_path
from lmkiln.runtime.executors.base import lay_out


class Encoder(ABC):
    """Each target's is made from an artifact and the entry of the decoder's plan."""

    def __init__(self, artifact: Artifact, entry: PlanEntry, device: torch.device) -> None:
        self.artifact = artifact
        self.key = entry.key
        self.config = artifact.record(VisionConfig, VISION_FILE)
        self.plan = artifact.record(TowerPlan, tower_path(entry.key, PLAN_FILE))
        self.device = device
        self.dtype = DTYPES[entry.key.dtype]

    @abstractmethod
    def run(self, pixels: Tensor) -> Tensor:
        """The features of up to `plan.max_tiles` tiles. Both are on the device, and it may return early."""

    def after_probes(self) -> None:  # noqa: B027 - most encoders have nothing to do
        """Called once it has run, and has been found right."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever dropping the encoder would not."""

    def encode(self, pixels: Tensor) -> Tensor:
        """[tiles, tokens_per_tile, width] on the device, for any number of tiles."""
        batches = pixels.to(self.device, non_blocking=True).split(self.plan.max_tiles)
        return torch.cat([self.run(batch) for batch in batches]).unflatten(0, (len(pixels), -1))

    def read(self, file: str) -> bytes:
        return self.artifact.read(tower_path(self.key, file))

    def load_weights(self, device: torch.device) -> dict[str, Tensor]:
        return dict(lay_out(self.plan.weights, self.artifact.tensor, self.dtype, device))

    def blank_features(self, tiles: int) -> Tensor:
        return torch.empty(tiles * self.config.tokens_per_tile, self.config.width, dtype=self.dtype, device=self.device)
