"""The `ascend` target: graphs for CANN's graph engine, on Atlas A2 and A3."""

import onnx_ir as ir

from lmkiln.artifacts.plans import Plan
from lmkiln.artifacts.programs.ascend import DECODE, PAGE_SIZE, PREFILL
from lmkiln.compiler.backends.ascend.assembly import Assembly
from lmkiln.compiler.backends.ascend.limits import check_limits
from lmkiln.compiler.backends.base import Backend, Lowered, LoweringJob
from lmkiln.compiler.ir.fused import AddRMSNorm
from lmkiln.compiler.ir.graph import caches_of
from lmkiln.compiler.ir.vision import image_width

_MAX_TOKENS = 2048
_MAX_SEQUENCES = 256
_PROBE_ROWS = (1, 16, 100, 600)  # a spread, since CANN picks its kernels by shape


def lower(graph: ir.Graph, job: LoweringJob) -> Lowered:
    assembly = Assembly(graph, job, (PREFILL, DECODE))
    limits = (PAGE_SIZE, _MAX_TOKENS, _MAX_SEQUENCES, _PROBE_ROWS)
    plan = Plan(assembly.weights.bindings, caches_of(graph), *limits, image_width=image_width(graph))
    return Lowered(plan, assembly.files(), assembly.op_counts(DECODE), {})


BACKEND = Backend(frozenset({AddRMSNorm}), check_limits, lower)
