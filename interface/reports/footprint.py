"""The memory that each rank of a plan will hold, found without reading a weight."""

import functools
from dataclasses import dataclass

import torch

from lmkiln.artifacts.images import VISION_FILE
from lmkiln.artifacts.plans import DTYPES, PLAN_FILE, Binding, Plan, PlanKey
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.sharding import RankShard, ShardPlan, shard_plan_file
from lmkiln.artifacts.vision import TowerPlan, tower_path
from lmkiln.plugins.layouts import LAYOUTS


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int  # in the plan's own type and layouts
    kv_bytes_per_token: int


def footprints(artifact: Artifact, key: PlanKey) -> list[Footprint]:
    shards = artifact.record(ShardPlan, shard_plan_file(key.tp)).ranks if key.tp > 1 else (RankShard(),)
    return [_footprint(artifact, key, rank, shard) for rank, shard in enumerate(shards)]


def _footprint(artifact: Artifact, key: PlanKey, rank: int, shard: RankShard) -> Footprint:
    files = artifact.manifest.files
    plan = artifact.record(Plan, key.find(PLAN_FILE, rank, files))
    size = _weight_bytes(artifact, key, plan.weights, shard, key.path("", rank))
    if rank == 0 and VISION_FILE in files:
        tower = artifact.record(TowerPlan, tower_path(key, PLAN_FILE))
        size += _weight_bytes(artifact, key, tower.weights, RankShard(), tower_path(key, ""))
    return Footprint(size, plan.page_bytes(key) // plan.page_size)


def _weight_bytes(artifact: Artifact, key: PlanKey, weights: dict[str, Binding], shard: RankShard, folder: str) -> int:
    if not weights:  # they are inside its engine
        return max(file.size for name, file in artifact.manifest.files.items() if name.startswith(folder))
    size = 0
    for binding in weights.values():
        sources = (shard.tensor(name, artifact.outline) for name in binding.sources)
        size += _laid_out_bytes(binding.layout, key.dtype, *((source.shape, source.dtype) for source in sources))
    return size


@functools.cache
def _laid_out_bytes(layout: str, dtype: str, *sources: tuple[torch.Size, torch.dtype]) -> int:
    blanks = (torch.empty(shape, dtype=stored, device="meta") for shape, stored in sources)
    return LAYOUTS[layout](DTYPES[dtype], *blanks).nbytes
