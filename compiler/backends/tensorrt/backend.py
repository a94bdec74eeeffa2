"""The `tensorrt` target: an engine whose quantised linears and attention are our plugins, or one without them."""

import hashlib
import logging
import tempfile
from pathlib import Path

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import ENGINE_FILE, KERNELS_FILE, PlanKey, pages_for
from lmkiln.compiler.backends.base import Backend, Lowered, LoweringJob
from lmkiln.compiler.backends.cuda.lowering import (
    MAX_SEQUENCES,
    MAX_TOKENS,
    check_kernel_limits,
)
from lmkiln.compiler.backends.onnx.lowering import StandardLowering
from lmkiln.compiler.backends.tensorrt.lowering import PluginFreeLowering, PluginLowering, TuringLowering
from lmkiln.compiler.ir.fused import RotaryPagedAttention, W4A16SwiGLU, W8A8SwiGLU
from lmkiln.compiler.ir.graph import IR_VERSION, name_of, op_of, shape_of
from lmkiln.compiler.ir.ops import W4A16Linear, W8A8Linear
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.ops.attention import PAGE_SIZE
from lmkiln.plugins.tensorrt import spec
from lmkiln.plugins.tensorrt.builder import ONNX_NAME, BuildJob, build_engine
from lmkiln.plugins.tensorrt.library import Library, library_for

log = logging.getLogger(__name__)

_MAX_ELEMENTS = 2**31 - 1  # in one tensor


def _library(key: PlanKey) -> Library:
    assert key.arch is not None
    return library_for(key.arch, key.plugins)


def _check_with_plugins(graph: ir.Graph, key: PlanKey) -> None:
    _library(key)
    check_kernel_limits(graph, key)


def _lower_with_plugins(graph: ir.Graph, job: LoweringJob) -> Lowered:
    lowering = PluginLowering(graph, job.key, job.tune)
    network = lowering.run()
    cubins = lowering.kernels.kernels.build(lambda share: job.progress(0.8 * share))
    kernels = spec.KernelIndex(hashlib.sha256(b"".join(cubins.values())).hexdigest(), tuple(lowering.routines))
    plugin_nodes = lowering.attach_specs(kernels.name)
    plan = lowering.kernels.plan(graph, _max_pages(lowering))
    assert plan.max_pages is not None
    width = pages_for(job.context, PAGE_SIZE)
    ranges = {
        "tokens": (1, 1, MAX_TOKENS),
        "outputs": (1, 1, MAX_TOKENS),
        "sequences": (1, 1, MAX_SEQUENCES),
        "sequences_plus_one": (2, 2, MAX_SEQUENCES + 1),
        "table_width": (1, width, width),
        "pages": (1, min(width, plan.max_pages), plan.max_pages),
    }
    engine, built_with = build(network, ranges, job, 0.8, plugin_nodes, kernels.name)
    files = {ENGINE_FILE: engine, KERNELS_FILE: serde.encode(kernels), **cubins}
    return Lowered(plan, files, lowering.op_counts(), {**built_with, "nvrtc": nvrtc.version()})


def _lower_without_plugins(graph: ir.Graph, job: LoweringJob) -> Lowered:
    turing = job.key.arch == "sm_75"
    if turing and any(isinstance(op_of(node), W4A16Linear | W8A8Linear) for node in graph):
        log.warning("%s holds its weights in float16, as sm_75 needs. Plugins keep them quantised.", job.key)
    lowering = (TuringLowering if turing else PluginFreeLowering)(graph, job.key)
    network = lowering.run()
    plan = lowering.plan(_max_pages(lowering))
    assert plan.max_pages is not None
    width = pages_for(job.context, plan.page_size)
    slabs_per_page = 2 * max(cache.kv_heads for cache in plan.caches.values())
    ranges = {
        "tokens": (1, 1, plan.max_tokens),
        "outputs": (1, 1, plan.max_tokens),
        "sequences": (1, 1, plan.max_sequences),
        "table_width": (1, min(width, 16), width),
        "slabs": (1, min(width, plan.max_pages) * slabs_per_page, plan.max_pages * slabs_per_page),
    }
    engine, built_with = build(network, ranges, job, 0)
    return Lowered(plan, {ENGINE_FILE: engine}, lowering.op_counts(), built_with)


def _max_pages(lowering: StandardLowering) -> int:
    return _MAX_ELEMENTS // max(2 * c.kv_heads * lowering.page_size * c.head_dim for c in lowering.caches.values())


def build(
    network: ir.Graph,
    ranges: dict[str, tuple[int, int, int]],
    job: LoweringJob,
    done: float,
    plugin_nodes: tuple[str, ...] = (),
    kernels: str = "",
) -> tuple[bytes, dict[str, str]]:
    """`ranges` gives each named size's smallest, usual and largest value; `done` is the job's progress so far."""
    library = _library(job.key)
    shapes = {
        name_of(value): tuple(zip(*(ranges.get(size, (size,) * 3) for size in shape_of(value)), strict=True))
        for value in network.inputs
        if any(size in ranges for size in shape_of(value))
    }
    request = BuildJob(library.package, str(job.key.arch), shapes, plugin_nodes, kernels)
    with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
        ir.save(ir.Model(network, ir_version=IR_VERSION), Path(folder, ONNX_NAME), external_data="weights.bin")
        engine = build_engine(library, request, Path(folder), lambda share: job.progress(done + (1 - done) * share))
    return engine, {library.package: library.version}


def _check_without_plugins(graph: ir.Graph, key: PlanKey) -> None:
    _library(key)


BACKEND = Backend(frozenset({W4A16SwiGLU, W8A8SwiGLU, RotaryPagedAttention}), _check_with_plugins, _lower_with_plugins)
PLUGIN_FREE_BACKEND = Backend(frozenset(), _check_without_plugins, _lower_without_plugins, embeds_weights=True)
