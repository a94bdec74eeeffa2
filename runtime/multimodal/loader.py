"""Loads what a vision-language model has beside its decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lmkiln.artifacts.images import VISION_FILE, VisionConfig
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.multimodal.encoder import Encoder
from lmkiln.runtime.multimodal.feature_cache import FeatureCache
from lmkiln.runtime.multimodal.images import ImageReader, chosen_tiling
from lmkiln.runtime.multimodal.probes import replay_vision_probes
from lmkiln.runtime.multimodal.prompts import ImagePrompter
from lmkiln.runtime.registry import open_session
from lmkiln.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Vision:
    prompter: ImagePrompter | None  # for the requests' threads; without a tokenizer, the tower can only be timed
    features: FeatureCache  # for the loop's

    def check(self, executor: Executor, entry: PlanEntry) -> None:
        replay_vision_probes(self.features.encoder, executor, entry.probe_tolerance)
        self.features.encoder.session.after_probes()

    def close(self) -> None:
        self.features.encoder.session.close()


def load_vision(
    artifact: Artifact, entry: PlanEntry, tokenizer: Tokenizer | None, hosts: Sequence[str], limits: Limits
) -> Vision:
    config, files = artifact.record(VisionConfig, VISION_FILE), PlanFiles(artifact, entry, tower=True)
    config = replace(config, tiling=chosen_tiling(config.tiling, limits.tiles, limits.pixels, files.plan.max_tiles))
    prompter = ImagePrompter(config, tokenizer, ImageReader(config.tiling, hosts)) if tokenizer else None
    return Vision(prompter, FeatureCache(Encoder(open_session(files), config)))
