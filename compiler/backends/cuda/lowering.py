"""From IR nodes to our kernels. The `cuda` and `tensorrt` backends both take their launches from here."""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import LOGITS, PAGE_TABLE, SAMPLER_FILE, WINDOW_TABLE, Binding, Cache, Plan, PlanKey
from lmkiln.artifacts.programs.cuda import MAX_ROWS, Routine
from lmkiln.compiler.backends.base import make_plan
from lmkiln.compiler.backends.cuda.experts import check_mixture_limits, experts_shape, router_shape
from lmkiln.compiler.backends.targets import window_of
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import DRAFT_GRAPH, caches_of, inputs_of, name_of, nodes_of, op_of, shape_of
from lmkiln.errors import CheckError, UsageError
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.architectures import ARCHITECTURES, is_local
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.ops import elementwise, recurrent
from lmkiln.plugins.ops.adapters import LowRankShape, adapted_gemm, low_rank_update
from lmkiln.plugins.ops.attention import MAX_HEAD_DIM, PAGE_SIZE, attention, cached_width
from lmkiln.plugins.ops.autotune import fastest_configs
from lmkiln.plugins.ops.experts import experts, route
from lmkiln.plugins.ops.gemm import gemm
from lmkiln.plugins.ops.gemm_configs import GemmShape
from lmkiln.plugins.ops.sampling import MAX_VOCABULARY, sampler
from lmkiln.plugins.ops.torch_ops import TORCH_OPS

MAX_TOKENS = MAX_ROWS
MAX_SEQUENCES = 256
MAX_TILES = 16  # more than a step's tokens can hold, at the usual 256 a tile
_MAX_SQUARES = 16384  # at native resolution, where each is a token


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
    for _, layer in nodes_of(graph, ops.DeltaNet):
        sizes = layer.spec.key_dim, layer.spec.value_dim
        if any(size % 16 or size > recurrent.MAX_HEAD_DIM for size in sizes) or layer.spec.taps > recurrent.MAX_TAPS:
            raise UsageError(
                f"The {key.target} target needs a recurrent layer's heads to be multiples of 16, up to "
                f"{recurrent.MAX_HEAD_DIM}, and up to {recurrent.MAX_TAPS} taps. This model's keys, values and taps "
                f"are {sizes[0]}, {sizes[1]} and {layer.spec.taps}. Use --target onnx."
            )
    check_mixture_limits(graph, key)
    for node in filter(has_kernel, graph):
        makers = {value: value.producer() for value in (*inputs_of(node), *node.outputs)}
        activations = (value for value, maker in makers.items() if maker and not isinstance(op_of(maker), ops.Route))
        for value in activations:
            width = shape_of(inputs_of(node)[1])[0] if isinstance(op_of(node), ops.RMSNorm) else shape_of(value)[1]
            if width % 8 and not _only_gives_logits(value):
                raise UsageError(
                    f"The {key.target} target needs widths that are multiples of 8, and that of {value.name} is "
                    f"{width}. Use --target onnx."
                )


def _only_gives_logits(value: ir.Value) -> bool:
    """Whether the value is the logits, or a rank's part of them.

    No kernel of ours reads those in vectors, so any width will do.
    """
    return value.is_graph_output() or all(
        isinstance(op_of(node), ops.AllGather) and node.outputs[0].is_graph_output() for node in value.consumers()
    )


def has_kernel(node: ir.Node) -> bool:
    """Whether one of our kernels runs it, rather than a collective or a torch op."""
    match op := op_of(node):
        case ops.Linear():
            return op.quantised
        case ops.RMSNorm():
            return True  # the torch op of that name is for released artifacts
    return not isinstance(op, ops.Collective) and node.op_type not in TORCH_OPS


def kernel_caches(graph: ir.Graph) -> dict[str, Cache]:
    """The pools as the kernels keep them: 16-bit elements, whatever a row packs into those."""
    return {
        name_of(inputs_of(node)[index]): replace(cache, head_dim=cached_width(op.spec))
        for node, op in nodes_of(graph, ops.Attention)
        for index, cache in op.state.items()
    }


def gemm_shape(node: ir.Node) -> GemmShape | None:
    """The GEMM of a quantised linear, gated or not. None for any other node."""
    op, gate, limit = op_of(node), None, 0.0
    if isinstance(op, ops.GatedLinear | ops.AdaptedLinear):
        gate, limit = (op.glu.function, op.glu.limit) if op.glu else (gate, limit)
        op = op.linear
    if not isinstance(op, ops.Linear) or not op.quantised:
        return None
    x, *operands = map(shape_of, _without_adapters(node))
    parts, bias = op.split_operands(operands)
    return GemmShape(parts[0][0], x[1], op.format, op.activations, bool(bias), gate, limit)


def _without_adapters(node: ir.Node) -> list[ir.Value]:
    return inputs_of(node)[: -3 if isinstance(op_of(node), ops.AdaptedLinear) else None]


def _low_rank_shape(node: ir.Node, op: ops.LowRankUpdate) -> LowRankShape:
    a, b, _ = map(shape_of, inputs_of(node)[-3:])
    return LowRankShape(op.widths, k=a[2], rank=b[2])


