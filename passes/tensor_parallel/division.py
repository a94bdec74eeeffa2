"""Decides which columns of which values each rank holds.

1. Attention is divided by heads and SwiGLU by columns. What feeds them follows, back to a linear's rows.
2. A linear whose input is divided takes those columns of its weight, and the ranks sum their results.
3. Any other linear, such as the head, is divided by rows. So is a table that is gathered from.
4. All else runs whole on every rank, which first gathers any divided input. So does a linear that rule 2 would cut
   through a group, and so a permutation before a linear needs no rule of its own.
"""

from collections.abc import Iterable

import onnx_ir as ir

from lmkiln.artifacts.sharding import Span
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, shape_of
from lmkiln.errors import CheckError, UsageError
from lmkiln.passes.tensor_parallel.shares import share_heads, share_inputs, share_outputs

Columns = list[tuple[Span, ...]]  # those of a value that each rank holds


class Division:
    def __init__(self, graph: ir.Graph, degree: int) -> None:
        _require_divisible(graph, degree)
        self.degree = degree
        self.columns: dict[ir.Value, Columns] = {}
        self.kv_heads: dict[str, list[int]] = {}  # of each cache, on each rank
        self.summed: set[ir.Node] = set()  # the linears of rule 2
        for node in reversed(graph):
            self._divide_inputs(node)
        for node in graph:
            if isinstance(op := op_of(node), ops.Projection) and (output := node.outputs[0]) not in self.columns:
                parts = self.columns.get(inputs_of(node)[0])
                if parts and all(edge % op.input_step == 0 for [span] in parts for edge in span):
                    self.summed.add(node)
                else:
                    self.columns[output] = [(span,) for span in share_outputs(shape_of(output)[1], degree)]

    def _divide_inputs(self, node: ir.Node) -> None:
        op, inputs, output = op_of(node), inputs_of(node), node.outputs[0]
        match op:
            case ops.PagedAttention():
                q, k, v, cache, *_ = inputs
                _, _, kv_heads, _, size = shape_of(cache)
                shares = share_heads(shape_of(q)[1] // size, kv_heads, self.degree)
                self.columns[output] = self.columns[q] = [_spans_of(share.queries, size) for share in shares]
                self.columns[k] = self.columns[v] = [_spans_of(share.kv_heads, size) for share in shares]
                self.kv_heads[name_of(cache)] = [len(share.kv_heads) for share in shares]
            case ops.SwiGLU():
                width = shape_of(output)[1]
                self.columns[output] = [(span,) for span in share_inputs(width, self.degree)]
                self.columns[inputs[0]] = [(*half, *_shifted(half, width)) for half in self.columns[output]]
            case _ if output not in self.columns or isinstance(op, ops.Projection):
                pass
            case ops.Rotary() | ops.RMSNorm():  # both work head by head
                self.columns[inputs[0]] = self.columns[output]
            case ops.Split():
                self.columns[inputs[0]] = [() for _ in range(self.degree)]
                for part, (start, _) in _places(node.outputs):
                    for rank, spans in enumerate(self.columns[part]):
                        self.columns[inputs[0]][rank] += _shifted(spans, start)
            case ops.Concat():
                for part, place in _places(inputs):
                    self.columns[part] = [_within(spans, *place) for spans in self.columns[output]]
            case _:
                raise CheckError(f"{node.name} ({node.op_type}) cannot be divided. This is a fault in lmkiln.")


def _require_divisible(graph: ir.Graph, degree: int) -> None:
    counts = []
    for node in graph:
        op, width = op_of(node), shape_of(node.outputs[0])[1]
        if isinstance(op, ops.PagedAttention):
            counts.append((width // shape_of(inputs_of(node)[3])[-1], "query heads"))
        elif isinstance(op, ops.SwiGLU | ops.Projection):
            counts.append((width, f"columns in {node.name}"))
    most, what = min(counts)
    if degree > most:
        raise UsageError(f"The model has {most} {what}, too few for --tp {degree}. It takes --tp 1 to {most}.")


def _spans_of(heads: Iterable[int], size: int) -> tuple[Span, ...]:
    spans: list[Span] = []
    for head in heads:
        start = spans.pop()[0] if spans and spans[-1][1] == head * size else head * size
        spans.append((start, (head + 1) * size))
    return tuple(spans)


def _places(parts: Iterable[ir.Value]) -> Iterable[tuple[ir.Value, Span]]:
    """Where each lies when they are side by side."""
    end = 0
    for part in parts:
        start, end = end, end + shape_of(part)[1]
        yield part, (start, end)


def _shifted(spans: Iterable[Span], by: int) -> tuple[Span, ...]:
    return tuple((start + by, end + by) for start, end in spans)


def _within(spans: Iterable[Span], first: int, last: int) -> tuple[Span, ...]:
    """What lies in [first, last), counted from `first`."""
    clipped = ((max(start, first), min(end, last)) for start, end in spans)
    return _shifted(((start, end) for start, end in clipped if start < end), -first)
