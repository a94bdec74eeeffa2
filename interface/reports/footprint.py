"""The memory that each rank of a plan will hold, found without reading a weight."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.images import VISION_FILE
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import DTYPES, ENGINE_FILE, Binding, PlanKey
from lmkiln.artifacts.reader import Artifact


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int  # in the plan's own type and layouts
    kv_bytes_per_token: int
    state_bytes_per_sequence: int  # of recurrent layers


def footprints(artifact: Artifact, entry: PlanEntry) -> list[Footprint]:
    """The memory of each rank. The first also holds the vision tower."""
    tower = _weight_bytes(PlanFiles(artifact, entry, tower=True)) if VISION_FILE in artifact.manifest.files else 0
    found = []
    for rank in range(entry.key.tp):
        files = PlanFiles(artifact, entry, rank)
        per_token = files.plan.page_bytes(entry.key) // files.plan.page_size
        found.append(
            Footprint(_weight_bytes(files) + (0 if rank else tower), per_token, files.plan.state_bytes(entry.key))
        )
    return found


def _weight_bytes(files: PlanFiles) -> int:
    if not files.plan.weights:  # they are inside its engine
        return files.artifact.manifest.files[files.path(ENGINE_FILE)].size
    outline = functools.cache(lambda name: files.shard.tensor(name, files.artifact.outline))
    return sum(laid_out_bytes(binding, files.key, outline) for binding in files.plan.weights.values())


def laid_out_bytes(binding: Binding, key: PlanKey, outline: Callable[[str], torch.Tensor]) -> int:
    """The size of a plan's weight once it is loaded. `outline` gives the shape and type of a stored tensor."""
    sources = (binding.take(outline(name)) for name in binding.sources)
    return _layout_bytes(binding.layout, key.dtype, *((source.shape, source.dtype) for source in sources))


@functools.cache
def _layout_bytes(layout: str, dtype: str, *sources: tuple[torch.Size, torch.dtype]) -> int:
    blanks = (torch.empty(shape, dtype=stored, device="meta") for shape, stored in sources)
    return LAYOUTS[layout](DTYPES[dtype], *blanks).nbytes
