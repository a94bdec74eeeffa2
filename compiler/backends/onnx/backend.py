"""The `onnx` target: standard ops, and ONNX Runtime's MatMulNBits."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from lmkiln.artifacts.formats.base import WeightFormat
from lmkiln.artifacts.formats.fp4 import Fp4
from lmkiln.artifacts.formats.grouped import GroupedIntegers
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.plans import ONNX_FILE, Binding
from lmkiln.compiler.backends.base import Backend, Lowered, LoweringJob
from lmkiln.compiler.backends.onnx.experts import lower_mixture_op
from lmkiln.compiler.backends.onnx.lowering import FLOAT, PAGE_SIZE, StandardLowering
from lmkiln.compiler.ir.graph import DOMAIN, inputs_of, name_of, nodes_of, op_of, shape_of, to_bytes
from lmkiln.compiler.ir.ops.collective import Collective
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.ops.routing import Route

_MICROSOFT = "com.microsoft"


class OnnxLowering(StandardLowering):
    """The standard lowering, with ONNX Runtime's quantised products and with collectives."""

    attends_by_head = True

    def run(self) -> ir.Graph:
        """The session cuts the model at its collectives and mixtures, and passes on the values that are declared."""
        graph = super().run()
        if DOMAIN in graph.opset_imports or nodes_of(self.source, Route):
            for value in (value for node in self.source for value in node.outputs):
                lowered = self.value(value)
                lowered.name, lowered.shape = value.name, value.shape
                lowered.dtype = self.dtype if value.dtype == FLOAT else ir.DataType.INT32
        return graph

    def declare_weight(self, name: str, binding: Binding, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        """A constant, which ONNX Runtime can pre-pack, whose contents the executor supplies."""
        self.bindings[name] = binding
        size = int(math.prod(shape) * dtype.itemsize)
        return self.op.initializer(
            ir.ExternalTensor("supplied-at-load", 0, size, dtype, shape=ir.Shape(shape), name=name)
        )

    def int8_product(self, levels: ir.Value, codes: ir.Value, scales: ir.Value) -> ir.Value:
        """Both sides are unsigned, because uint8 times int8 saturates on x86 CPUs that lack VNNI."""
        op, middle = self.op, self.op.constant(128, ir.DataType.UINT8)
        x = op("Cast", op("Add", levels, op.constant(128, FLOAT)), to=ir.DataType.UINT8)
        weight = self.weight(name_of(codes), Binding("unsigned_transposed", (name_of(codes),)))
        sums = op("Cast", op("MatMulInteger", x, weight, middle, middle), to=FLOAT)
        return op("Mul", sums, self.weight(name_of(scales), Binding("float32", (name_of(scales),))))

    def lower_special(self, node: ir.Node) -> Sequence[ir.Value] | None:
        if isinstance(op := op_of(node), Collective):
            self.op.graph.opset_imports[DOMAIN] = 1
            return self.op.node(node.op_type, [self.value(inputs_of(node)[0])], 1, DOMAIN, **vars(op))
        if outputs := lower_mixture_op(self, node):
            return outputs
        if not isinstance(op, Linear) or not isinstance(op.format, GroupedIntegers | Fp4):
            return None
        x, *stored = inputs_of(node)
        parts, bias = op.split_operands(stored)
        bits, bindings = _nbits_weights(op.format, *map(name_of, parts))
        operands = [self.value(x), *(self.weight(binding.sources[0], binding) for binding in bindings)]
        sizes = {"K": shape_of(x)[1], "N": shape_of(parts[0])[0], "bits": bits, "block_size": op.format.group_size}
        if self.key.int8_products:
            sizes["accuracy_level"] = 4
        return [self.with_bias(self.op.node("MatMulNBits", operands, 1, _MICROSOFT, **sizes)[0], bias)]


def _nbits_weights(format: WeightFormat, codes: str, *others: str) -> tuple[int, list[Binding]]:
    """The bits in which MatMulNBits holds a weight, and its operands. FP4's values are no 4-bit integers."""
    if isinstance(format, Fp4):
        return 8, [Binding(f"{format.name}_nbits_codes", (codes,)), Binding(f"{format.name}_nbits_scales", others)]
    scales, zeros = others
    zero_points = Binding("nbits_zeros" if format.bits == 4 else "dense", (zeros,))
    return format.bits, [Binding("nbits_codes", (codes, zeros)), Binding("dense", (scales,)), zero_points]


def lower(graph: ir.Graph, job: LoweringJob) -> Lowered:
    lowering = OnnxLowering(graph, job.key, PAGE_SIZE, {_MICROSOFT: 1})
    files = {ONNX_FILE: to_bytes(lowering.run())}
    return Lowered(lowering.plan(), files, lowering.op_counts(), {})


BACKEND = Backend(
    check=lambda graph, key: None,
    lower=lower,
    packs=lambda key, format: isinstance(format, GroupedIntegers | Fp4 | Int8),
    tools=lambda key: [],
)
