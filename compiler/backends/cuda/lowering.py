"""From IR nodes to our kernels. The `cuda` and `tensorrt` backends both take their launches from here."""

from collections.abc import Iterable

import onnx_ir as ir

from lmkiln.artifacts.plans import Binding, Cache, Plan, PlanKey
from lmkiln.artifacts.programs.cuda import MAX_ROWS, Routine
from lmkiln.compiler.ir.fused import AddRMSNorm, RotaryPagedAttention, W4A16SwiGLU, W8A8SwiGLU
from lmkiln.compiler.ir.graph import caches_of, inputs_of, name_of, op_of, shape_of
from lmkiln.compiler.ir.ops import Concat, Gather, Permute, RMSNorm, SwiGLU, W4A16Linear, W8A8Linear
from lmkiln.compiler.ir.parallel import AllGather, GatherShard
from lmkiln.compiler.ir.vision import Splice
from lmkiln.errors import CheckError, UsageError
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.architectures import ARCHITECTURES, is_local
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.ops import elementwise
from lmkiln.plugins.ops.attention import MAX_HEAD_DIM, PAGE_SIZE, AttentionShape, attention
from lmkiln.plugins.ops.autotune import fastest_configs
from lmkiln.plugins.ops.gemm import gemm
from lmkiln.plugins.ops.gemm_configs import GemmShape

MAX_TOKENS = MAX_ROWS
MAX_SEQUENCES = 256


def check_kernel_limits(graph: ir.Graph, key: PlanKey) -> None:
    version = nvrtc.version()  # names the missing extra, if it is missing
    if key.arch == "sm_70" and not version.startswith("12."):
        raise UsageError(f"NVRTC {version} cannot build for sm_70. Install lmkiln's `cuda` extra, which brings 12.9.")
    for cache in caches_of(graph).values():
        if cache.head_dim % 16 or cache.head_dim > MAX_HEAD_DIM:
            raise UsageError(
                f"The {key.target} target needs a head size that is a multiple of 16, up to {MAX_HEAD_DIM}, and this "
                f"model's is {cache.head_dim}. Use --target onnx."
            )
    for value in (value for node in graph for value in node.outputs if not _only_gives_logits(value)):
        if (width := shape_of(value)[1]) % 8:
            raise UsageError(
                f"The {key.target} target needs widths that are multiples of 8, and that of {value.name} is {width}. "
                "Use --target onnx."
            )


def _only_gives_logits(value: ir.Value) -> bool:
    """No kernel of ours reads those, so they may have any width."""
    return value.is_graph_output() or all(
        isinstance(op_of(node), AllGather) and node.outputs[0].is_graph_output() for node in value.consumers()
    )


def kernel_caches(graph: ir.Graph) -> dict[str, Cache]:
    """The pools of a fused graph as the kernels keep them: 16-bit elements, whatever a row packs into those."""
    shapes = {
        name_of(inputs_of(node)[1]): _attention_shape(node, op)
        for node in graph
        if isinstance(op := op_of(node), RotaryPagedAttention)
    }
    return {name: Cache(shape.kv_heads, shape.cached_width) for name, shape in shapes.items()}


def _attention_shape(node: ir.Node, op: RotaryPagedAttention) -> AttentionShape:
    heads, kv_heads, _ = (part // (2 * len(op.frequencies)) for part in op.widths)
    epsilon = op.epsilon if node.inputs[5:] else None
    return AttentionShape(heads, kv_heads, op.frequencies, epsilon, op.scale, op.window, op.bits)


class KernelLowering:
    """Gathers one plan's kernels, and the weights that they read, as nodes are lowered."""

    def __init__(self, key: PlanKey, tune: bool = False) -> None:
        """With `tune`, a plan for this machine's card takes the tilings that are fastest on it."""
        assert key.arch is not None
        self._tune = tune and is_local(key.arch)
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
        gated = "_gated" if isinstance(op, W4A16SwiGLU | W8A8SwiGLU) else ""
        if isinstance(op, W4A16Linear | W4A16SwiGLU):
            weights, bias = [self._bind(f"{node.name}.records", f"w4_records{gated}", inputs[1:4])], inputs[4:]
        elif isinstance(op, W8A8Linear | W8A8SwiGLU):
            parts = {"records": inputs[1], "scales": inputs[2]}
            weights = [self._bind(f"{node.name}.w8_{part}", f"w8_{part}{gated}", [x]) for part, x in parts.items()]
            bias = inputs[3:]
        else:
            return [self._bind(name_of(x), "dense", [x]) if x.is_initializer() else name_of(x) for x in inputs]
        order = "interleaved" if gated else "dense"
        return [name_of(inputs[0]), *weights, *(self._bind(name_of(value), order, [value]) for value in bias)]

    def plan(self, graph: ir.Graph, max_pages: int | None = None) -> Plan:
        # One row past a limit is the next variant's most awkward case.
        probe_rows = sorted({1, 2, *(limit + 1 for limit in self._row_limits)})
        return Plan(
            self.weights, kernel_caches(graph), PAGE_SIZE, MAX_TOKENS, MAX_SEQUENCES, tuple(probe_rows), max_pages
        )

    def _routine(self, node: ir.Node) -> Routine:
        inputs, width = [shape_of(value) for value in inputs_of(node)], shape_of(node.outputs[0])[1]
        match op := op_of(node):
            case Gather():
                return elementwise.gather(self.kernels, width)
            case GatherShard():
                return elementwise.gather_shard(self.kernels, width, table_rows=inputs[0][0])
            case Splice():
                return elementwise.splice(self.kernels, width)
            case SwiGLU():
                return elementwise.swiglu(self.kernels, width)
            case RMSNorm() | AddRMSNorm() if inputs[-1] == (width,):
                return elementwise.rms_norm(self.kernels, width, op.epsilon, add=isinstance(op, AddRMSNorm))
            case Permute():
                return elementwise.permute(self.kernels, inputs[0][1], width)
            case Concat():
                return elementwise.concat(self.kernels, [part[1] for part in inputs])
            case W4A16Linear() | W4A16SwiGLU():
                x, codes, _, _, *bias = inputs
                return self._gemm(GemmShape(codes[0], x[1], op.group_size, bool(bias), isinstance(op, W4A16SwiGLU)))
            case W8A8Linear() | W8A8SwiGLU():
                x, codes, _, *bias = inputs
                return self._gemm(GemmShape(codes[0], x[1], None, bool(bias), isinstance(op, W8A8SwiGLU)))
            case RotaryPagedAttention():
                return attention(self.kernels, _attention_shape(node, op))
        raise CheckError(f"No kernel implements {node.name} ({node.op_type}). This is a fault in lmkiln.")

    def _gemm(self, shape: GemmShape) -> Routine:
        tuned = fastest_configs(self.kernels.architecture, self.kernels.dtype, shape) if self._tune else None
        return gemm(self.kernels, shape, tuned)

    def _bind(self, name: str, layout: str, sources: Iterable[ir.Value]) -> str:
        self.weights[name] = Binding(layout, tuple(map(name_of, sources)))
        return name
