"""The `cuda` target: a list of calls to our kernels, to torch ops such as cuBLAS, and to the other ranks."""

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import ALL_GATHER, PROGRAM_FILE
from lmkiln.artifacts.programs.cuda import CUBLAS_LINEAR, Call, Program, Routine
from lmkiln.compiler.backends.base import Backend, Lowered, LoweringJob, count_ops
from lmkiln.compiler.backends.cuda.lowering import KernelLowering, check_kernel_limits, has_kernel
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import name_of, op_of
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.architectures import ARCHITECTURES


def lower(graph: ir.Graph, job: LoweringJob) -> Lowered:
    lowering = KernelLowering(graph, job.key, job.tune)
    routines: dict[str, Routine] = {}  # each is named for the first node that needs it
    calls = []
    for node in graph:
        outputs = tuple(map(name_of, node.outputs))
        if has_kernel(node):
            routine, operands = lowering.lower(node)
            name = next((name for name, known in routines.items() if known == routine), name_of(node))
            routines[name] = routine
            calls.append(Call(name, tuple(operands), outputs))
        else:
            calls.append(_library_call(op_of(node), tuple(lowering.operands(node)), outputs))
    files = {PROGRAM_FILE: serde.encode(Program(routines, tuple(calls))), **lowering.lower_sampler()}
    files |= lowering.kernels.build(job.progress)
    features = frozenset(f"call:{call.routine}" for call in calls if call.routine not in routines)
    counts = count_ops(op_of(node).label for node in graph)
    return Lowered(lowering.plan(), files, counts, {"nvrtc": nvrtc.version()}, features)


def _library_call(op: ops.Op, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Call:
    if isinstance(op, ops.Linear):
        return Call(CUBLAS_LINEAR, inputs, outputs)
    if isinstance(op, ops.AllGather):
        return Call(ALL_GATHER, inputs, outputs, op.widths)
    return Call(type(op).__name__, inputs, outputs, attributes=vars(op))


BACKEND = Backend(
    composites=frozenset(
        {ops.AddRMSNorm, ops.GatedLinear, ops.AdaptedLinear, ops.Attention, ops.DeltaNet, ops.Experts}
    ),
    check=check_kernel_limits,
    lower=lower,
    packs=lambda key, format: True,
    has_fp8=lambda key: ARCHITECTURES[str(key.arch)].has_fp8,
    tools=lambda key: [nvrtc.version()],
    gathers_early=True,
)
