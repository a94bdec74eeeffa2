"""The IR as the ONNX networks that TensorRT builds its engines from."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype

from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.plans import IN_PLACE, WINDOW_TABLE, Binding, PlanKey
from lmkiln.artifacts.programs.cuda import ROWS, Routine
from lmkiln.compiler.backends.base import count_ops
from lmkiln.compiler.backends.cuda.lowering import (
    KernelLowering,
    gemm_shape,
    kernel_caches,
)
from lmkiln.compiler.backends.onnx import lowering
from lmkiln.compiler.backends.onnx.lowering import StandardLowering
from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, shape_of, states_of, weight_of
from lmkiln.compiler.ir.ops.adapters import LowRankUpdate
from lmkiln.compiler.ir.ops.attention import Attention
from lmkiln.compiler.ir.ops.collective import AllGather, Collective
from lmkiln.compiler.ir.ops.experts import Experts
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.ops.recurrent import DeltaNet
from lmkiln.compiler.ir.ops.routing import Route
from lmkiln.plugins.ops.attention import PAGE_SIZE
from lmkiln.plugins.tensorrt import spec

WINDOW_PAGES = "window_pages"  # names the first size of the windowed pools

_TYPE_NAMES = {
    ir.DataType.FLOAT: "FLOAT",
    ir.DataType.FLOAT16: "HALF",
    ir.DataType.BFLOAT16: "BF16",
    ir.DataType.INT32: "INT32",
}


class PluginLowering(StandardLowering):
    """Lowers quantised linears, attention, recurrent layers, mixtures and adapters to our plugins.

    Weights are inputs, so the engine builds from shapes alone.
    """

    def __init__(self, source: ir.Graph, key: PlanKey, tune: bool = False) -> None:
        super().__init__(source, key, PAGE_SIZE, {spec.NAMESPACE: 1})
        self.kernels = KernelLowering(source, key, tune)
        self.caches = kernel_caches(source)
        self._states = states_of(source)
        self.routines: list[Routine] = []
        self.parts: list[spec.Part] = []
        self._plugins: dict[ir.Node, Callable[..., spec.PluginSpec]] = {}
        self._labels: dict[ir.Node, str] = {}

    def declare_weight(self, name: str, binding: Binding, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        self.kernels.weights[name] = binding
        return self.op.input(name, dtype, shape)

    def value(self, source: ir.Value) -> ir.Value:
        """A pool has the kernels' row width, which is not the head's where it is quantised."""
        if (name := name_of(source)) not in self._values:
            if cache := self.caches.get(name):
                shape = (
                    WINDOW_PAGES if cache.window and self.window else "pages",
                    2,
                    cache.kv_heads,
                    PAGE_SIZE,
                    cache.head_dim,
                )
                self._values[name] = self.op.input(name, self.dtype, shape)
            elif state := self._states.get(name):
                self._values[name] = self.op.input(name, from_torch_dtype(state.element(self.key)), shape_of(source))
        return super().value(source)

    def lower_special(self, node: ir.Node) -> Sequence[ir.Value] | None:
        op = op_of(node)
        if not (
            isinstance(op, Collective | Attention | DeltaNet | Route | Experts | LowRankUpdate) or gemm_shape(node)
        ):
            return None
        kind = node.op_type if isinstance(op, Collective) else spec.KERNEL_PLUGIN
        routine, operands = self._routine(node)
        inputs = [self._operand(node, name) for name in operands]
        in_place = tuple(index for index in op.state if index not in op.side_inputs)
        identity = {"plugin_namespace": spec.NAMESPACE, "plugin_version": spec.PLUGIN_VERSION}
        outputs = self.op.node(kind, inputs, len(node.outputs) + len(in_place), spec.NAMESPACE, **identity)
        for output, pool in zip(outputs[len(node.outputs) :], (inputs[index] for index in in_place), strict=True):
            self.op.output(output, name_of(pool) + IN_PLACE, pool.dtype or self.dtype, shape_of(pool))
        plugin = self.op.graph[-1]
        plugin.name, self._labels[plugin] = node.name, op.label
        types = tuple(_TYPE_NAMES[value.dtype or self.dtype] for value in inputs)
        widths = op.widths if isinstance(op, AllGather) else ()
        self._plugins[plugin] = functools.partial(
            spec.PluginSpec, routine=routine, input_types=types, in_place=in_place, widths=widths
        )
        if routine.variants and routine not in self.routines:
            self.routines.append(routine)
        if isinstance(op, Route | Experts):
            self.parts.append(
                spec.Part(self.routines.index(routine), tuple(operands), tuple(map(name_of, node.outputs)))
            )
        return outputs[: len(node.outputs)]

    def op_counts(self) -> dict[str, int]:
        """A plugin counts under the op that it runs."""
        return count_ops(self._labels.get(node, node.op_type) for node in self.op.graph)

    def attach_specs(self, kernels: str) -> tuple[str, ...]:
        """Returns the plugin nodes' names. This comes last, since `kernels` names the cubins of them all."""
        for node, make_spec in self._plugins.items():
            content = make_spec(kernels=kernels).encode()
            node.attributes.add(ir.AttrTensor(spec.FIELD, ir.Tensor(np.frombuffer(content, np.int8))))
        return tuple(map(name_of, self._plugins))

    def _operand(self, node: ir.Node, name: str) -> ir.Value:
        if name in self.kernels.weights:
            return self.weight(name, self.kernels.weights[name])
        if name == WINDOW_TABLE:
            return self.window_table
        return self.value(next(value for value in inputs_of(node) if value.name == name))

    def _routine(self, node: ir.Node) -> tuple[Routine, list[str]]:
        if not isinstance(op_of(node), Collective):
            return self.kernels.lower(node)
        shapes_alone = Routine(("x",), {"out": shape_of(node.outputs[0])[1]}, {ROWS: (0, 0)}, variants=())
        return shapes_alone, self.kernels.operands(node)


