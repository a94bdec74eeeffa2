"""The `tensorrt` target: an engine whose quantised linears and attention are our plugins, or one without them."""

import hashlib
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.adapter_slots import MAX_ADAPTERS, most_tiles
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.plans import (
    ADAPTER_SLOTS,
    ADAPTER_TILES,
    ENGINE_FILE,
    KERNELS_FILE,
    SLOTS,
    Plan,
    PlanKey,
    Profile,
    pages_for,
    window_span,
)
from lmkiln.compiler.backends.base import Backend, Lowered, LoweringJob
from lmkiln.compiler.backends.cuda.lowering import (
    MAX_TILES,
    check_kernel_limits,
)
from lmkiln.compiler.backends.onnx.lowering import MAX_SQUARES, StandardLowering
from lmkiln.compiler.backends.tensorrt.lowering import WINDOW_PAGES, PluginFreeLowering, PluginLowering, TuringLowering
from lmkiln.compiler.backends.tensorrt.profiles import profiles_for
from lmkiln.compiler.ir.graph import IR_VERSION, name_of, nodes_of, shape_of
from lmkiln.compiler.ir.ops.adapters import AdaptedLinear
from lmkiln.compiler.ir.ops.attention import Attention, PagedAttention
from lmkiln.compiler.ir.ops.experts import Experts
from lmkiln.compiler.ir.ops.linear import GatedLinear
from lmkiln.compiler.ir.ops.recurrent import DeltaNet
from lmkiln.compiler.ir.ops.vision import GroupAttention, PixelShuffle
from lmkiln.errors import UsageError
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.architectures import ARCHITECTURES
from lmkiln.plugins.tensorrt import spec
from lmkiln.plugins.tensorrt.builder import ONNX_NAME, BuildJob, Shapes, build_engine
from lmkiln.plugins.tensorrt.library import Library, library_for

_MAX_ELEMENTS = 2**31 - 1  # in one tensor
_USUAL_TILES = 7  # a photograph's grid of 3 x 2, and its thumbnail
_USUAL_SQUARES = 1024  # a megapixel, at native resolution

Ranges = dict[str, tuple[int, int, int]]  # the smallest, usual and largest value of each size that varies


def _library(key: PlanKey) -> Library:
    assert key.arch is not None
    return library_for(key.arch, key.plugins)


def _check_with_plugins(graph: ir.Graph, key: PlanKey) -> None:
    _library(key)
    check_kernel_limits(graph, key)
    if nodes_of(graph, DeltaNet) and not nodes_of(graph, Attention):
        raise UsageError("The tensorrt target needs a layer of attention among the recurrent ones. Use --target cuda.")


def _lower_with_plugins(graph: ir.Graph, job: LoweringJob) -> Lowered:
    lowering = PluginLowering(graph, job.key, job.tune)
    network, sampler = lowering.run(), lowering.kernels.lower_sampler()
    cubins = lowering.kernels.kernels.build(lambda share: job.progress(0.8 * share))
    kernels = spec.KernelIndex(
        hashlib.sha256(b"".join(cubins.values())).hexdigest(), tuple(lowering.routines), tuple(lowering.parts)
    )
    plugin_nodes = lowering.attach_specs(kernels.name)
    plan = _with_tower_limits(lowering.kernels.plan(_max_pages(lowering)), graph)
    read = {value.name for value in network.inputs}  # a model whose every layer has a window reads no page table
    plan = replace(plan, inputs={name: each for name, each in plan.inputs.items() if name in read})
    ranges = _ranges(plan, graph, job)
    engine, built_with = _build(network, ranges, job, 0.8 if cubins else 0, plugin_nodes, kernels.name)
    files = {ENGINE_FILE: engine, KERNELS_FILE: serde.encode(kernels), **sampler, **cubins}
    return Lowered(plan, files, lowering.op_counts(), {**built_with, "nvrtc": nvrtc.version()})


def _lower_without_plugins(graph: ir.Graph, job: LoweringJob) -> Lowered:
    lowering = (TuringLowering if job.key.arch == "sm_75" else PluginFreeLowering)(graph, job.key)
    network = lowering.run()
    plan = lowering.plan(_max_pages(lowering))
    plan = _with_profiles(plan, graph, job.context) if plan.caches else _with_tower_limits(plan, graph)
    engine, built_with = _build(network, _ranges(plan, graph, job), job, 0)
    return Lowered(plan, {ENGINE_FILE: engine}, lowering.op_counts(), built_with)


def _with_profiles(plan: Plan, graph: ir.Graph, context: int) -> Plan:
    """A decoder's plan with its profiles, and with probes that reach each of them."""
    profiles = profiles_for(plan, [op.spec for _, op in nodes_of(graph, PagedAttention)], context)
    rows = {*plan.probe_rows, *(profile.tokens for profile in profiles)}
    return replace(plan, profiles=profiles, probe_rows=tuple(sorted(rows)))


