"""A run of the IR's nodes as one graph of CANN's operators."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.programs.ascend import Port
from lmkiln.compiler.backends.ascend.air import Tensor
from lmkiln.compiler.backends.ascend.attention import Step, rotary
from lmkiln.compiler.backends.ascend.experts import experts, route
from lmkiln.compiler.backends.ascend.operators import Operators
from lmkiln.compiler.backends.ascend.vision import lower_vision_op, patches
from lmkiln.compiler.backends.ascend.weights import Weights
from lmkiln.compiler.backends.base import dtype_of
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, shape_of
from lmkiln.errors import CheckError

_INT4_LAYOUTS = ("ascend_codes", "ascend_scales", "ascend_offsets", "ascend_bias")  # in the order of the op's inputs


def shares_of(gather: ir.Node, dtype: str) -> Port:
    """What HCCL makes of an `AllGather`: every rank's matrix, padded to the widest, one after another."""
    kind, [joined] = op_of(gather), gather.outputs
    assert isinstance(kind, ops.AllGather)
    return Port(f"{name_of(joined)}.shares", dtype, (len(kind.widths), shape_of(joined)[0], max(kind.widths)))


class Lowering:
    """Lowers the nodes between two collectives."""

    def __init__(self, nodes: Sequence[ir.Node], weights: Weights, route: str, context: int) -> None:
        self.op = Operators()
        self._weights = weights
        self._route = route
        self._context = context
        self._made: dict[ir.Value, Tensor] = {}
        for node in nodes:
            self._made |= zip(node.outputs, self._lower(node), strict=True)

    def value(self, source: ir.Value) -> Tensor:
        """What stands for a value of the IR. One that these nodes do not make is an input."""
        if source in self._made:
            return self._made[source]
        if source.is_initializer():
            return self._weights.whole(self.op, [source])
        return self.op.input(name_of(source), dtype_of(source, self._weights.dtype), shape_of(source))

    def _lower(self, node: ir.Node) -> Sequence[Tensor]:
        op, sources, shape = self.op, inputs_of(node), shape_of(node.outputs[0])
        if isinstance(kind := op_of(node), ops.AllGather):  # its input stayed in the graph before this one
            return [self._join(shares_of(node, self._weights.dtype), kind.widths)]
        x, others = self.value(sources[0]), map(self.value, sources[1:])  # lazy, as a few ops lay theirs out otherwise
        match kind:
            case ops.GatherShard():
                return [self._gather_shard(x, *others)]
            case ops.Gather():
                return [op.gather(x, next(others), axis=0)]
            case ops.Permute():
                return [op.gather(x, next(others), axis=1)]
            case ops.Add():
                return [op.binary("Add", op.scale(x, kind.scale), next(others))]
            case ops.Scale():
                return [op.scale(x, kind.factor)]
            case ops.Split():
                return op.split(x, kind.widths)
            case ops.Concat():
                return [op.concat([x, *others])]
            case ops.RMSNorm():
                return [self._rms_norm(x, next(others), kind.epsilon)]
            case ops.LayerNorm():
                return [op.layer_norm(x, next(others), next(others), kind.epsilon)]
            case ops.AddRMSNorm():
                return op.add_rms_norm(op.scale(x, kind.scale), next(others), next(others), kind.epsilon)
            case ops.Linear(format=Int4()):
                return [self._int4_linear(x, sources[1:], shape[1])]
            case ops.Linear(format=Int8()):
                _, codes, scales, *bias = sources
                steps = self._weights.whole(op, [scales], "float32")
                return [op.int8_matmul(x, self.value(codes), steps, *map(self.value, bias))]
            case ops.Linear(activations="float"):
                parts, biases = kind.split_operands(sources[1:])
                layout = kind.format.dequantised_layout if kind.quantised else "dense"
                return [op.matmul(x, self._weights.whole(op, parts, layout), *map(self.value, biases))]
            case ops.GLU():
                return [op.glu(kind, x)]
            case ops.GELU():
                return [op.unary("GeluV2", x, approximate=kind.approximate)]  # CANN's `Gelu` is an approximation
            case ops.Rotary():
                return [rotary(op, kind, x, next(others))]
            case ops.PagedAttention():
                return [self._attention(kind.spec, sources)]
            case ops.Route():
                return route(op, kind, x, *(self._weights.whole(op, [source], "float32") for source in sources[1:]))
            case ops.Experts():
                return [experts(op, self._weights, kind, sources, self.value)]
            case ops.Patches():
                return [patches(op, kind, x, self._weights.dtype, shape)]
        if lowered := lower_vision_op(op, kind, [x, *others], shape):
            return [lowered]
        raise CheckError(f"No operators of CANN implement {node.name} ({node.op_type}). This is a fault in lmkiln.")

    def _join(self, shares: Port, widths: Sequence[int]) -> Tensor:
        op, (ranks, rows, widest) = self.op, shares.shape
        padded = op.transpose(op.input(shares.buffer, shares.dtype, shares.shape), 1, 0, 2)
        joined = op.reshape(padded, rows, ranks * widest)
        if min(widths) == widest:
            return joined
        return op.concat([op.columns(joined, rank * widest, width) for rank, width in enumerate(widths)])

    def _gather_shard(self, table: Tensor, rows: Tensor, first: Tensor) -> Tensor:
        op = self.op
        wanted = op.binary("Sub", rows, first)
        nearest = op.binary("Minimum", op.binary("Maximum", wanted, op.constant(0)), op.constant(table.shape[0] - 1))
        is_here = op.cast(op.binary("Equal", wanted, nearest, "bool"), table.dtype)
        return op.binary("Mul", op.gather(table, nearest, axis=0), op.reshape(is_here, *rows.shape, 1))

    def _rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        op, (rows, width), [length] = self.op, x.shape, gain.shape
        runs = x if length == width else op.reshape(x, rows, width // length, length)
        return op.reshape(op.rms_norm(runs, gain, epsilon), rows, width)

    def _int4_linear(self, x: Tensor, weight: Sequence[ir.Value], outputs: int) -> Tensor:
        op = self.op
        stacks = [self._weights.pieces(op, *part) for part in zip(weight, _INT4_LAYOUTS, strict=False)]
        padded = op.concat([op.int4_matmul(x, *piece) for piece in zip(*stacks, strict=True)])
        return op.columns(padded, 0, outputs)

    def _attention(self, spec: AttentionSpec, sources: Sequence[ir.Value]) -> Tensor:
        assert spec.kv_bits == 16
        q, k, v, pool, positions, _, table = sources[:7]
        sinks = self._weights.whole(self.op, sources[-1:], "float32") if spec.sinks else None
        step = Step(self.op, self._route, self.value(positions), self.value(table))
        spec = replace(spec, window=spec.window if spec.window < self._context else 0)
        return step.attend(self.value(q), self.value(k), self.value(v), name_of(pool), spec, sinks)