class PluginFreeLowering(StandardLowering):
    """Lowers to standard layers. Weights are constants, so the engine needs nothing of ours."""

    gathers_late = True

    def __init__(self, source: ir.Graph, key: PlanKey) -> None:
        super().__init__(source, key, lowering.PAGE_SIZE, {})

    def declare_weight(self, name: str, binding: Binding, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        def load() -> ir.TensorProtocol:
            stored = (weight_of(self.source.initializers[source]).load().cpu() for source in binding.sources)
            tensor = LAYOUTS[binding.layout](self.torch_dtype, *stored).contiguous()
            return (
                ir.PackedTensor(tensor.flatten().numpy(), dtype, shape=shape)
                if dtype == ir.DataType.INT4
                else TorchTensor(tensor)
            )

        if binding.layout == "signed_codes":
            dtype, shape = ir.DataType.INT4, (shape[0], 2 * shape[1])
        return self.op.initializer(ir.LazyTensor(load, dtype, ir.Shape(shape), name=name))

    def int8_product(self, levels: ir.Value, codes: ir.Value, scales: ir.Value) -> ir.Value:
        """TensorRT takes only constant scales, so the activations come scaled, and are quantised with a step of 1."""
        op, one, zero = self.op, self.op.constant(1, lowering.FLOAT), self.op.constant(0, ir.DataType.INT8)
        x = op("DequantizeLinear", op("QuantizeLinear", levels, one, zero), one, zero)
        weight = self.weight(name_of(codes), Binding("transposed", (name_of(codes),)))
        steps = self.weight(name_of(scales), Binding("float32", (name_of(scales),)))
        return op("MatMul", x, op("DequantizeLinear", weight, steps, axis=1))

    def lower_special(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """TensorRT's INT4 has no zero points, and (code - zero) = (code - 8) + (8 - zero). The last is per group."""
        if not isinstance(kind := op_of(node), Linear) or not isinstance(kind.format, Int4):
            return None
        x, codes, scales, zeros, *bias = inputs_of(node)
        op, x, size = self.op, self.value(x), kind.format.group_size
        signed = self.weight(name_of(codes), Binding("signed_codes", (name_of(codes),)))
        steps = self.weight(name_of(scales), Binding("transposed", (name_of(scales),)))
        offsets = self.weight(name_of(zeros), Binding("signed_offsets", (name_of(scales), name_of(zeros))))
        product = op("MatMul", x, op("DequantizeLinear", signed, steps, axis=0, block_size=size))
        group_sums = op("ReduceSum", op("Reshape", self.widen(x), [0, -1, size]), [-1], keepdims=0)
        # Not in float32: TensorRT-RTX 1.6 gives wrong values where a SwiGLU reads that sum with no bias between.
        return [self.with_bias(op("Add", product, self.narrow(op("MatMul", group_sums, offsets))), bias)]


class TuringLowering(PluginFreeLowering):
    """The plugin-free form for sm_75, where TensorRT-RTX has neither INT4 nor float32 products, and all are float16."""

    def attention_product(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.widen(self.op("MatMul", self.narrow(a), self.narrow(b)))

    def int8_product(self, levels: ir.Value, codes: ir.Value, scales: ir.Value) -> ir.Value:
        """A float16 product of INT8 layers gives infinities. Dividing the activations by 128 is exact, and keeps
        the sums small."""
        op, sources = self.op, (name_of(codes), name_of(scales))
        weight = self.weight(name_of(codes), Binding(Int8().dequantised_layout, sources))
        product = op("Gemm", self.narrow(op("Mul", levels, op.constant(1 / 128, lowering.FLOAT))), weight, transB=1)
        return op("Mul", self.widen(product), op.constant(128, lowering.FLOAT))

    def lower_special(self, node: ir.Node) -> Sequence[ir.Value] | None:
        if not isinstance(kind := op_of(node), Linear) or not isinstance(kind.format, Int4):
            return None
        return [self.dequantised_linear(kind, inputs_of(node))]
