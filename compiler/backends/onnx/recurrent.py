"""The causal convolution and the gated delta rule in standard ONNX ops, in float32.

A pool of states is an input, and each sequence's new state is an output that the runtime stores. Every sequence brings
the same number of tokens, so packed tokens reshape to [sequences, queries].
"""

import numpy as np
import onnx_ir as ir

from lmkiln.artifacts.plans import NEW_ROWS, SLOTS
from lmkiln.artifacts.recurrent import LENGTH_EPSILON, DeltaNetSpec
from lmkiln.compiler.backends.onnx.builder import OnnxBuilder

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32

_CHUNK = 32  # tokens that are solved for at once; a power of two
_END = 2**31 - 1  # of a slice
_LAST_TWO = [0, 1, 2, 3, 5, 4]  # transposes the matrices of [chunks, sequences, key heads, group, rows, columns]


class StatePool:
    """One op's pool, [slots, *shape]."""

    def __init__(
        self, op: OnnxBuilder, name: str, shape: tuple[int, ...], dtype: ir.DataType, step: tuple[ir.Value, ir.Value]
    ) -> None:
        """`step` is the positions and the state slots."""
        self.op, self.name, self.shape, self.dtype = op, name, shape, dtype
        self._positions, self._slots = step
        self.sequences = op.size(self._slots, 0)

    def by_sequence(self, x: ir.Value, *row: int) -> ir.Value:
        """[tokens, ...] -> [sequences, queries, *row]"""
        return self.op("Reshape", x, self.op("Concat", self.sequences, [-1, *row], axis=0))

    def read(self) -> ir.Value:
        """[sequences, *shape]. Zeros are chosen, not multiplied in, since a new sequence's slot may hold NaN."""
        op = self.op
        pool = op.input(self.name, self.dtype, [SLOTS, *self.shape])
        held = op("Gather", pool, op("Gather", self._slots, op.constant(0), axis=1))
        starts = op("Slice", self.by_sequence(self._positions, *[1] * (len(self.shape) - 1)), [0], [1], [1])
        under_way = op("Greater", starts, op.constant(0, INT32))
        return op("Where", under_way, op.cast(held, self.dtype, FLOAT), op.constant(0, FLOAT))

    def write(self, states: ir.Value) -> None:
        new = self.op.cast(states, FLOAT, self.dtype)
        self.op.output(new, self.name + NEW_ROWS, self.dtype, ["sequences", *self.shape])


def causal_conv(pool: StatePool, x: ir.Value, weight: ir.Value) -> ir.Value:
    op, (earlier, width) = pool.op, pool.shape
    rows = op("Concat", pool.read(), pool.by_sequence(x, width), axis=1)
    pool.write(op("Slice", rows, [-earlier], [_END], [1]))
    terms = (
        op(
            "Mul",
            op("Slice", rows, [tap], [tap - earlier or _END], [1]),
            op("Gather", weight, op.constant(tap), axis=1),
        )
        for tap in range(earlier + 1)
    )
    total = op("Reshape", op("Sum", *terms), [-1, width])
    return op("Mul", total, op("Sigmoid", total))


