"""Incremental compiles, which reuse an artifact's weights and its up-to-date plans."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from lmkiln.artifacts.adapter_slots import BASIS_FILE
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.mixture_probes import MIXTURE_PROBES_FILE
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.probes import PROBES_FILE, TOWER_PROBES_FILE, decode_probes
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.sharding import shard_plan_file
from lmkiln.artifacts.writer import DRAFT_GRAPH_FILE, TOWER_GRAPH_FILE
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.graph import inputs_of
from lmkiln.compiler.ir.stored import stored_graph
from lmkiln.errors import CheckError, Error
from lmkiln.options import CompileOptions
from lmkiln.pipeline.context import BuildContext, BuildState
from lmkiln.pipeline.digests import plan_digest
from lmkiln.pipeline.weights import WeightSpec
from lmkiln.runtime.loader import read_text_parts

log = logging.getLogger(__name__)


def with_the_same_weights(output: Path, spec: WeightSpec) -> Artifact | None:
    """The artifact in `output`, if it is intact and has the weights that this compile would make."""
    try:
        artifact = Artifact(output)
    except Error:
        return None
    if not artifact.manifest.inputs or artifact.manifest.inputs != spec.digest:
        return None
    try:
        artifact.check_files()
    except CheckError as error:
        log.warning("Building %s again, because it is damaged: %s.", output, str(error).partition(". Copy")[0])
        return None
    return artifact


def checkpoint_dtype(artifact: Artifact) -> str:
    """The checkpoint's float type. Early artifacts do not record it, but store their embeddings in it."""
    if recorded := artifact.manifest.source.dtype:
        return recorded
    return str(artifact.outline(str(inputs_of(stored_graph(artifact)[0])[0].name)).dtype).removeprefix("torch.")


def stale_keys(artifact: Artifact, keys: Sequence[PlanKey], options: CompileOptions) -> list[PlanKey]:
    """The wanted plans that the artifact lacks, or that other tools or settings built."""
    built = {_place(plan.key): plan.inputs for plan in artifact.manifest.plans}
    return [key for key in keys if built.get(_place(key)) != plan_digest(key, options)]


def kept_plans(artifact: Artifact, keys: Sequence[PlanKey]) -> list[PlanEntry]:
    """The artifact's plans that none of `keys` replaces."""
    return [plan for plan in artifact.manifest.plans if _place(plan.key) not in map(_place, keys)]


def with_tower_sharers(artifact: Artifact, keys: Sequence[PlanKey]) -> list[PlanKey]:
    """Adds the plans that share a vision tower with those, so that a tower and its plans come from the same tools."""
    if TOWER_GRAPH_FILE not in artifact.manifest.files:
        return list(keys)
    towers = {key.tower_path("") for key in keys}
    return [*keys, *(plan.key for plan in kept_plans(artifact, keys) if plan.key.tower_path("") in towers)]


class ReusedWeights:
    """An earlier artifact's weights and kept plans, in place of a checkpoint's."""

    def __init__(self, artifact: Artifact, kept: Sequence[PlanEntry], build: BuildContext) -> None:
        self._artifact, self._build = artifact, build
        self._in_place = artifact.folder.resolve() == build.output.resolve()
        manifest, kept_bits = artifact.manifest, {plan.key.kv_bits for plan in kept}
        self._files = sorted(set(manifest.files) - (_files_of(artifact, manifest.plans) - _files_of(artifact, kept)))

        _, tokenizer = read_text_parts(artifact)
        kv_quality = {bits: quality for bits, quality in manifest.kv_quality.items() if int(bits) in kept_bits}
        act_quality = manifest.act_quality if any(plan.key.act_bits == 8 for plan in kept) else None
        self.state = BuildState(
            stored_graph(artifact),
            stored_graph(artifact, TOWER_GRAPH_FILE) if TOWER_GRAPH_FILE in manifest.files else None,
            tokenizer,
            dataclasses.replace(manifest, plans=tuple(kept), kv_quality=kv_quality, act_quality=act_quality),
            {bits: decode_probes(artifact.read(PROBES_FILE), bits) for bits in kept_bits},
            stored_graph(artifact, DRAFT_GRAPH_FILE) if DRAFT_GRAPH_FILE in manifest.files else None,
        )

    def disk_bytes(self) -> int:
        return 0 if self._in_place else sum(self._artifact.manifest.files[name].size for name in self._files)

    def carry_over(self, progress: Progress) -> None:
        """Brings the kept files into the new artifact.

        Two artifacts never share a file, or damage to one would reach both.
        """
        for done, name in enumerate(self._files, start=1):
            entry = self._artifact.manifest.files[name]
            self._build.writer.adopt(name, self._artifact.folder / name, entry, may_link=self._in_place)
            progress(done / len(self._files))


def _place(key: PlanKey) -> object:
    """What a load can choose of a key. An artifact has one plan for each."""
    return key.kind, key.arch, key.tp, key.kv_bits


def _files_of(artifact: Artifact, plans: Collection[PlanEntry]) -> set[str]:
    keys = [plan.key for plan in plans]
    prefixes = [prefix for key in keys for prefix in (key.path(""), key.tower_path(""), shard_plan_file(key.tp))]
    prefixes += [shard_plan_file(key.tp, draft=True) for key in keys]
    prefixes += [BASIS_FILE for key in keys if key.lora_rank]
    prefixes += [PROBES_FILE, TOWER_PROBES_FILE, MIXTURE_PROBES_FILE] if plans else []
    return {name for name in artifact.manifest.files if name.startswith(tuple(prefixes))}
