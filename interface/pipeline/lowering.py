"""From the quantised graph to each plan's files."""

import dataclasses
from collections.abc import Hashable, Sequence
from pathlib import Path

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import PLAN_FILE, PlanKey
from lmkiln.artifacts.probes import Deviation
from lmkiln.artifacts.sharding import RankShard, ShardPlan, shard_plan_file
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.compiler.backends.base import Lowered, LoweringJob
from lmkiln.compiler.backends.targets import backend_for
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.vision import image_width
from lmkiln.errors import UsageError
from lmkiln.passes.fusion import fuse
from lmkiln.passes.quantise.kv_cache import quantise_cache
from lmkiln.passes.tensor_parallel.partition import RankGraph, partition


def check_plans(graph: ir.Graph, keys: Sequence[PlanKey]) -> None:
    """Refuses, from shapes alone, a plan that could not be built."""
    by_degree = {degree: _ranks_of(graph, degree) for degree in {key.tp for key in keys}}
    for key in keys:
        for rank in {_outline(rank.graph): rank for rank in by_degree[key.tp]}.values():
            backend_for(key).check(rank.graph, key)


def build_plan(
    graph: ir.Graph,
    key: PlanKey,
    tolerance: Deviation,
    context: int,
    writer: ArtifactWriter,
    scratch: Path,
    progress: Progress,
    tune: bool = False,
) -> PlanEntry:
    backend, ranks = backend_for(key), _ranks_of(quantise_cache(graph, key.kv_bits), key.tp)
    if ranks[0].shard.cuts:
        _write_shard_plan(ShardPlan(tuple(rank.shard for rank in ranks)), writer)

    # Ranks of one kind share a lowering.
    kinds = [index if backend.embeds_weights else _outline(rank.graph) for index, rank in enumerate(ranks)]
    distinct = list(dict.fromkeys(kinds))
    lowered: dict[Hashable, Lowered] = {}
    for index, (rank, kind) in enumerate(zip(ranks, kinds, strict=True)):
        if kind not in lowered:
            fused = fuse(rank.graph, backend.fusions)
            graphs.check(fused, "fusion")
            job = LoweringJob(
                key, context, scratch, lambda share: progress((len(lowered) + share) / len(distinct)), tune
            )
            lowered[kind] = backend.lower(fused, job)
        plan = dataclasses.replace(lowered[kind].plan, image_width=image_width(graph))
        for name, content in {PLAN_FILE: serde.encode(plan), **lowered[kind].files}.items():
            if not writer.holds(key.find(name, index, writer.files), content):
                writer.add(key.path(name, index), content)
        if backend.embeds_weights:  # they are large, and no other rank has a use for them
            lowered[kind].files.clear()
    return PlanEntry(key, lowered[kinds[0]].ops, tolerance, lowered[kinds[0]].built_with)


def _write_shard_plan(shards: ShardPlan, writer: ArtifactWriter) -> None:
    name, content = shard_plan_file(len(shards.ranks)), serde.encode(shards)
    if name in writer.files and not writer.holds(name, content):
        raise UsageError(f"The artifact's {name} divides the model in another way than this lmkiln. Compile it again.")
    writer.add(name, content)


def _ranks_of(graph: ir.Graph, degree: int) -> list[RankGraph]:
    if degree == 1:
        return [RankGraph(graph, RankShard())]
    ranks = partition(graph, degree)
    for rank in ranks:
        graphs.check(rank.graph, "partitioning")
    return ranks


def _outline(graph: ir.Graph) -> Hashable:
    """All that a backend sees of a rank's graph, but for the contents of its weights."""
    return tuple((graphs.op_of(node), *map(graphs.shape_of, graphs.inputs_of(node))) for node in graph)
