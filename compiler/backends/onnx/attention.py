"""Paged attention in standard ONNX ops.

The history is gathered from the pool, and the step's own keys and values are attended to beside it. Every sequence
brings the same number of tokens, so packed tokens reshape to [sequences, queries].
"""

import onnx_ir as ir

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.compiler.backends.onnx.builder import OnnxBuilder
from lmkiln.compiler.backends.onnx.kv_cache import FloatCache, Product

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32


def gathered_attention(
    cache: FloatCache,
    product: Product,
    q: ir.Value,
    positions: ir.Value,
    page_table: ir.Value,
    spec: AttentionSpec,
    sinks: ir.Value | None = None,
    *,
    table_window: int,
    gather_late: bool,
) -> ir.Value:
    """Causal attention over the gathered history and the step's own tokens, which the cache has stored, in float32.

    With a `table_window`, the table holds only the pages within that window, as `WINDOW_TABLE` does.

    A history depends on the graph's inputs alone, so a compiler may gather every layer's at the start, and hold them
    all. `gather_late` prevents that.
    """
    op, kv_heads, head_dim, group = cache.op, spec.kv_heads, spec.head_dim, spec.group
    sequences = op.size(page_table, 0)
    pages = op("Add", page_table, _zero_after(op, q)) if gather_late else page_table

    def by_head(x: ir.Value, per_kv_head: int) -> ir.Value:
        """[tokens, ...] -> [sequences, kv_heads, per_kv_head * queries, head_dim]"""
        unpacked = op("Reshape", x, op("Concat", sequences, [-1, kv_heads, per_kv_head, head_dim], axis=0))
        return op("Reshape", op("Transpose", unpacked, perm=[0, 2, 3, 1, 4]), [0, 0, -1, head_dim])

    def history(half: int) -> ir.Value:
        """[sequences, kv_heads, slots, head_dim]"""
        first_slabs = op("Mul", op("Unsqueeze", pages, [1]), op.constant(2 * kv_heads, INT32))
        offsets = op.constant([[half * kv_heads + head] for head in range(kv_heads)], INT32)
        return op("Reshape", cache.read(op("Add", first_slabs, offsets)), [0, 0, -1, head_dim])

    new_keys, new_values = (by_head(op("Gather", cache.new_rows, [half], axis=1), 1) for half in (0, 1))

    queries = op("Mul", cache.mix(by_head(q, group), product), op.constant(spec.scale, FLOAT))
    scores = [product(queries, op("Transpose", keys, perm=[0, 1, 3, 2])) for keys in (history(0), new_keys)]
    slots = op("Mul", op.size(page_table, 1), op.constant([cache.page_size]))
    positions = op("Reshape", positions, op("Concat", sequences, [1, -1, 1], axis=0))
    slot_positions = op("Cast", op("Range", op.constant(0), op("Squeeze", slots, [0]), op.constant(1)), to=INT32)
    if table_window:
        slot_positions = op("Add", slot_positions, _window_start(op, positions, table_window, cache.page_size))
    visible = _visibility(op, positions, slot_positions, group, spec.window)
    masked = op("Where", visible, op("Concat", *scores, axis=-1), op.constant(-1e30, FLOAT))
    weights = op("Softmax", masked, axis=-1)

    from_history = product(op("Slice", weights, [0], slots, [3]), history(1))
    from_step = product(op("Slice", weights, slots, [2**31 - 1], [3]), new_values)
    attended = op("Reshape", op("Add", from_history, from_step), [0, 0, group, -1, head_dim])
    if sinks is not None:  # the keys keep this share of the softmax
        of_keys = op("Reshape", op("ReduceLogSumExp", masked, [3]), [0, 0, group, -1, 1])
        kept = op("Sigmoid", op("Sub", of_keys, op("Reshape", sinks, [kv_heads, group, 1, 1])))
        attended = op("Mul", attended, kept)
    return op("Reshape", op("Transpose", attended, perm=[0, 3, 1, 2, 4]), [-1, kv_heads * group * head_dim])


def _zero_after(op: OnnxBuilder, x: ir.Value) -> ir.Value:
    """int32 [1, 1], which is zero whatever the matrix x holds, NaN included, but is known only once x is."""
    largest = op("ReduceMax", op("Abs", x), [0, 1])
    return op("Cast", op("Less", largest, op.constant(0, FLOAT)), to=INT32)


def _window_start(op: OnnxBuilder, positions: ir.Value, window: int, page_size: int) -> ir.Value:
    """int32 [sequences, 1, 1, 1]: the position at which each sequence's `first_in_window` page begins."""
    earlier, zero, size = (op.constant(number, INT32) for number in (window - 1, 0, page_size))
    oldest = op("Max", op("Sub", op("Slice", positions, [0], [1], [2]), earlier), zero)
    return op("Mul", op("Div", oldest, size), size)


def _visibility(op: OnnxBuilder, positions: ir.Value, slot_positions: ir.Value, group: int, window: int) -> ir.Value:
    """bool [sequences, 1, group * queries, slots + queries], from positions [sequences, 1, queries, 1]."""
    rows = op("Tile", positions, [1, 1, group, 1])
    filled = op("Less", slot_positions, op("Slice", positions, [0], [1], [2]))
    # A slot that this step will fill holds nothing yet, so it moves past every query.
    cached = op("Where", filled, slot_positions, op.constant(2**31 - 1, INT32))
    columns = op("Concat", cached, op("Transpose", positions, perm=[0, 1, 3, 2]), axis=-1)
    causal = op("LessOrEqual", columns, rows)
    return op("And", causal, op("Greater", columns, op("Sub", rows, op.constant(window, INT32)))) if window else causal
