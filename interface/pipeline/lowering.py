"""From the stored graph to each plan's files: the remaining passes, in order, and then a backend."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import A_FACTORS, B_FACTORS, DRAFT_FOLDER, PLAN_FILE, AdapterSite, PlanKey
from lmkiln.artifacts.probes import Deviation
from lmkiln.artifacts.sharding import RankShard, ShardPlan, Slice, shard_plan_file
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.compiler.backends.base import Lowered, LoweringJob
from lmkiln.compiler.backends.targets import backend_for, check_features
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir.evaluator import part_of
from lmkiln.compiler.ir.linears import linears_of
from lmkiln.compiler.ir.ops import Attention, DeltaNet
from lmkiln.compiler.mixture_probes import mixtures_of
from lmkiln.errors import UsageError
from lmkiln.passes.adapters import admit_adapters
from lmkiln.passes.fusion import fuse
from lmkiln.passes.logit_rows import gather_early
from lmkiln.passes.quantise.activations import quantise_activations
from lmkiln.passes.quantise.kv_cache import quantise_cache
from lmkiln.passes.quantise.weight_only import weight_only
from lmkiln.passes.tensor_parallel import RankGraph, partition

log = logging.getLogger(__name__)


def specialise(graph: ir.Graph, key: PlanKey) -> ir.Graph:
    """The unpartitioned decoder with the plan's KV and activation precision. Probe tolerances are measured on it."""
    graph = graph if backend_for(key).has_fp8(key) else weight_only(graph)
    return quantise_cache(quantise_activations(graph, key.act_bits), key.kv_bits)


def ranks_of(graph: ir.Graph, key: PlanKey, sites: Mapping[str, AdapterSite]) -> list[RankGraph]:
    graph = specialise(graph, key)
    return split(admit_adapters(graph, sites, key.lora_rank) if sites and key.lora_rank else graph, key.tp)


def split(graph: ir.Graph, degree: int) -> list[RankGraph]:
    if degree == 1:
        return [RankGraph(graph, RankShard())]
    ranks = partition(graph, degree)
    for rank in ranks:
        graphs.check(rank.graph, "partitioning")
    return ranks


def lower(graph: ir.Graph, job: LoweringJob) -> Lowered:
    """Fuses and lowers one rank's share of a decoder, or a vision tower."""
    backend = backend_for(job.key)
    fused = fuse(gather_early(graph) if backend.gathers_early else graph, backend.composites)
    graphs.check(fused, "fusion")
    lowered = backend.lower(fused, job)
    return replace(lowered, plan=replace(lowered.plan, mixtures=mixtures_of(graph)))


def check_plans(graph: ir.Graph, keys: Sequence[PlanKey], tower: ir.Graph | None = None) -> None:
    """Refuses, from shapes alone, a plan that could not be built. It warns of one that must dequantise its weights."""
    layers = [op.spec for op in map(graphs.op_of, graph) if isinstance(op, Attention | DeltaNet)]
    check_features(keys, layers, experts=bool(mixtures_of(graph)))
    by_degree = {degree: [rank.graph for rank in split(graph, degree)] for degree in {key.tp for key in keys}}
    formats = {linear.op.format for linear in linears_of(graph) if linear.op.quantised}
    for key in keys:
        for each in {_outline(each): each for each in (*by_degree[key.tp], tower) if each is not None}.values():
            backend_for(key).check(each, key)
    for key in {(key.kind, key.arch): key for key in keys}.values():
        if unpacked := sorted(format.name for format in formats if not backend_for(key).packs(key, format)):
            where, names = " on ".join(filter(None, [key.kind, key.arch])), " or ".join(unpacked)
            log.warning("%s has no operator for %s, so it holds those weights in %s.", where, names, key.dtype)


def build_plan(
    graph: ir.Graph, job: LoweringJob, writer: ArtifactWriter, sites: Mapping[str, AdapterSite], **fields: Any
) -> Lowered:
    """Writes every rank's files of a decoder or a draft. `fields` are the plan's own that no backend knows.

    Returns the first rank's lowering, with what any of them requires.
    """
    key, embeds_weights = job.key, backend_for(job.key).embeds_weights
    is_draft, sites = graph.name == graphs.DRAFT_GRAPH, sites if key.lora_rank else {}
    ranks = ranks_of(graph, key, sites)
    if ranks[0].shard.cuts:
        _write_shard_plan(ShardPlan(tuple(rank.shard for rank in ranks)), shard_plan_file(key.tp, is_draft), writer)

    # Ranks of one kind share a lowering.
    kinds = [index if embeds_weights else _outline(rank.graph) for index, rank in enumerate(ranks)]
    lowered: dict[Hashable, Lowered] = {}
    for index, (rank, kind) in enumerate(zip(ranks, kinds, strict=True)):
        if kind not in lowered:
            progress = part_of(job.progress, len(lowered), len(set(kinds)))
            lowered[kind] = lower(rank.graph, replace(job, progress=progress))
        plan = replace(lowered[kind].plan, adapter_sites=_as_cut(sites, rank), **fields)
        for file, content in {PLAN_FILE: serde.encode(plan), **lowered[kind].files}.items():
            name = DRAFT_FOLDER * is_draft + file
            if not writer.holds(key.find(name, index, writer.files), content):
                writer.add(key.path(name, index), content)
        if embeds_weights:  # they are large, and no other rank has a use for them
            lowered[kind].files.clear()
    return lowered[kinds[0]].also_requiring(feature for each in lowered.values() for feature in each.requires)


def build_tower(tower: ir.Graph, job: LoweringJob, tolerance: Deviation, writer: ArtifactWriter) -> set[str]:
    """Lowers a vision tower, which stays in float and is never split. Returns the features that it requires."""
    lowered = lower(tower, job)
    plan = replace(lowered.plan, probe_tolerance=tolerance)
    for name, content in {PLAN_FILE: serde.encode(plan), **lowered.files}.items():
        writer.add(job.key.tower_path(name), content)
    return lowered.requires


def _as_cut(sites: Mapping[str, AdapterSite], rank: RankGraph) -> dict[str, AdapterSite]:
    def cuts(name: str) -> dict[str, Slice]:
        return {end: cut for end in (A_FACTORS, B_FACTORS) if (cut := rank.input_cuts.get(name + end))}

    return {name: replace(site, cuts=cuts(name)) for name, site in sites.items()}


def _write_shard_plan(shards: ShardPlan, name: str, writer: ArtifactWriter) -> None:
    if name not in writer.files:
        writer.add(name, serde.encode(shards))
    elif serde.decode(ShardPlan, writer.read(name), name) != shards:
        raise UsageError(f"The artifact's {name} splits the model in another way than this lmkiln. Compile it again.")


def _outline(graph: ir.Graph) -> Hashable:
    """All that a backend sees of a rank's graph, but for the contents of its weights."""
    return tuple((graphs.op_of(node), *map(graphs.shape_of, graphs.inputs_of(node))) for node in graph)
