"""The `cuda` target: our kernels, and cuBLAS for unquantised linears, as a list of calls."""

from collections import Counter

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import PROGRAM_FILE
from lmkiln.artifacts.programs.cuda import CUBLAS_LINEAR, Call, Program, Routine
from lmkiln.compiler.backends.base import Backend, Lowered, LoweringJob
from lmkiln.compiler.backends.cuda.lowering import KernelLowering, check_kernel_limits
from lmkiln.compiler.ir.fused import AddRMSNorm, RotaryPagedAttention, W4A16SwiGLU, W8A8SwiGLU
from lmkiln.compiler.ir.graph import name_of, op_of
from lmkiln.compiler.ir.ops import Linear
from lmkiln.compiler.ir.parallel import AllGather, Collective
from lmkiln.plugins.cuda import nvrtc


def lower(graph: ir.Graph, job: LoweringJob) -> Lowered:
    lowering = KernelLowering(job.key, job.tune)
    routines: dict[str, Routine] = {}  # each is named for the first node that needs it
    calls = []
    for node in graph:
        if isinstance(op := op_of(node), Collective):
            name, operands = node.op_type, lowering.operands(node)
        elif isinstance(op, Linear):
            name, operands = CUBLAS_LINEAR, lowering.operands(node)
        else:
            routine, operands = lowering.lower(node)
            name = next((name for name, known in routines.items() if known == routine), name_of(node))
            routines[name] = routine
        widths = op.widths if isinstance(op, AllGather) else ()
        calls.append(Call(name, tuple(operands), tuple(map(name_of, node.outputs)), widths))

    files = {PROGRAM_FILE: serde.encode(Program(routines, tuple(calls))), **lowering.kernels.build(job.progress)}
    return Lowered(
        lowering.plan(graph), files, dict(Counter(node.op_type for node in graph)), {"nvrtc": nvrtc.version()}
    )


BACKEND = Backend(frozenset({AddRMSNorm, W4A16SwiGLU, W8A8SwiGLU, RotaryPagedAttention}), check_kernel_limits, lower)
