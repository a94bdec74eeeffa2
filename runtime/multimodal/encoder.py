"""Runs a vision tower, through any target's session."""

import torch
from torch import Tensor

from lmkiln.artifacts.images import VISION_FILE, VisionConfig
from lmkiln.artifacts.plans import FEATURES, PIXELS
from lmkiln.runtime.sessions.base import Session


class Encoder:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.device = session.device
        self.config = session.files.artifact.record(VisionConfig, VISION_FILE)

    def encode(self, pixels: Tensor) -> Tensor:
        """The features [tiles, tokens_per_tile, width] of any number of tiles, on the device. It may return early."""
        batches = pixels.to(self.device, non_blocking=True).split(self.session.plan.max_tiles)
        outputs = (self.session.run({PIXELS: tiles}, len(tiles) * self.config.tokens_per_tile) for tiles in batches)
        return torch.cat([output[FEATURES] for output in outputs]).unflatten(0, (len(pixels), -1))
