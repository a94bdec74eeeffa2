"""The IR in standard ONNX ops. A target says how weights get in, and how quantised linears are spelt."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.tensor_adapters import from_torch_dtype

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.formats.activations import INT8, SMALLEST_SCALE
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.plans import DTYPES, WINDOW_TABLE, Binding, Cache, Plan, PlanKey, RecurrentState
from lmkiln.artifacts.sharding import Span
from lmkiln.compiler.backends.base import WINDOW_TABLE_SPEC, count_ops, laid_out_blank, make_plan
from lmkiln.compiler.backends.onnx.adapters import low_rank_update
from lmkiln.compiler.backends.onnx.attention import gathered_attention
from lmkiln.compiler.backends.onnx.builder import OnnxBuilder
from lmkiln.compiler.backends.onnx.kv_cache import CACHES, FloatCache
from lmkiln.compiler.backends.onnx.recurrent import StatePool, causal_conv, delta_rule
from lmkiln.compiler.backends.onnx.vision import lower_vision_op
from lmkiln.compiler.backends.targets import window_of
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import inputs_of, make_node, name_of, nodes_of, op_of, shape_of, weight_of
from lmkiln.compiler.ir.ops.basic import CLAMPED_SLOPE
from lmkiln.errors import CheckError

FLOAT = ir.DataType.FLOAT

PAGE_SIZE = 32
_MAX_TOKENS = 512  # a step's scores are all in memory at once
_MAX_SEQUENCES = 64
_MAX_TILES = 4  # likewise a tile's
MAX_SQUARES = 4096  # and those of an image at native resolution
_PROBE_ROWS = (1, 5)  # libraries have one path for a single row, and another for more


class StandardLowering(ABC):
    """Lowers a graph to standard ONNX ops. `onnx` and `tensorrt` subclass it."""

    gathers_late = False  # whether attention must be kept from gathering its history before its layer's turn
    attends_by_head = False  # in a tower at native resolution, for a library that would hold every head's scores

    def __init__(self, source: ir.Graph, key: PlanKey, page_size: int, opsets: dict[str, int]) -> None:
        self.source = source
        self.key = key
        self.page_size = page_size
        self.torch_dtype = DTYPES[key.dtype]
        self.dtype = from_torch_dtype(self.torch_dtype)
        self.op = OnnxBuilder(str(key), opsets)
        self.bindings: dict[str, Binding] = {}
        self.caches: dict[str, Cache] = {}
        self.window = window_of(source, key)
        self._written: dict[ir.Value, FloatCache] = {}  # by pool, for the layers that share it
        self._values: dict[str, ir.Value] = {}
        self._pieces: dict[str, tuple[ir.Value, str, Span]] = {}  # by name: rows of a weight, its name, and their span

    @abstractmethod
    def declare_weight(self, name: str, binding: Binding, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value: ...

    @abstractmethod
    def lower_special(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """The outputs of a node that this target spells its own way."""

    def run(self) -> ir.Graph:
        for node in self.source:
            self._values |= zip(map(name_of, node.outputs), self._outputs(node), strict=True)
        for result in self.source.outputs:
            self.op.output(self.value(result), name_of(result), self.dtype, shape_of(result))
        return self.op.graph

    def plan(self, max_pages: int | None = None) -> Plan:
        return make_plan(
            self.source,
            self.key,
            weights=self.bindings,
            caches=self.caches,
            window=self.window,
            page_size=self.page_size,
            max_tokens=_MAX_TOKENS,
            max_sequences=_MAX_SEQUENCES,
            max_pages=max_pages,
            probe_rows=_PROBE_ROWS,
            max_tiles=MAX_SQUARES if nodes_of(self.source, ops.GroupAttention) else _MAX_TILES,
        )

    def op_counts(self) -> dict[str, int]:
        return count_ops(node.op_type for node in self.op.graph)

    def value(self, source: ir.Value) -> ir.Value:
        """What stands for a value of the IR. Inputs are declared on first use, so unused ones are left out."""
        name = name_of(source)
        if source.is_initializer() or name in self._pieces:
            return self.weight(name, Binding("dense", (name,)))
        if name not in self._values:
            shape = [self.page_size if size == "page_size" else size for size in shape_of(source)]
            assert source.dtype is not None
            self._values[name] = self.op.input(name, self.dtype if source.dtype == FLOAT else source.dtype, shape)
        return self._values[name]

    def weight(self, name: str, binding: Binding) -> ir.Value:
        if name not in self._values:
            if name in self._pieces:
                stored, stacks, spans = zip(*map(self._pieces.__getitem__, binding.sources), strict=True)
                binding = Binding(binding.layout, stacks, spans[0])
            else:
                stored = tuple(self.source.initializers[source] for source in binding.sources)
            laid_out = laid_out_blank(binding.layout, self.key.dtype, stored)
            self._values[name] = self.declare_weight(name, binding, from_torch_dtype(laid_out.dtype), laid_out.shape)
        return self._values[name]

    def float32_weight(self, source: ir.Value) -> ir.Value:
        return self.weight(name_of(source), Binding("float32", (name_of(source),)))

    def linear_of_rows(
        self, kind: ops.Linear, x: ir.Value, width: int, operands: Sequence[ir.Value], rows: Span
    ) -> ir.Value:
        """A linear over some rows of its operands. They become weights of their own, which a library can pre-pack."""
        inputs = [ir.val(f"{operands[0].name}.{rows[0]}.x", FLOAT, (None, width))]
        self._values[name_of(inputs[0])] = x
        for operand in operands:
            name = f"{operand.name}.{rows[0]}"
            piece = weight_of(operand).rows(name, *rows)
            inputs.append(ir.val(name, piece.dtype, piece.shape, const_value=piece))
            self._pieces[name] = inputs[-1], name_of(operand), rows
        return self._outputs(make_node(kind, inputs, f"{inputs[0].name}.product"))[0]

    def with_bias(self, x: ir.Value, bias: Sequence[ir.Value]) -> ir.Value:
        return self.op("Add", x, self.value(bias[0])) if bias else x

    def widen(self, x: ir.Value) -> ir.Value:
        return self.op.cast(x, self.dtype, FLOAT)

    def narrow(self, x: ir.Value) -> ir.Value:
        return self.op.cast(x, FLOAT, self.dtype)

    def int8_product(self, levels: ir.Value, codes: ir.Value, scales: ir.Value) -> ir.Value:
        """float32 whole numbers, from -127 to 127, times the IR's int8 weight. The result is float32."""
        raise CheckError(f"The plan {self.key} has no int8 product. This is a fault in lmkiln.")

    def attention_product(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """A matrix product within attention. It is float32, because scores can overflow float16."""
        return self.op("MatMul", a, b)

    def dequantised_linear(self, kind: ops.Linear, sources: Sequence[ir.Value]) -> ir.Value:
        """A plain product, with the weight expanded to the plan's type at load. It leaves activations unrounded."""
        parts, bias = kind.split_operands(sources[1:])
        binding = Binding(kind.format.dequantised_layout if kind.quantised else "dense", tuple(map(name_of, parts)))
        weight = self.weight(binding.sources[0], binding)
        return self.op("Gemm", self.value(sources[0]), weight, *map(self.value, bias), transB=1)

    def _outputs(self, node: ir.Node) -> Sequence[ir.Value]:
        return self.lower_special(node) or self._lower(node)

    def _lower(self, node: ir.Node) -> Sequence[ir.Value]:
        op, sources = self.op, inputs_of(node)
        x, width = self.value(sources[0]), shape_of(node.outputs[0])[1]
        match kind := op_of(node):
            case ops.Gather():
                return [op("Gather", x, self.value(sources[1]))]
            case ops.GatherShard():
                return [self._gather_shard(*sources)]
            case ops.Add():
                return [op("Add", self._scaled(x, kind.scale), self.value(sources[1]))]
            case ops.Scale():
                return [self._scaled(x, kind.factor)]
            case ops.LearntScale():
                return [self.narrow(op("Mul", self.widen(x), self.float32_weight(sources[1])))]
            case ops.SoftCap():
                limit = op.constant(kind.limit, FLOAT)
                return [self.narrow(op("Mul", op("Tanh", op("Div", self.widen(x), limit)), limit))]
            case ops.LayerInput():
                return [op("Slice", x, [kind.start], [kind.end], [1])]
            case ops.Split():
                return op.split(x, kind.widths)
            case ops.Concat():
                return [op("Concat", *map(self.value, sources), axis=1)]
            case ops.Permute():
                return [op("Gather", x, self.value(sources[1]), axis=1)]
            case ops.Linear(format=Int8()):
                return [self.with_bias(self.narrow(self._w8a8(self.widen(x), *sources[1:3])), sources[3:])]
            case ops.Linear(activations="float"):
                return [self.dequantised_linear(kind, sources)]
            case ops.LowRankUpdate():
                return [low_rank_update(op, kind.widths, shape_of(sources[3])[2], *map(self.value, sources))]
            case ops.GLU():
                gate, up = op.split(self.widen(x), [width, width])
                return [self.narrow(self._glu(gate, up, kind))]
            case ops.Gate():
                gate = self._activated(kind.function, self.widen(self.value(sources[1])))
                return [self.narrow(op("Mul", gate, self.widen(x)))]
            case ops.GELU():
                return [op("Gelu", x, approximate=kind.approximate)]
            case ops.RMSNorm():
                [length], gain = shape_of(sources[1]), self.widen(self.value(sources[1]))
                return [self.narrow(self._rms_norm(self.widen(x), width, length, kind.epsilon, gain))]
            case ops.BareRMSNorm():
                return [self.narrow(self._rms_norm(self.widen(x), width, kind.length, kind.epsilon))]
            case ops.LayerNorm():
                return [op("LayerNormalization", *map(self.value, sources), epsilon=kind.epsilon)]
            case ops.Rotary():
                return [self.narrow(self._rotary(self.widen(x), self.value(sources[1]), kind))]
            case ops.PagedAttention():
                self._store(kind, *sources[1:4])
                return [self._attention(kind.spec, sources[0], *sources[3:])]
            case ops.CachedAttention():
                return [self._attention(kind.spec, *sources)]
            case ops.CausalConv():
                return [self.narrow(causal_conv(self._pool(node), self.widen(x), self.widen(self.value(sources[-1]))))]
            case ops.DeltaRule():
                inputs = self.widen(x), self.widen(self.value(sources[1])), *map(self.float32_weight, sources[-2:])
                return [self.narrow(delta_rule(self._pool(node), kind.spec, *inputs))]
        values, shapes = [*map(self.value, sources)], [*map(shape_of, sources)]
        lowered = lower_vision_op(op, kind, values, shapes, self.dtype, self.attends_by_head)
        if lowered is None:
            raise CheckError(f"No standard ops implement {node.name} ({kind.label}). This is a fault in lmkiln.")
        return [lowered]

    def _scaled(self, x: ir.Value, factor: float) -> ir.Value:
        """x * factor, computed in float32, which holds the factor exactly."""
        return x if factor == 1 else self.narrow(self.op("Mul", self.widen(x), self.op.constant(factor, FLOAT)))

    def _glu(self, gate: ir.Value, up: ir.Value, kind: ops.GLU) -> ir.Value:
        op = self.op
        if kind.limit:
            low, high, slope, one = (op.constant(x, FLOAT) for x in (-kind.limit, kind.limit, CLAMPED_SLOPE, 1))
            gate, up = op("Min", gate, high), op("Add", op("Clip", up, low, high), one)
            activated = op("Mul", gate, op("Sigmoid", op("Mul", gate, slope)))
        else:
            activated = self._activated(kind.function, gate)
        return op("Mul", activated, up)

    def _activated(self, function: str, x: ir.Value) -> ir.Value:
        if function == "gelu_tanh":
            return self.op("Gelu", x, approximate="tanh")
        return self.op("Mul", x, self.op("Sigmoid", x)) if function == "silu" else self.op("Sigmoid", x)

    def _gather_shard(self, table: ir.Value, rows: ir.Value, first: ir.Value) -> ir.Value:
        op, local = self.op, self.op("Sub", self.value(rows), self.value(first))
        lowest, highest = (op.constant([row], ir.DataType.INT32) for row in (0, shape_of(table)[0] - 1))
        nearest = op("Min", op("Max", local, lowest), highest)
        held = op("Unsqueeze", op("Equal", local, nearest), [1])
        found = self.widen(op("Gather", self.value(table), nearest))
        return self.narrow(op("Where", held, found, op.constant(0, FLOAT)))

    def _w8a8(self, x: ir.Value, codes: ir.Value, scales: ir.Value) -> ir.Value:
        op = self.op
        # An idle expert has no rows, and ONNX Runtime 1.30 then ignores a negative axis.
        step = op("Div", op("ReduceMax", op("Abs", x), [1]), op.constant(INT8.largest, FLOAT))
        step = op("Max", step, op.constant(SMALLEST_SCALE, FLOAT))
        return op("Mul", self.int8_product(op("Round", op("Div", x, step)), codes, scales), step)

    def _rms_norm(self, x: ir.Value, width: int, length: int, epsilon: float, *gain: ir.Value) -> ir.Value:
        op = self.op
        if length != width:
            runs = op("Reshape", x, [-1, length])
            return op("Reshape", self._rms_norm(runs, length, length, epsilon, *gain), [-1, width])
        mean_square = op("ReduceMean", op("Pow", x, op.constant(2, FLOAT)), [-1])
        normalised = op("Div", x, op("Sqrt", op("Add", mean_square, op.constant(epsilon, FLOAT))))
        return op("Mul", normalised, *gain) if gain else normalised

    def _rotary(self, x: ir.Value, positions: ir.Value, kind: ops.Rotary) -> ir.Value:
        op, frequencies, half = self.op, kind.frequencies, kind.spec.head_dim // 2
        # Negating the first half's angles gives its sines the minus sign that a rotation needs.
        signed = op.constant([[-frequency for frequency in frequencies], frequencies], FLOAT)
        by_column = op("Gather", positions, kind.axes, axis=1) if kind.spec.rotary_axes else positions
        angles = op("Mul", op("Reshape", op("Cast", by_column, to=FLOAT), [0, 1, 1, -1]), signed)
        halves = op("Reshape", x, [0, -1, 2, half])
        swapped = op("Gather", halves, [1, 0], axis=2)
        cos, sin = op("Cos", angles), op("Sin", angles)
        if kind.spec.rotary_scale != 1:
            cos, sin = (op("Mul", part, op.constant(kind.scales, FLOAT)) for part in (cos, sin))
        return op("Reshape", op("Add", op("Mul", halves, cos), op("Mul", swapped, sin)), [0, -1])

    def _pool(self, node: ir.Node) -> StatePool:
        [(index, state)] = op_of(node).state.items()
        assert isinstance(state, RecurrentState)
        pool, positions, _, slots = inputs_of(node)[index : index + 4]
        dtype = from_torch_dtype(state.element(self.key))
        return StatePool(self.op, name_of(pool), state.shape, dtype, (self.value(positions), self.value(slots)))

    def _store(self, kind: ops.PagedAttention, k: ir.Value, v: ir.Value, pool: ir.Value) -> None:
        [shape] = kind.state.values()
        cache = CACHES[kind.spec.kv_bits](self.op, name_of(pool), shape, self.page_size, self.dtype)
        cache.store(self.widen(self.value(k)), self.widen(self.value(v)), self.attention_product)
        self._written[pool] = cache
        self.caches |= cache.pools

    def _attention(self, spec: AttentionSpec, *sources: ir.Value) -> ir.Value:
        q, pool, positions, _, page_table, *sinks = sources
        window = self.window if spec.window else 0
        attended = gathered_attention(
            self._written[pool],
            self.attention_product,
            self.widen(self.value(q)),
            self.value(positions),
            self.window_table if window else self.value(page_table),
            spec,
            *(self.widen(self.value(x)) for x in sinks),
            table_window=window,
            gather_late=self.gathers_late,
        )
        return self.narrow(attended)

    @functools.cached_property
    def window_table(self) -> ir.Value:
        return self.op.input(WINDOW_TABLE, ir.DataType.INT32, WINDOW_TABLE_SPEC.shape)
