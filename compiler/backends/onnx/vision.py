"""The vision ops in standard ONNX ops."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from lmkiln.compiler.ir import vision
from lmkiln.compiler.ir.graph import shape_of
from lmkiln.plugins.ops.torch_ops import shuffled_axes

if TYPE_CHECKING:
    from lmkiln.compiler.backends.onnx.lowering import StandardLowering

FLOAT = ir.DataType.FLOAT


def lower_vision_op(lowering: "StandardLowering", kind: vision.VisionOp, sources: Sequence[ir.Value]) -> ir.Value:
    op, (x, *others), width = lowering.op, map(lowering.value, sources), shape_of(sources[0])[-1]
    match kind:
        case vision.Splice():
            features, mask = others
            return op("Where", op("Cast", op("Reshape", mask, [-1, 1]), to=ir.DataType.BOOL), features, x)
        case vision.Patches():
            side, size = shape_of(sources[0])[1] // kind.size, kind.size
            centred = op("Sub", op("Cast", x, to=FLOAT), op.constant([255 * mean for mean in kind.mean], FLOAT))
            scaled = op("Div", centred, op.constant([255 * deviation for deviation in kind.deviation], FLOAT))
            grid = op("Reshape", lowering.narrow(scaled), [-1, size, side, size * width])
            return op("Reshape", op("Transpose", grid, perm=[0, 2, 1, 3]), [-1, size * size * width])
        case vision.AddPositions():
            tiles = op("Reshape", x, [-1, shape_of(sources[1])[0] - 1, width])
            return op("Reshape", op("Add", op("Pad", tiles, [0, 1, 0, 0, 0, 0]), *others), [-1, width])
        case vision.LayerNorm():
            return op("LayerNormalization", x, *others, epsilon=kind.epsilon)
        case vision.GELU():
            return op("Gelu", x)
        case vision.ScaledAdd():
            scale, residual = others
            return op("Add", op("Mul", x, scale), residual)
        case vision.TileAttention():
            return _attention(lowering, kind, [x, *others], width)
        case vision.PixelShuffle():
            patches, cells, factor = kind.side**2, kind.side // kind.factor, kind.factor
            grid = op("Slice", op("Reshape", x, [-1, patches + 1, width]), [1], [patches + 1], [1])
            grid = op("Reshape", grid, [-1, cells, factor, cells, factor, width])
            return op("Reshape", op("Transpose", grid, perm=shuffled_axes(kind.by_columns)), [-1, width * factor**2])
    raise AssertionError(kind)


def _attention(
    lowering: "StandardLowering", kind: vision.TileAttention, qkv: Sequence[ir.Value], width: int
) -> ir.Value:
    """In the plan's own type, which is the form that TensorRT fuses. Scaling q first keeps the scores small."""
    op, head_dim = lowering.op, width // kind.heads
    q, k, v = (op("Reshape", x, [-1, kind.length, kind.heads, head_dim]) for x in qkv)
    q = op("Mul", op("Transpose", q, perm=[0, 2, 1, 3]), lowering.narrow(op.constant(head_dim**-0.5, FLOAT)))
    shares = op("Softmax", op("MatMul", q, op("Transpose", k, perm=[0, 2, 3, 1])), axis=-1)
    attended = op("MatMul", shares, op("Transpose", v, perm=[0, 2, 1, 3]))
    return op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [-1, width])
