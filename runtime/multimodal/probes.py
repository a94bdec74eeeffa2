"""Replays a tower's probes on the real device, and checks that features do reach the decoder."""

import math

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

from lmkiln.artifacts.image_inputs import probe_tiles
from lmkiln.artifacts.plans import pages_for
from lmkiln.artifacts.probes import TOWER_PROBES_FILE, Deviation, TowerProbes, row_errors, sketch
from lmkiln.errors import CheckError
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.multimodal.encoder import Encoder


def replay_vision_probes(encoder: Encoder, executor: Executor, decoder_tolerance: Deviation) -> None:
    probes, tower = (
        TowerProbes(**safetensors.torch.load(executor.artifact.read(TOWER_PROBES_FILE))),
        encoder.session.plan,
    )
    assert tower.probe_tolerance is not None
    tiling, on_gpu = encoder.config.tiling, encoder.device.type == "cuda"
    tiles = probe_tiles(probes.pixels, tiling)
    by_tile = probes.expected.flatten(0, -2).split([*map(encoder.tokens_of, tiles)])
    # A GPU also takes its largest run, which shows now whether the memory is enough. On a CPU that would take long.
    for count in (1, tower.max_tiles if on_gpu and not tiling.is_native else len(tiles)):
        order = [(1 + index) % len(tiles) for index in range(count)]
        features = encoder.encode([tiles[index] for index in order])
        errors = row_errors(sketch(features), torch.cat([by_tile[index] for index in order]))
        _require(encoder, Deviation.of(errors), tower.probe_tolerance, f"the features of {count} tiles are")
    if on_gpu and tiling.is_native:
        side = math.isqrt(tiling.max_pixels) // tiling.size * tiling.size
        encoder.encode([np.zeros((side, side, 3), np.uint8)])

    ids = probes.token_ids.tolist()
    pages, replaced = range(pages_for(len(ids), executor.plan.page_size)), slice(1, -1)
    expected = sketch(executor.forward(Batch([SeqSlice(ids, 0, pages, len(ids))])))
    ids[replaced] = ids[:1] * len(ids[replaced])
    features = F.pad(probes.embeddings[replaced], (0, encoder.config.width - probes.embeddings.shape[1]))
    spliced = SeqSlice(ids, 0, pages, len(ids), images=[(replaced.start, features)])
    errors = row_errors(sketch(executor.forward(Batch([spliced]))), expected)
    _require(encoder, Deviation.of(errors), decoder_tolerance, "the logits that follow features are")


def _require(encoder: Encoder, seen: Deviation, allowed: Deviation, what: str) -> None:
    if seen.worst > allowed.worst or seen.median > allowed.median:
        raise CheckError(
            f"The plan {encoder.session.key} failed its vision probes on {encoder.device}: {what} off by {seen}, where "
            f"{allowed} is allowed. It would give wrong answers, so it was not started."
        )
