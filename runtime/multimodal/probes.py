"""Replays a tower's probes on the real device, and checks that features do reach the decoder."""

import safetensors.torch
import torch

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
    # A GPU also takes its largest batch, which shows now whether the memory is enough. On a CPU that would take long.
    for count in (1, tower.max_tiles if encoder.device.type == "cuda" else len(probes.pixels)):
        order = torch.arange(1, count + 1) % len(probes.pixels)
        errors = row_errors(sketch(encoder.encode(probes.pixels[order])), probes.expected[order])
        _require(encoder, Deviation.of(errors), tower.probe_tolerance, f"the features of {count} tiles are")

    ids = probes.token_ids.tolist()
    pages, replaced = range(pages_for(len(ids), executor.plan.page_size)), slice(1, -1)
    expected = sketch(executor.forward(Batch([SeqSlice(ids, 0, pages, len(ids))])))
    ids[replaced] = ids[:1] * len(ids[replaced])
    spliced = SeqSlice(ids, 0, pages, len(ids), images=[(replaced.start, probes.embeddings[replaced])])
    errors = row_errors(sketch(executor.forward(Batch([spliced]))), expected)
    _require(encoder, Deviation.of(errors), decoder_tolerance, "the logits that follow features are")


def _require(encoder: Encoder, seen: Deviation, allowed: Deviation, what: str) -> None:
    if seen.worst > allowed.worst or seen.median > allowed.median:
        raise CheckError(
            f"The plan {encoder.session.key} failed its vision probes on {encoder.device}: {what} off by {seen}, where "
            f"{allowed} is allowed. It would give wrong answers, so it was not started."
        )
