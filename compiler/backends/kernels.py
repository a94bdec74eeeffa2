"""From IR nodes to our kernels. The `cuda` and `tensorrt` backends both take their launches from here."""

from collections.abc import Iterable

import onnx_ir as ir

from lmkiln.artifacts.plans import Binding, Plan, PlanKey
from lmkiln.compiler.ir.fused import AddRMSNorm, RotaryPagedAttention, W4A16SwiGLU
from lmkiln.compiler.ir.graph import caches_of, inputs_of, name_of, op_of, shape_of
from lmkiln.compiler.ir.ops import Gather, RMSNorm, SwiGLU, W4A16Linear
from lmkiln.errors import CheckError, UsageError
from lmkiln.plugins import nvrtc
from lmkiln.plugins.architectures import ARCHITECTURES
from lmkiln.plugins.launches import Routine
from lmkiln.plugins.routines import rows
from lmkiln.plugins.routines.attention import MAX_HEAD_DIM, PAGE_SIZE, AttentionShape, attention
from lmkiln.plugins.routines.tilings import GemmShape
from lmkiln.plugins.routines.w4a16 import w4a16
from lmkiln.plugins.sources import KernelSet

MAX_TOKENS = 2048
MAX_SEQUENCES = 256


def check_kernel_limits(graph: ir.Graph, key: PlanKey) -> None:
    nvrtc.version()  # names the missing extra, if it is missing
    for cache in caches_of(graph).values():
        if cache.head_dim % 16 or cache.head_dim > MAX_HEAD_DIM:
            raise UsageError(
                f"The {key.target} target needs a head size that is a multiple of 16, up to {MAX_HEAD_DIM}, and this "
                f"model's is {cache.head_dim}. Use --target onnx."
            )
    for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
        if (width := shape_of(value)[1]) % 8:
            raise UsageError(
                f"The {key.target} target needs widths that are multiples of 8, and that of {value.name} is {width}. "
                "Use --target onnx."
            )


class KernelLowering:
    """Gathers one plan's kernels, and the weights that they read, as nodes are lowered."""

    def __init__(self, key: PlanKey) -> None:
        assert key.arch is not None
        self.kernels = KernelSet(ARCHITECTURES[key.arch], key.dtype)
        self.weights: dict[str, Binding] = {}
        self._row_limits: set[int] = set()

    def lower(self, node: ir.Node) -> tuple[Routine, list[str]]:
        """The node's routine, and the names of what it takes."""
        routine, operands = self._routine(node), self.operands(node)
        for variant in routine.variants:
            if variant.max_rows and variant.max_rows < (MAX_SEQUENCES if variant.decode_only else MAX_TOKENS):
                self._row_limits.add(variant.max_rows)
        return routine, operands

    def operands(self, node: ir.Node) -> list[str]:
        op, inputs = op_of(node), inputs_of(node)
        if not isinstance(op, W4A16Linear | W4A16SwiGLU):
            return [self._bind(name_of(x), "dense", [x]) if x.is_initializer() else name_of(x) for x in inputs]
        x, codes, scales, zeros, *bias = inputs
        records, row_order = (
            ("w4_records_gated", "interleaved") if isinstance(op, W4A16SwiGLU) else ("w4_records", "dense")
        )
        weights = self._bind(f"{node.name}.records", records, [codes, scales, zeros])
        return [name_of(x), weights, *(self._bind(name_of(value), row_order, [value]) for value in bias)]

    def plan(self, graph: ir.Graph, max_pages: int | None = None) -> Plan:
        # One row past a limit is the next variant's most awkward case.
        probe_rows = sorted({1, 2, *(limit + 1 for limit in self._row_limits)})
        return Plan(self.weights, caches_of(graph), PAGE_SIZE, MAX_TOKENS, MAX_SEQUENCES, tuple(probe_rows), max_pages)

    def _routine(self, node: ir.Node) -> Routine:
        inputs, width = [shape_of(value) for value in inputs_of(node)], shape_of(node.outputs[0])[1]
        match op := op_of(node):
            case Gather():
                return rows.gather(self.kernels, width)
            case SwiGLU():
                return rows.swiglu(self.kernels, width)
            case RMSNorm() | AddRMSNorm() if inputs[-1] == (width,):
                return rows.rms_norm(self.kernels, width, op.epsilon, add=isinstance(op, AddRMSNorm))
            case W4A16Linear() | W4A16SwiGLU():
                x, codes, _, _, *bias = inputs
                shape = GemmShape(codes[0], x[1], op.group_size, biased=bool(bias), gated=isinstance(op, W4A16SwiGLU))
                return w4a16(self.kernels, shape)
            case RotaryPagedAttention():
                heads, kv_heads, _ = (part // (2 * len(op.frequencies)) for part in op.widths)
                epsilon = op.epsilon if inputs[5:] else None
                return attention(self.kernels, AttentionShape(heads, kv_heads, op.frequencies, epsilon))
        raise CheckError(f"No kernel implements {node.name} ({node.op_type}). This is a fault in lmkiln.")

    def _bind(self, name: str, layout: str, sources: Iterable[ir.Value]) -> str:
        self.weights[name] = Binding(layout, tuple(map(name_of, sources)))
        return name
