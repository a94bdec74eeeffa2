"""Loads what a vision-language model has beside its decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmkiln.artifacts.images import VISION_FILE, VisionConfig
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.multimodal.encoder import Encoder
from lmkiln.runtime.multimodal.feature_cache import FeatureCache
from lmkiln.runtime.multimodal.images import ImageReader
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
    artifact: Artifact, entry: PlanEntry, tokenizer: Tokenizer | None, hosts: Sequence[str], max_tiles: int | None
) -> Vision:
    config = artifact.record(VisionConfig, VISION_FILE)
    pictures = ImageReader(config.tiling, hosts, max_tiles)
    prompter = ImagePrompter(config, tokenizer.token_to_id, pictures) if tokenizer else None
    return Vision(prompter, FeatureCache(Encoder(open_session(PlanFiles(artifact, entry, tower=True)))))
