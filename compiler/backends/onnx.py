"""The `onnx` target: standard ops, and ONNX Runtime's MatMulNBits."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from lmkiln.artifacts.plans import ONNX_FILE, Binding, Plan, PlanKey
from lmkiln.compiler.backends.base import Backend, Lowered
from lmkiln.compiler.backends.standard import StandardLowering
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.graph import caches_of, inputs_of, name_of, op_of, shape_of, to_bytes
from lmkiln.compiler.ir.ops import W4A16Linear

_MICROSOFT = "com.microsoft"
_PAGE_SIZE = 32
_MAX_TOKENS = 512
_MAX_SEQUENCES = 64
_PROBE_ROWS = (1, 5)  # MatMulNBits has one path for a single row, and another for more


class _OnnxLowering(StandardLowering):
    def declare_weight(self, name: str, binding: Binding, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        """A constant, which ONNX Runtime can pre-pack, whose contents the executor supplies."""
        self.bindings[name] = binding
        size = int(math.prod(shape) * dtype.itemsize)
        return self.op.initializer(
            ir.ExternalTensor("supplied-at-load", 0, size, dtype, shape=ir.Shape(shape), name=name)
        )

    def lower_special(self, node: ir.Node) -> Sequence[ir.Value] | None:
        if not isinstance(op := op_of(node), W4A16Linear):
            return None
        x, codes, scales, zeros, *bias = inputs_of(node)
        operands = [
            self.value(x),
            self.weight(name_of(codes), Binding("nbits_codes", (name_of(codes), name_of(zeros)))),
            self.value(scales),
            self.weight(name_of(zeros), Binding("nbits_zeros", (name_of(zeros),))),
        ]
        sizes = {"K": shape_of(x)[1], "N": shape_of(codes)[0], "bits": 4, "block_size": op.group_size}
        return [self.with_bias(self.op.node("MatMulNBits", operands, 1, _MICROSOFT, **sizes)[0], bias)]


def lower(graph: ir.Graph, key: PlanKey, context: int, progress: Progress) -> Lowered:
    lowering = _OnnxLowering(graph, key, _PAGE_SIZE, {_MICROSOFT: 1})
    files = {ONNX_FILE: to_bytes(lowering.run())}
    plan = Plan(lowering.bindings, caches_of(graph), _PAGE_SIZE, _MAX_TOKENS, _MAX_SEQUENCES, _PROBE_ROWS)
    return Lowered(plan, files, lowering.op_counts(), {})


BACKEND = Backend(fusions=frozenset(), check=lambda graph, key: None, lower=lower)
