"""A load with shapes in place of tensors: the real passes, layouts and executor, but no weights or kernels."""

import contextlib
import functools
import logging
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import onnx_ir as ir
import torch

from lmkiln.artifacts.manifest import Dimensions, Manifest, PlanEntry, Source
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import Plan, PlanKey
from lmkiln.artifacts.probes import Deviation
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.writer import GRAPH_FILE, Location
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.compiler.backends.cuda.lowering import KernelLowering
from lmkiln.compiler.backends.targets import backend_for
from lmkiln.compiler.ir.evaluator import Block, split_into_blocks
from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, shape_of, weight_of
from lmkiln.compiler.ir.stored import serialise
from lmkiln.errors import MissingExtraError, UsageError
from lmkiln.passes.fusion import fuse
from lmkiln.pipeline import lowering, resources
from lmkiln.reports.footprint import laid_out_bytes
from lmkiln.runtime.executors import base
from lmkiln.runtime.executors.cuda_graphs import GraphedExecutor
from lmkiln.runtime.executors.standard import StandardExecutor
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.sessions.base import KernelSession, NamedTensors, Session

Pool = TypeVar("Pool")


@dataclass(frozen=True)
class RankOutline:
    """What one rank would load."""

    plan: Plan  # with all of its pools, but the bindings of only one block of each kind
    weight_bytes: int


class Room(NamedTuple):
    cache_tokens: int
    context: int
    sequences: int
    used_bytes: int


class ArtifactOutline(Artifact):
    """As much of an artifact as an executor reads to size its pools. Its graphs' weights are never loaded."""

    def __init__(self, graph: ir.Graph, tower: ir.Graph | None, source: Source, dimensions: Dimensions) -> None:
        self.graph, self.tower = graph, tower
        self._folded, self._copies = _fold(graph)
        self.manifest = Manifest(
            source=source, dimensions=dimensions, settings={}, versions={}, quality=None, plans=(), files={}
        )

    @functools.cached_property
    def weight_bytes(self) -> int:
        graphs = (graph for graph in (self.graph, self.tower) if graph is not None)
        return sum(resources.stored_bytes(graph.initializers.values()) for graph in graphs)

    def read(self, name: str) -> bytes:
        assert name == GRAPH_FILE
        return self._serialised

    def ranks(self, key: PlanKey) -> list[RankOutline]:
        """Raises as a compile would, if that plan cannot be built. The first rank also holds the vision tower."""
        graphs = [rank.graph for rank in lowering.split(lowering.specialise(self._folded, key), key.tp)]
        kinds = [tuple(map(shape_of, graph.initializers.values())) for graph in graphs]
        distinct = dict(zip(kinds, graphs, strict=True))
        outlines = {kind: self._lower(graph, key, self._copies) for kind, graph in distinct.items()}
        first, *others = (outlines[kind] for kind in kinds)
        tower_bytes = 0 if self.tower is None else self._lower(self.tower, key, {}).weight_bytes
        return [RankOutline(first.plan, first.weight_bytes + tower_bytes), *others]

    @functools.cached_property
    def _serialised(self) -> bytes:
        return serialise(self.graph, dict.fromkeys(self.graph.initializers, Location("", 0)))

    def _lower(self, graph: ir.Graph, key: PlanKey, copies: Mapping[str, int]) -> RankOutline:
        backend = backend_for(key)
        with contextlib.suppress(MissingExtraError):  # NVRTC, which `fit` warns of
            backend.check(graph, key)
        fused = fuse(graph, backend.composites)
        if key.target == "cuda":  # its backend would go on to compile the kernels
            kernels = KernelLowering(fused, key)
            for node in fused:
                kernels.operands(node)
            plan = kernels.plan()
        else:
            plan = backend.lower(fused, LoweringJob(key, self.manifest.dimensions.context, Path(), lambda _: None)).plan

        @functools.cache
        def outline(name: str) -> torch.Tensor:
            weight = weight_of(fused.initializers[name])
            return torch.empty(weight.shape.numpy(), dtype=weight.torch_dtype, device="meta")

        size = sum(
            copies.get(binding.sources[0], 1) * laid_out_bytes(binding, key, outline)
            for binding in plan.weights.values()
        )
        return RankOutline(
            replace(plan, caches=_unfold(plan.caches, copies), states=_unfold(plan.states, copies)), size
        )