def delta_rule(
    pool: StatePool, spec: DeltaNetSpec, qkv: ir.Value, ba: ir.Value, log_rates: ir.Value, step_biases: ir.Value
) -> ir.Value:
    """The chunked form, as in the op's reference. All chunks are prepared at once, and then a scan carries the state.

    A decoding step is one chunk of one token.
    """
    op = pool.op
    queries = op("Div", op.size(qkv, 0), pool.sequences)
    chunk = op("Min", queries, [_CHUNK])
    padding = op("Concat", [0], op("Mod", op("Neg", queries), chunk), axis=0)

    def chunked(x: ir.Value, group: int, width: int) -> ir.Value:
        """[tokens, ...] -> [chunks, sequences, key heads, group, chunk, width]. Tokens of zeros change no state."""
        heads = [spec.key_heads, group, width]
        padded = op("Pad", pool.by_sequence(x, *heads), padding, op.constant(0, FLOAT), [1])
        cut = op("Reshape", padded, op("Concat", pool.sequences, [-1], chunk, heads, axis=0))
        return op("Transpose", cut, perm=[1, 0, 3, 4, 2, 5])

    def unit_heads(x: ir.Value) -> ir.Value:
        x = chunked(x, 1, spec.key_dim)
        return op("Div", x, op("Sqrt", op("Add", op("ReduceSumSquare", x, [-1]), op.constant(LENGTH_EPSILON, FLOAT))))

    (q, k, v), (b, a) = op.split(qkv, spec.widths), op.split(ba, [spec.value_heads] * 2)
    q, k = op("Mul", unit_heads(q), op.constant(spec.key_dim**-0.5, FLOAT)), unit_heads(k)
    v, beta = chunked(v, spec.group, spec.value_dim), chunked(op("Sigmoid", b), spec.group, 1)
    g = op("Mul", op("Neg", op("Exp", log_rates)), op("Softplus", op("Add", a, step_biases)))

    elapsed = op("CumSum", chunked(g, spec.group, 1), op.constant(4))
    gaps = op("Min", op("Sub", elapsed, op("Transpose", elapsed, perm=_LAST_TWO)), op.constant(0, FLOAT))
    decay = op("Mul", op("Exp", gaps), _mask(op, np.tri(_CHUNK), chunk))
    since_start, keys = op("Exp", elapsed), op("Transpose", k, perm=_LAST_TWO)
    inverse = _unit_lower_inverse(op, op("Mul", op("Mul", beta, decay), op("MatMul", k, keys)), chunk)
    prepared = {
        "values": op("MatMul", inverse, op("Mul", beta, v)),
        "erasers": op("MatMul", inverse, op("Mul", op("Mul", beta, since_start), k)),
        "queries": op("Mul", since_start, q),
        "scores": op("Mul", decay, op("MatMul", q, keys)),
        "keys": op("Mul", op("Slice", decay, [-1], [_END], [4]), keys),
        "kept": op("Slice", since_start, [-1], [_END], [4]),
    }
    first = op("Reshape", pool.read(), [0, spec.key_heads, spec.group, spec.key_dim, spec.value_dim])
    body = _chunk_step(["state", *prepared])
    last, outputs = op.node("Scan", [first, *prepared.values()], 2, body=body, num_scan_inputs=len(prepared))
    pool.write(op("Reshape", last, [0, *pool.shape]))
    padded = pool.by_sequence(op("Transpose", outputs, perm=[1, 0, 4, 2, 3, 5]), spec.widths[2])
    return op("Reshape", op("Slice", padded, [0], queries, [1]), [-1, spec.widths[2]])


def _chunk_step(names: list[str]) -> ir.Graph:
    """The scan's body. It reads nothing of the graph around it, so that graph can be cut by its nodes' inputs."""
    op, shape = OnnxBuilder("chunk", {}), [None] * 5
    given = {name: op.input(f"chunk.{name}", FLOAT, shape) for name in names}
    state = given["state"]
    written = op("Sub", given["values"], op("MatMul", given["erasers"], state))
    outputs = op("Add", op("MatMul", given["queries"], state), op("MatMul", given["scores"], written))
    after = op("Add", op("Mul", state, given["kept"]), op("MatMul", given["keys"], written))
    for index, node in enumerate(op.graph):  # none may have a name that the outer graph has
        node.outputs[0].name = f"chunk.{index}"
    op.output(after, "chunk.after", FLOAT, shape)
    op.output(outputs, "chunk.outputs", FLOAT, shape)
    return op.graph


def _unit_lower_inverse(op: OnnxBuilder, lower: ir.Value, size: ir.Value) -> ir.Value:
    """The inverse of the identity plus what lies below a matrix's diagonal, by diagonal blocks that double in size.

    A power series takes no more products, but its terms grow huge and cancel when keys are alike, as in repeated text.
    """
    rows, columns = np.indices((_CHUNK, _CHUNK))

    def corners(half: int) -> ir.Value:
        """The lower left quarter of each diagonal block."""
        return op("Mul", lower, _mask(op, (rows // half % 2 == 1) & (rows // half - 1 == columns // half), size))

    inverse = op("Sub", _mask(op, rows == columns, size), corners(1))
    for doublings in range(1, _CHUNK.bit_length() - 1):
        inverse = op("Sub", inverse, op("MatMul", op("MatMul", inverse, corners(2**doublings)), inverse))
    return inverse


def _mask(op: OnnxBuilder, whole: object, size: ir.Value) -> ir.Value:
    """A whole chunk's matrix of ones and zeros, cut down to a chunk of `size` tokens."""
    return op("Slice", op.constant(whole, FLOAT), [0, 0], op("Concat", size, size, axis=0))
