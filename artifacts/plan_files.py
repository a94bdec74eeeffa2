"""One plan's files and weights within an artifact."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lmkiln.artifacts import migration, serde
from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import DRAFT_FOLDER, DTYPES, PLAN_FILE, PROGRAM_FILE, Binding, Plan, PlanKey
from lmkiln.artifacts.prefetch import prefetched
from lmkiln.artifacts.programs.cuda import Program
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.sharding import RankShard, ShardPlan, shard_plan_file

_PREFETCHED_WEIGHTS = 6  # about a layer's


@dataclass(frozen=True)
class PlanFiles:
    """What one rank loads of a plan: its share of the decoder or of the draft, or the whole vision tower."""

    artifact: Artifact
    entry: PlanEntry
    rank: int = 0
    tower: bool = False
    draft: bool = False
    # What is on the device, for as long as a session holds it. An MTP layer finds the embedding and the head here.
    resident: WeakValueDictionary[tuple[Binding, torch.device], Tensor] = field(
        default_factory=WeakValueDictionary, compare=False
    )

    @property
    def key(self) -> PlanKey:
        return self.entry.key

    @property
    def plan(self) -> Plan:
        plan = self._stored_plan
        if plan.outputs:
            return plan
        if self.tower:
            return migration.tower_with_signature(plan, self.artifact, self.key.dtype)
        return migration.decoder_with_signature(plan, self.artifact, self.path(PLAN_FILE), self.key.dtype)

    def cuda_program(self) -> Program:
        if self.tower and not self._stored_plan.outputs:
            return migration.tower_program(self.artifact, self.path(PROGRAM_FILE))
        return self.record(Program, PROGRAM_FILE)

    def path(self, file: str, key: PlanKey | None = None) -> str:
        """Where the file lies in the artifact; given `key`, where it would for that plan."""
        key, file = key or self.key, DRAFT_FOLDER * self.draft + file
        return key.tower_path(file) if self.tower else key.find(file, self.rank, self.artifact.manifest.files)

    def holds(self, file: str) -> bool:
        return self.path(file) in self.artifact.manifest.files

    def read(self, file: str) -> bytes:
        return self.artifact.read(self.path(file))

    def record(self, kind: type[serde.Record], file: str) -> serde.Record:
        return self.artifact.record(kind, self.path(file))

    def weights(self, bindings: Sequence[Binding], device: torch.device) -> Iterator[Tensor]:
        """This rank's part of each weight, repacked on the device as the plan takes it.

        Meanwhile the next few are read and checked. Neighbours that take rows of the same tensors share one reading.
        """
        shard = self.shard
        runs = [list(run) for _, run in itertools.groupby(bindings, lambda binding: binding.sources)]

        def read(run: list[Binding]) -> list[Tensor]:
            return [shard.tensor(name, self.artifact.tensor) for name in run[0].sources]

        for run, sources in zip(runs, prefetched(read, runs, _PREFETCHED_WEIGHTS), strict=True):
            for binding in run:
                if (weight := self.resident.get((binding, device))) is None:
                    taken = (binding.take(source).to(device) for source in sources)
                    weight = LAYOUTS[binding.layout](DTYPES[self.key.dtype], *taken).contiguous()
                    self.resident[binding, device] = weight
                yield weight

    @functools.cached_property
    def shard(self) -> RankShard:
        name = shard_plan_file(self.key.tp, self.draft)
        if self.tower or (self.key.tp == 1 and name not in self.artifact.manifest.files):
            return RankShard()
        return self.artifact.record(ShardPlan, name).ranks[self.rank]

    @functools.cached_property
    def _stored_plan(self) -> Plan:
        return self.record(Plan, PLAN_FILE)
