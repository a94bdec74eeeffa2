"""The vision ops in standard ONNX ops."""

from collections.abc import Sequence

import onnx_ir as ir

from lmkiln.compiler.backends.onnx.builder import OnnxBuilder
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.ops.base import Shape
from lmkiln.plugins.ops.torch_ops import shuffled_axes

FLOAT = ir.DataType.FLOAT


def lower_vision_op(
    op: OnnxBuilder, kind: ops.Op, inputs: Sequence[ir.Value], shapes: Sequence[Shape], dtype: ir.DataType
) -> ir.Value | None:
    """Lowers a vision op, or gives None for any other op. `shapes` are the inputs', and `dtype` is the plan's."""
    (x, *others), width = inputs, shapes[0][-1]
    match kind:
        case ops.Splice():
            features, mask = others
            return op("Where", op("Cast", op("Reshape", mask, [-1, 1]), to=ir.DataType.BOOL), features, x)
        case ops.Patches():
            side, size = shapes[0][1] // kind.size, kind.size
            centred = op("Sub", op("Cast", x, to=FLOAT), op.constant([255 * mean for mean in kind.mean], FLOAT))
            scaled = op("Div", centred, op.constant([255 * deviation for deviation in kind.deviation], FLOAT))
            grid = op("Reshape", op.cast(scaled, FLOAT, dtype), [-1, size, side, size * width])
            return op("Reshape", op("Transpose", grid, perm=[0, 2, 1, 3]), [-1, size * size * width])
        case ops.AddPositions():
            tiles = op("Reshape", x, [-1, shapes[1][0] - 1, width])
            return op("Reshape", op("Add", op("Pad", tiles, [0, 1, 0, 0, 0, 0]), *others), [-1, width])
        case ops.ScaledAdd():
            scale, residual = others
            return op("Add", op("Mul", x, scale), residual)
        case ops.TileAttention():
            return _attention(op, kind, inputs, width, dtype)
        case ops.PixelShuffle():
            patches, cells, factor = kind.side**2, kind.side // kind.factor, kind.factor
            grid = op("Slice", op("Reshape", x, [-1, patches + 1, width]), [1], [patches + 1], [1])
            grid = op("Reshape", grid, [-1, cells, factor, cells, factor, width])
            return op("Reshape", op("Transpose", grid, perm=shuffled_axes(kind.by_columns)), [-1, width * factor**2])
    return None


def _attention(
    op: OnnxBuilder, kind: ops.TileAttention, qkv: Sequence[ir.Value], width: int, dtype: ir.DataType
) -> ir.Value:
    """Attention in the plan's own type, the form that TensorRT fuses. Scaling q first keeps the scores small."""
    head_dim = width // kind.heads
    q, k, v = (op("Reshape", x, [-1, kind.length, kind.heads, head_dim]) for x in qkv)
    q = op("Mul", op("Transpose", q, perm=[0, 2, 1, 3]), op.cast(op.constant(head_dim**-0.5, FLOAT), FLOAT, dtype))
    shares = op("Softmax", op("MatMul", q, op("Transpose", k, perm=[0, 2, 3, 1])), axis=-1)
    attended = op("MatMul", shares, op("Transpose", v, perm=[0, 2, 1, 3]))
    return op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [-1, width])