def _with_tower_limits(plan: Plan, graph: ir.Graph) -> Plan:
    """A profile for several images would have to take each at the largest size."""
    if nodes_of(graph, GroupAttention):
        return replace(plan, max_tiles=MAX_SQUARES, max_images=1)
    return replace(plan, max_tiles=MAX_TILES)


def _tower_ranges(plan: Plan, graph: ir.Graph) -> Ranges:
    if not plan.max_images:
        return {"tiles": (1, _USUAL_TILES, plan.max_tiles)}
    [(_, shuffle), *_], most = nodes_of(graph, PixelShuffle), plan.max_tiles
    patches = (shuffle.side**2, shuffle.side**2 * _USUAL_SQUARES, shuffle.side**2 * most)
    groups = {"images": (1, 1, 1), "image_patches": patches, "windows": (1, _USUAL_SQUARES // 16, most // 2)}
    return {"tiles": (1, _USUAL_SQUARES, most), "patches": patches, **groups}


def _ranges(plan: Plan, graph: ir.Graph, job: LoweringJob) -> list[Ranges]:
    """Those of each optimisation profile. The first is tuned for one token, and any other for its largest step."""
    if plan.max_pages is None:
        return [_tower_ranges(plan, graph)]
    slabs_per_page = 2 * max(cache.kv_heads for cache in plan.caches.values())
    pages, most_pages = min(pages_for(job.context, plan.page_size), plan.max_pages), plan.max_pages
    span = window_span(plan.max_tokens, plan.window, plan.page_size)
    most_slots = _MAX_ELEMENTS // max((math.prod(state.shape) for state in plan.states.values()), default=1)

    def ranges(profile: Profile, tokens: int, sequences: int) -> Ranges:
        width = pages_for(profile.history, plan.page_size)
        return {
            "tokens": (1, tokens, profile.tokens),
            "outputs": (1, sequences, profile.tokens),
            "sequences": (1, sequences, profile.sequences),
            "sequences_plus_one": (2, sequences + 1, profile.sequences + 1),
            "table_width": (1, width if job.key.plugins else min(width, 16), width),
            "window_table_width": (1, min(span, width), width),
            "pages": (1, pages, most_pages),
            WINDOW_PAGES: (1, pages, most_pages),
            SLOTS: (1, 1, most_slots),
            ADAPTER_SLOTS: (1, 1, MAX_ADAPTERS),
            ADAPTER_TILES: (1, 1, most_tiles(profile.tokens, profile.sequences)),
            "slabs": (1, pages * slabs_per_page, most_pages * slabs_per_page),
        }

    first, *others = plan.profiles or [Profile(plan.max_tokens, plan.max_sequences, job.context)]
    return [ranges(first, 1, 1), *(ranges(profile, profile.tokens, profile.sequences) for profile in others)]


def _max_pages(lowering: StandardLowering) -> int | None:
    """The most pages that TensorRT's limit on a tensor's size allows. None for a graph with no cache."""
    sizes = [2 * cache.kv_heads * lowering.page_size * cache.head_dim for cache in lowering.caches.values()]
    return _MAX_ELEMENTS // max(sizes) if sizes else None


def _build(
    network: ir.Graph,
    profiles: list[Ranges],
    job: LoweringJob,
    done: float,
    plugin_nodes: tuple[str, ...] = (),
    kernels: str = "",
) -> tuple[bytes, dict[str, str]]:
    """Builds the engine, and returns it with the library's version. `done` is the job's progress so far."""
    library = _library(job.key)
    shapes = tuple(_input_shapes(network, ranges) for ranges in profiles)
    request = BuildJob(library.package, str(job.key.arch), shapes, plugin_nodes, kernels)
    with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
        ir.save(ir.Model(network, ir_version=IR_VERSION), Path(folder, ONNX_NAME), external_data="weights.bin")
        engine = build_engine(library, request, Path(folder), lambda share: job.progress(done + (1 - done) * share))
    return engine, {library.package: library.version}


def _input_shapes(network: ir.Graph, ranges: Ranges) -> Shapes:
    return {
        name_of(value): tuple(zip(*(ranges.get(size, (size,) * 3) for size in shape_of(value)), strict=True))
        for value in network.inputs
        if any(size in ranges for size in shape_of(value))
    }


def _check_without_plugins(graph: ir.Graph, key: PlanKey) -> None:
    _library(key)


BACKEND = Backend(
    composites=frozenset({GatedLinear, AdaptedLinear, Attention, DeltaNet, Experts}),
    check=_check_with_plugins,
    lower=_lower_with_plugins,
    packs=lambda key, format: True,
    has_fp8=lambda key: ARCHITECTURES[str(key.arch)].has_fp8,
    tools=lambda key: [nvrtc.version(), str(_library(key))],
    gathers_early=True,
)
PLUGIN_FREE_BACKEND = Backend(
    check=_check_without_plugins,
    lower=_lower_without_plugins,
    packs=lambda key, format: key.arch != "sm_75" and isinstance(format, Int4 | Int8),
    tools=lambda key: [str(_library(key))],
    embeds_weights=True,
)