def _fold(graph: ir.Graph) -> tuple[ir.Graph, dict[str, int]]:
    """The graph with one block of each kind, since passes over all of a 70B's would take most of a minute.

    With it comes how many weights or pools each of those that are left stands for.
    """
    graph, copies = graph.clone(), dict[str, int]()
    kept: dict[Hashable, Block] = {}
    for kind, block in [(_kind_of(block), block) for block in split_into_blocks(graph)]:
        if (first := kept.setdefault(kind, block)) is block:
            continue
        taken, given = _taken_by(block), block[-1].outputs
        hidden = [value for value in taken if value.producer()]
        if list(map(shape_of, hidden)) != list(map(shape_of, given)):  # it cannot be bypassed
            continue
        given[0].replace_all_uses_with(hidden[0], replace_graph_outputs=True)
        graph.remove(block, safe=True)
        for ours, theirs in zip(_taken_by(first), taken, strict=True):
            if theirs.producer() is None and not theirs.uses():
                copies[name_of(ours)] = copies.get(name_of(ours), 1) + 1
                if theirs.is_initializer():
                    del graph.initializers[name_of(theirs)]
                else:
                    graph.inputs.remove(theirs)
    return graph, copies


def _kind_of(block: Block) -> Hashable:
    """Its ops and shapes, and which weights and pools it shares with other blocks, as layers may share a cache."""
    shared = (x for x in _taken_by(block) if x.producer() is None and not set(x.consumers()) <= set(block))
    return *shared, *((op_of(node), *((shape_of(x), x.dtype) for x in inputs_of(node))) for node in block)


def _taken_by(block: Block) -> list[ir.Value]:
    """What a block reads and does not make: the hidden states, its weights and pools, and the step's inputs."""
    return list(dict.fromkeys(value for node in block for value in inputs_of(node) if value.producer() not in block))


def _unfold(pools: dict[str, Pool], copies: Mapping[str, int]) -> dict[str, Pool]:
    """A backend names a pool for its input in the graph, and adds a suffix if it keeps that input in several."""
    counts = {name: copies.get(name) or copies.get(name.rpartition(".")[0], 1) for name in pools}
    return {f"{name}.{copy}": pool for name, pool in pools.items() for copy in range(counts[name])}


def dry_load(
    artifact: ArtifactOutline, key: PlanKey, rank: RankOutline, limits: Limits, total: int, free: int
) -> Room | None:
    """What the rank would hold on a device with `free` of its `total` bytes for the model. None if no cache fits."""
    files = _OutlineFiles(artifact, PlanEntry(key, {}, Deviation(0, 0), {}), outline=rank)
    session = _DrySession(files, total, free)
    try:
        with _silenced(logging.getLogger(base.__name__)):
            executor = EXECUTORS[key.target](session, limits)
    except UsageError:
        return None
    used = total - session.free_bytes() + executor.pool_bytes + executor.step_bytes(executor.context)
    return Room(executor.cache_tokens, executor.context, executor.max_sequences, used)


@dataclass(frozen=True, kw_only=True)
class _OutlineFiles(PlanFiles):
    outline: RankOutline

    @property
    def plan(self) -> Plan:
        return self.outline.plan


class _DrySession(KernelSession):
    """A session on the meta device, whose tensors have shapes and take no memory."""

    def __init__(self, files: _OutlineFiles, total: int, free: int) -> None:
        Session.__init__(self, files, torch.device("meta"), group=None)
        self.weight_bytes = {"all": files.outline.weight_bytes}
        self._total, self._free = total, max(free - files.outline.weight_bytes, 0)

    @staticmethod
    def unsupported_reason(entry: PlanEntry) -> None:
        return None

    def attach_state(self, pools: NamedTensors) -> None:
        """It has no kernel to give them to."""

    def run(self, inputs: NamedTensors, rows: int) -> NamedTensors:
        return self.blank_outputs(rows)

    def free_bytes(self) -> int:
        return self._free

    def total_bytes(self) -> int:
        return self._total


class _DryExecutor(base.Executor):
    """Counts the bytes of whatever pools it makes."""

    pool_bytes = 0

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        pool = super()._zeros(shape, dtype)
        self.pool_bytes += pool.nbytes
        return pool


class _DryStandardExecutor(_DryExecutor, StandardExecutor):
    pass


class _DryGraphedExecutor(_DryExecutor, GraphedExecutor):
    def _capture(self) -> None:
        """The pools are sized before this, with room left for the graphs."""


EXECUTORS: dict[str, type[_DryExecutor]] = {"cuda": _DryGraphedExecutor, "onnx": _DryStandardExecutor}  # by target


@contextlib.contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was
