"""The IR in standard ONNX ops. A target says how weights get in, and how a 4-bit linear is spelt."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from lmkiln.artifacts.plans import DTYPES, LOGITS, NEW_ROWS, PAGE_TABLE, Binding, Plan, PlanKey
from lmkiln.compiler.backends.builder import OnnxBuilder
from lmkiln.compiler.backends.gathered_attention import gathered_attention
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import caches_of, inputs_of, name_of, op_of, shape_of, weight_of
from lmkiln.errors import CheckError
from lmkiln.plugins.layouts import LAYOUTS

FLOAT = ir.DataType.FLOAT

PAGE_SIZE = 32
_MAX_TOKENS = 512  # a step's scores are all in memory at once
_MAX_SEQUENCES = 64
_PROBE_ROWS = (1, 5)  # libraries have one path for a single row, and another for more


class StandardLowering(ABC):
    def __init__(self, source: ir.Graph, key: PlanKey, page_size: int, opsets: dict[str, int]) -> None:
        self.source = source
        self.page_size = page_size
        self.torch_dtype = DTYPES[key.dtype]
        self.dtype = from_torch_dtype(self.torch_dtype)
        self.op = OnnxBuilder(str(key), opsets)
        self.bindings: dict[str, Binding] = {}
        self._values: dict[str, ir.Value] = {}

    @abstractmethod
    def declare_weight(self, name: str, binding: Binding, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value: ...

    @abstractmethod
    def lower_special(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """The outputs of a node that this target spells its own way."""

    def run(self) -> ir.Graph:
        for node in self.source:
            outputs = self.lower_special(node) or self._lower(node)
            self._values |= zip(map(name_of, node.outputs), outputs, strict=True)
        self.op.output(self._values[LOGITS], LOGITS, self.dtype, shape_of(self.source.outputs[0]))
        return self.op.graph

    def plan(self, max_pages: int | None = None) -> Plan:
        caches = caches_of(self.source)
        return Plan(self.bindings, caches, self.page_size, _MAX_TOKENS, _MAX_SEQUENCES, _PROBE_ROWS, max_pages)

    def op_counts(self) -> dict[str, int]:
        return dict(Counter(node.op_type for node in self.op.graph).most_common())

    def value(self, source: ir.Value) -> ir.Value:
        """What stands for a value of the IR. Inputs are declared on first use, so unused ones are left out."""
        name = name_of(source)
        if source.is_initializer():
            return self.weight(name, Binding("dense", (name,)))
        if name not in self._values:
            shape = [self.page_size if size == "page_size" else size for size in shape_of(source)]
            self._values[name] = self.op.input(name, self.dtype if source.dtype == FLOAT else ir.DataType.INT32, shape)
        return self._values[name]

    def weight(self, name: str, binding: Binding) -> ir.Value:
        if name not in self._values:
            stored = (weight_of(self.source.initializers[source]) for source in binding.sources)
            blanks = (torch.empty(weight.shape.numpy(), dtype=weight.torch_dtype, device="meta") for weight in stored)
            laid_out = LAYOUTS[binding.layout](self.torch_dtype, *blanks)
            self._values[name] = self.declare_weight(name, binding, from_torch_dtype(laid_out.dtype), laid_out.shape)
        return self._values[name]

    def with_bias(self, x: ir.Value, bias: Sequence[ir.Value]) -> ir.Value:
        return self.op("Add", x, self.value(bias[0])) if bias else x

    def widen(self, x: ir.Value) -> ir.Value:
        return x if self.dtype == FLOAT else self.op("Cast", x, to=FLOAT)

    def narrow(self, x: ir.Value) -> ir.Value:
        return x if self.dtype == FLOAT else self.op("Cast", x, to=self.dtype)

    def attention_product(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """In float32, because scores can overflow float16."""
        return self.op("MatMul", a, b)

    def _lower(self, node: ir.Node) -> Sequence[ir.Value]:
        op, sources = self.op, inputs_of(node)
        x, width = self.value(sources[0]), shape_of(node.outputs[0])[1]
        match kind := op_of(node):
            case ops.Gather() | ops.Add():
                return [op(node.op_type, x, self.value(sources[1]))]
            case ops.Split():
                return op.split(x, kind.widths)
            case ops.Linear():
                return [op("Gemm", *map(self.value, sources), transB=1)]
            case ops.SwiGLU():
                gate, up = op.split(self.widen(x), [width, width])
                return [self.narrow(op("Mul", op("Mul", gate, op("Sigmoid", gate)), up))]
            case ops.RMSNorm():
                return [self.narrow(self._rms_norm(self.widen(x), sources[1], width, kind.epsilon))]
            case ops.Rotary():
                return [self.narrow(self._rotary(self.widen(x), self.value(sources[1]), kind.frequencies))]
            case ops.PagedAttention():
                return [self._attention(*sources[:5])]
        raise CheckError(f"No standard ops implement {node.name} ({node.op_type}). This is a fault in lmkiln.")

    def _rms_norm(self, x: ir.Value, gain: ir.Value, width: int, epsilon: float) -> ir.Value:
        op, [length] = self.op, shape_of(gain)
        if length != width:
            return op("Reshape", self._rms_norm(op("Reshape", x, [-1, length]), gain, length, epsilon), [-1, width])
        mean_square = op("ReduceMean", op("Pow", x, op.constant(2, FLOAT)), [-1])
        normalised = op("Div", x, op("Sqrt", op("Add", mean_square, op.constant(epsilon, FLOAT))))
        return op("Mul", normalised, self.widen(self.value(gain)))

    def _rotary(self, x: ir.Value, positions: ir.Value, frequencies: tuple[float, ...]) -> ir.Value:
        op, half = self.op, len(frequencies)
        # Negating the first half's angles gives its sines the minus sign that a rotation needs.
        signed = op.constant([[-frequency for frequency in frequencies], frequencies], FLOAT)
        angles = op("Mul", op("Reshape", op("Cast", positions, to=FLOAT), [-1, 1, 1, 1]), signed)
        halves = op("Reshape", x, [0, -1, 2, half])
        swapped = op("Gather", halves, [1, 0], axis=2)
        turned = op("Add", op("Mul", halves, op("Cos", angles)), op("Mul", swapped, op("Sin", angles)))
        return op("Reshape", turned, [0, -1])

    def _attention(self, q: ir.Value, k: ir.Value, v: ir.Value, cache: ir.Value, positions: ir.Value) -> ir.Value:
        op = self.op
        _, _, kv_heads, _, head_dim = shape_of(cache)
        group = shape_of(q)[1] // shape_of(k)[1]
        page_table = next(self.value(value) for value in self.source.inputs if value.name == PAGE_TABLE)
        q, k, v, positions = map(self.value, (q, k, v, positions))

        new_rows = op("Reshape", op("Concat", k, v, axis=1), [-1, 2, kv_heads, head_dim])
        op.output(new_rows, name_of(cache) + NEW_ROWS, self.dtype, ["tokens", 2, kv_heads, head_dim])
        slabs = op.input(name_of(cache), self.dtype, ["slabs", self.page_size, head_dim])
        heads = (kv_heads, group, head_dim)
        return self.narrow(
            gathered_attention(op, self.widen, self.attention_product, q, k, v, slabs, positions, page_table, heads)
        )
