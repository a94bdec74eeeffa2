"""The vision ops in standard ONNX ops."""

from collections.abc import Sequence

import onnx_ir as ir

from lmkiln.compiler.backends.onnx.builder import OnnxBuilder
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.ops.base import Shape
from lmkiln.plugins.ops.torch_ops import shuffled_axes

FLOAT = ir.DataType.FLOAT
_HIDDEN = -3e4  # added to the scores of padding; float16 holds it


def lower_vision_op(
    op: OnnxBuilder,
    kind: ops.Op,
    inputs: Sequence[ir.Value],
    shapes: Sequence[Shape],
    dtype: ir.DataType,
    by_head: bool,
) -> ir.Value | None:
    """Lowers a vision op, or gives None for any other op. `shapes` are the inputs', and `dtype` is the plan's.

    With `by_head`, a whole image's attention is done for one head at a time, so that only that one's scores are held.
    """
    (x, *others), width = inputs, shapes[0][-1]
    match kind:
        case ops.Splice():
            features, mask = others
            if shapes[1] != shapes[0]:
                features = op("Slice", features, [kind.start], [kind.start + width], [1])
            is_image = op("Cast", op("Reshape", mask, [-1, 1]), to=ir.DataType.BOOL)
            return op("Where", is_image, op("Add", x, features) if kind.adds else features, x)
        case ops.Patches():
            side, size = shapes[0][1] // kind.size, kind.size
            x = op("Cast", x, to=FLOAT)
            if shapes[0][1] % size:
                x = op("Slice", x, [0, 0], [side * size] * 2, [1, 2])
            centred = op("Sub", x, op.constant([255 * mean for mean in kind.mean], FLOAT))
            scaled = op("Div", centred, op.constant([255 * deviation for deviation in kind.deviation], FLOAT))
            grid = op("Reshape", op.cast(scaled, FLOAT, dtype), [-1, size, side, size * width])
            return op("Reshape", op("Transpose", grid, perm=[0, 2, 1, 3]), [-1, size * size * width])
        case ops.AddPositions():
            tiles = op("Reshape", x, [-1, shapes[1][0] - kind.class_token, width])
            tiles = op("Pad", tiles, [0, 1, 0, 0, 0, 0]) if kind.class_token else tiles
            return op("Reshape", op("Add", tiles, *others), [-1, width])
        case ops.AddInterpolated():
            table, taps, shares = others
            parts = op("Mul", op("Gather", table, taps), op("Unsqueeze", shares, [2]))
            return op("Add", x, op("ReduceSum", parts, [1], keepdims=0))
        case ops.ScaledAdd():
            scale, residual = others
            return op("Add", op("Mul", x, scale), residual)
        case ops.TileAttention():
            qkv = [op("Reshape", part, [-1, kind.length, width]) for part in inputs]
            return op("Reshape", _attention(op, qkv, kind.heads, width // kind.heads, dtype), [-1, width])
        case ops.GroupAttention():
            return _group_attention(op, kind.heads, kind.heads if by_head else 1, inputs, width, dtype)
        case ops.PixelShuffle():
            patches, cells, factor = kind.side**2, kind.side // kind.factor, kind.factor
            if kind.class_token:
                x = op("Slice", op("Reshape", x, [-1, patches + 1, width]), [1], [patches + 1], [1])
            grid = op("Reshape", x, [-1, cells, factor, cells, factor, width])
            return op("Reshape", op("Transpose", grid, perm=shuffled_axes(kind.by_columns)), [-1, width * factor**2])
    return None


def _group_attention(
    op: OnnxBuilder, heads: int, parts: int, inputs: Sequence[ir.Value], width: int, dtype: ir.DataType
) -> ir.Value:
    (*qkv, members, places), zero = inputs, op.constant(0, ir.DataType.INT32)
    present = op("Unsqueeze", op("GreaterOrEqual", members, zero), [1, 2])
    bias = op.cast(op("Where", present, op.constant(0, FLOAT), op.constant(_HIDDEN, FLOAT)), FLOAT, dtype)
    groups = [op("Gather", x, op("Max", members, zero)) for x in qkv]
    shares = zip(*(op.split(x, [width // parts] * parts) for x in groups), strict=True) if parts > 1 else [groups]
    attended = op(
        "Concat", *(_attention(op, each, heads // parts, width // heads, dtype, bias) for each in shares), axis=2
    )
    return op("Gather", op("Reshape", attended, [-1, width]), places)


def _attention(
    op: OnnxBuilder, qkv: Sequence[ir.Value], heads: int, head_dim: int, dtype: ir.DataType, *bias: ir.Value
) -> ir.Value:
    """[groups, rows, heads, head_dim], in the plan's own type and in the form that TensorRT fuses.

    Scaling q first keeps the scores small.
    """
    q, k, v = (op("Reshape", x, [0, 0, heads, head_dim]) for x in qkv)
    q = op("Mul", op("Transpose", q, perm=[0, 2, 1, 3]), op.cast(op.constant(head_dim**-0.5, FLOAT), FLOAT, dtype))
    scores = op("MatMul", q, op("Transpose", k, perm=[0, 2, 3, 1]))
    shares = op("Softmax", op("Add", scores, *bias) if bias else scores, axis=-1)
    return op("Transpose", op("MatMul", shares, op("Transpose", v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
