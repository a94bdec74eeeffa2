"""A LoRA update in standard ONNX ops: batched products over the tiles, scattered back to their rows."""

from collections.abc import Sequence

import onnx_ir as ir

from lmkiln.artifacts.plans import NO_ADAPTER, TILE_ROWS
from lmkiln.compiler.backends.onnx.builder import OnnxBuilder


def low_rank_update(op: OnnxBuilder, widths: Sequence[int], rank: int, *inputs: ir.Value) -> ir.Value:
    y, x, a, b, tiles = inputs
    table = op("Cast", tiles, to=ir.DataType.INT64)
    slots, counts, rows = (
        op("Slice", table, [start], [end], [1]) for start, end in ((0, 1), (1, 2), (2, 2 + TILE_ROWS))
    )
    a, b = (op("Transpose", op("Gather", pool, op("Squeeze", slots, [1])), perm=[0, 2, 1]) for pool in (a, b))
    shrunk = op.split(op("MatMul", op("Gather", x, rows), a), [rank] * len(widths))
    updates = [op("MatMul", *pair) for pair in zip(shrunk, op.split(b, widths), strict=True)]
    updated = op("Add", op("Gather", y, rows), op("Concat", *updates, axis=-1))

    # The places that a tile does not use go to a row after the last, which is then dropped.
    used = op("And", op("Less", list(range(TILE_ROWS)), counts), op("Greater", slots, [NO_ADAPTER]))
    targets = op("Unsqueeze", op("Where", used, rows, op.size(y, 0)), [2])
    return op("Slice", op("ScatterND", op("Pad", y, [0, 0, 1, 0]), targets, updated), [0], [-1], [0])