class KernelLowering:
    """Gathers one plan's kernels, and the weights that they read, as nodes are lowered."""

    def __init__(self, graph: ir.Graph, key: PlanKey, tune: bool = False) -> None:
        """With `tune`, a plan for this machine's card takes the GEMM configs that are fastest on it."""
        assert key.arch is not None
        self._graph, self._key, self._window = graph, key, window_of(graph, key)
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
        if shape := gemm_shape(node):
            x, *stored = _without_adapters(node)
            adapters = map(name_of, inputs[1 + len(stored) :])
            return [name_of(x), *self._bind_linear(name_of(node), shape, stored), *adapters]
        if isinstance(op, ops.Experts):
            held, shapes = op.split_operands(inputs[3:]), experts_shape(node, op)
            return [
                *map(name_of, inputs[:3]),
                *self._bind_linear(f"{node.name}.gate_up", shapes.gate_up, held.gate_up),
                *self._bind_linear(f"{node.name}.down", shapes.down, held.down),
                *(self._bind(name_of(x), "dense", [x]) for x in (*held.orders, *held.first)),
            ]
        layouts = ("float32" if index in op.float32_inputs else "dense" for index in range(len(inputs)))
        names = [
            self._bind(name_of(x), layout, [x]) if x.is_initializer() else name_of(x)
            for x, layout in zip(inputs, layouts, strict=True)
        ]
        if isinstance(op, ops.DeltaNet):
            [(layout, _)] = recurrent.gates_gemm(op.spec, shape_of(inputs[0])[1]).layouts.values()
            self._bind(names[1], layout, inputs[1:2])
        if isinstance(op, ops.Attention) and op.spec.window and self._window:
            names[names.index(PAGE_TABLE)] = WINDOW_TABLE
        return names

    def lower_sampler(self) -> dict[str, bytes]:
        """Adds the sampling kernels, if the graph is a decoder, and gives the file that launches them."""
        [first, *_] = self._graph.outputs
        if first.name == LOGITS and shape_of(first)[1] <= MAX_VOCABULARY and self._graph.name != DRAFT_GRAPH:
            return {SAMPLER_FILE: serde.encode(sampler(self.kernels, MAX_SEQUENCES))}
        return {}

    def plan(self, max_pages: int | None = None) -> Plan:
        return make_plan(
            self._graph,
            self._key,
            weights=self.weights,
            caches=kernel_caches(self._graph),
            window=self._window,
            page_size=PAGE_SIZE,
            max_tokens=MAX_TOKENS,
            max_sequences=MAX_SEQUENCES,
            max_pages=max_pages,
            # One row past a limit is the next variant's most awkward case.
            probe_rows=tuple(sorted({1, 2, *(limit + 1 for limit in self._row_limits)})),
            max_tiles=_MAX_SQUARES if nodes_of(self._graph, ops.GroupAttention) else MAX_TILES,
        )

    def _routine(self, node: ir.Node) -> Routine:
        kernels = self.kernels
        if shape := gemm_shape(node):
            tuned = fastest_configs(kernels.architecture, kernels.dtype, shape) if self._tune else None
            if isinstance(op := op_of(node), ops.AdaptedLinear):
                return adapted_gemm(kernels, shape, _low_rank_shape(node, op.update), tuned)
            return gemm(kernels, shape, tuned)
        inputs, width = [shape_of(value) for value in inputs_of(node)], shape_of(node.outputs[0])[1]
        match op := op_of(node):
            case ops.Attention():
                return attention(kernels, op.spec, self._window if op.spec.window else 0)
            case ops.DeltaNet():
                return recurrent.delta_net(kernels, op.spec, hidden=inputs[0][1])
            case ops.Route():
                return route(kernels, router_shape(node, op))
            case ops.Experts():
                return experts(kernels, experts_shape(node, op))
            case ops.LowRankUpdate():
                return low_rank_update(kernels, _low_rank_shape(node, op))
            case ops.Gather():
                return elementwise.gather(kernels, width)
            case ops.GatherShard():
                return elementwise.gather_shard(kernels, width, table_rows=inputs[0][0])
            case ops.Splice():
                return elementwise.splice(kernels, width, inputs[1][1], op.start, op.adds)
            case ops.GLU():
                return elementwise.glu(kernels, width, op.function, op.limit)
            case ops.Gate():
                return elementwise.gate(kernels, width, op.function)
            case ops.LayerInput():
                return elementwise.columns(kernels, inputs[0][1], op.start, op.end)
            case ops.SoftCap():
                return elementwise.soft_cap(kernels, width, op.limit)
            case ops.LearntScale():
                return elementwise.learnt_scale(kernels, width)
            case ops.Scale():
                return elementwise.scale_add(kernels, width, op.factor, add=False)
            case ops.Add():
                return elementwise.scale_add(kernels, width, op.scale, add=True)
            case ops.RMSNorm():
                return elementwise.rms_norm(kernels, width, op.epsilon, add=False, runs=width // inputs[1][0])
            case ops.AddRMSNorm():
                return elementwise.rms_norm(kernels, width, op.epsilon, add=True, scale=op.scale)
            case ops.Permute():
                return elementwise.permute(kernels, inputs[0][1], width)
            case ops.Concat():
                return elementwise.concat(kernels, [part[1] for part in inputs])
        raise CheckError(f"No kernel implements {node.name} ({node.op_type}). This is a fault in lmkiln.")

    def _bind_linear(self, name: str, shape: GemmShape, stored: Iterable[ir.Value]) -> list[str]:
        parts = dict(zip((*shape.format.part_names, "bias"), stored, strict=False))
        return [
            self._bind(f"{name}.kernel_{operand}", layout, (parts[part] for part in names))
            for operand, (layout, names) in shape.layouts.items()
        ]

    def _bind(self, name: str, layout: str, sources: Iterable[ir.Value]) -> str:
        self.weights[name] = Binding(layout, tuple(map(name_of, sources)))
        return name
