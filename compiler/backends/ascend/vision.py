"""The vision ops in CANN's operators."""

from collections.abc import Sequence

import torch

from lmkiln.compiler.backends.ascend.air import Tensor
from lmkiln.compiler.backends.ascend.operators import Operators
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.ops.base import Shape


def lower_vision_op(op: Operators, kind: ops.Op, inputs: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """Lowers a vision op, or gives None for any other op. `shape` is the output's."""
    x, *others = inputs
    match kind:
        case ops.Splice():
            features, mask = others
            return op.select(op.reshape(op.cast(mask, "bool"), shape[0], 1), features, x)
        case ops.AddPositions():
            [table] = others
            tiles = op.reshape(x, "tiles", table.shape[0] - kind.class_token, shape[1])
            tiles = op.pad(tiles, axis=1, before=1, after=0) if kind.class_token else tiles
            return op.reshape(op.binary("Add", tiles, table), *shape)
        case ops.ScaledAdd():
            scale, residual = others
            return op.binary("Add", op.binary("Mul", x, scale), residual)
        case ops.TileAttention():
            q, k, v = (op.reshape(part, "tiles", kind.length, shape[1]) for part in inputs)
            head_dim = shape[1] // kind.heads
            return op.reshape(op.attention(q, k, v, head_dim, head_dim**-0.5), *shape)
        case ops.PixelShuffle():
            length = kind.side**2 + kind.class_token
            [order] = kind.reference(torch.arange(length)[:, None])  # where each of a tile's rows comes from
            tiles = op.reshape(x, "tiles", length, x.shape[1])
            return op.reshape(op.gather(tiles, op.constant(order.flatten().tolist()), axis=1), *shape)
    return None


def patches(op: Operators, kind: ops.Patches, pixels: Tensor, dtype: str, shape: Shape) -> Tensor:
    _, side, _, channels = pixels.shape
    mean, deviation = (op.constant([255 * x for x in part], "float32") for part in (kind.mean, kind.deviation))
    scaled = op.binary("RealDiv", op.binary("Sub", op.cast(pixels, "float32"), mean), deviation)
    strips = op.reshape(op.cast(scaled, dtype), "strips", kind.size, side // kind.size, kind.size * channels)
    return op.reshape(op.transpose(strips, 0, 2, 1, 3), *shape)
