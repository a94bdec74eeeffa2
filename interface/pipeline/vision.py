"""The stages that a vision-language model adds to a compile."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import safetensors.torch
import torch

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import PLAN_FILE, PlanKey
from lmkiln.artifacts.probes import Deviation
from lmkiln.artifacts.vision import TOWER_PROBES_FILE, TowerPlan, TowerProbes, tower_path
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.compiler.backends.towers import lower_tower
from lmkiln.compiler.frontend.models.internvl.tower import embedding_of
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.graph import inputs_of, weight_of
from lmkiln.compiler.towers import probe_tower

_SPLICED_TOKENS = 8


class TowerCompile:
    """The tower stays in float and is never partitioned, so it goes from the frontend straight to the backends."""

    def __init__(self, graph: ir.Graph, writer: ArtifactWriter, device: torch.device) -> None:
        self.graph, self._writer, self._device = graph, writer, device
        self._tolerances: dict[str, Deviation] = {}

    def record_probes(self, decoder: ir.Graph, keys: Sequence[PlanKey], token_ids: Sequence[int]) -> None:
        pixels, expected, self._tolerances = probe_tower(self.graph, {key.dtype for key in keys}, self._device)
        ids = torch.tensor(token_ids[:_SPLICED_TOKENS])
        embeddings = weight_of(inputs_of(embedding_of(decoder))[0]).load()[ids].float().cpu()
        probes = TowerProbes(pixels, expected, ids, embeddings)
        if TOWER_PROBES_FILE not in self._writer.files:  # or earlier plans have been checked against it
            self._writer.add(TOWER_PROBES_FILE, safetensors.torch.save(probes._asdict()))

    def build_plans(self, keys: Sequence[PlanKey], context: int, scratch: Path, progress: Progress) -> None:
        distinct = {tower_path(key, PLAN_FILE): key for key in keys}.values()
        for done, key in enumerate(distinct):
            job = LoweringJob(key, context, scratch, lambda share: progress((done + share) / len(distinct)))  # noqa: B023
            lowered = lower_tower(self.graph, job)
            plan = TowerPlan(lowered.weights, lowered.max_tiles, self._tolerances[key.dtype])
            for name, content in {PLAN_FILE: serde.encode(plan), **lowered.files}.items():
                self._writer.add(tower_path(key, name), content)
