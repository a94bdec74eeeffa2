"""Runs a vision tower, through any target's session."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lmkiln.artifacts.image_inputs import Pixels, tower_inputs
from lmkiln.artifacts.images import VisionConfig
from lmkiln.artifacts.plans import FEATURES
from lmkiln.runtime.sessions.base import Session

# At native resolution, images share a run up to this many squares, when each is padded to the largest. More would
# keep a GPU no busier, and padding takes a slower kernel of attention.
_PACKED_SQUARES = 1024


class Encoder:
    def __init__(self, session: Session, config: VisionConfig) -> None:
        self.session, self.config = session, config
        self.device = session.device

    def encode(self, tiles: Sequence[Pixels]) -> Tensor:
        """The features [tokens, width] of any number of tiles, end to end, on the device. It may return early."""
        return torch.cat([self._run(run) for run in self._runs(tiles)])

    def tokens_of(self, tile: Pixels) -> int:
        return self.config.tokens_of(*tile.shape[:2])

    def _runs(self, tiles: Sequence[Pixels]) -> Iterator[list[Pixels]]:
        plan, run = self.session.plan, list[Pixels]()
        most_tokens = self.config.tokens_per_tile * min(plan.max_tiles, _PACKED_SQUARES)
        for tile in tiles:
            padded = (len(run) + 1) * max(map(self.tokens_of, [*run, tile]))
            if run and (padded > most_tokens or len(run) == plan.max_images):
                yield run
                run = []
            run.append(tile)
        yield run

    def _run(self, tiles: Sequence[Pixels]) -> Tensor:
        inputs = {name: x for name, x in tower_inputs(tiles, self.config).items() if name in self.session.plan.inputs}
        for name, x in inputs.items():
            x = x.to(self.session.dtype) if x.is_floating_point() else x
            inputs[name] = x.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else x
        return self.session.run(inputs, sum(map(self.tokens_of, tiles)))[FEATURES]
