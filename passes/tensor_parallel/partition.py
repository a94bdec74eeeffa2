"""Tensor parallelism: from one graph to one for each rank, with the shard plan that gives each its weights."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.sharding import RankShard, Slice, length_of
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import add_weight, caches_of, inputs_of, make_node, name_of, op_of, shape_of, weight_of
from lmkiln.compiler.ir.parallel import AllGather, AllReduce, GatherShard
from lmkiln.compiler.ir.weights import Weight
from lmkiln.errors import CheckError
from lmkiln.passes.tensor_parallel.division import Division
from lmkiln.passes.tensor_parallel.shares import share_outputs


class RankGraph(NamedTuple):
    graph: ir.Graph
    shard: RankShard


def partition(graph: ir.Graph, degree: int) -> list[RankGraph]:
    division = Division(graph, degree)
    return [_Rank(graph, division, rank).build() for rank in range(degree)]


class _Rank:
    def __init__(self, source: ir.Graph, division: Division, rank: int) -> None:
        self.source, self.division, self.rank = source, division, rank
        self.graph = ir.Graph([], [], nodes=[], opset_imports=dict(source.opset_imports), name=source.name)
        self.values: dict[ir.Value, ir.Value] = {}  # the source's -> this rank's part of it
        self.gathered: dict[ir.Value, ir.Value] = {}
        self.cuts: dict[str, Slice | None] = {}
        self.zeroed: list[str] = []
        self.offsets: dict[str, int] = {}

    def build(self) -> RankGraph:
        caches = caches_of(self.source)
        for value in self.source.inputs:
            shape = list(shape_of(value))
            if value.name in caches:
                shape[2] = self.division.kv_heads[name_of(value)][self.rank]
            self.values[value] = ir.val(value.name, value.dtype, shape)
            self.graph.inputs.append(self.values[value])
        for node in self.source:
            self.values |= zip(node.outputs, self._translate(node), strict=True)
        self.graph.outputs.extend(map(self._whole, self.source.outputs))
        return RankGraph(self.graph, self._shard)

    @functools.cached_property
    def _shard(self) -> RankShard:
        return RankShard({name: cut for name, cut in self.cuts.items() if cut}, tuple(self.zeroed), self.offsets)

    def _translate(self, node: ir.Node) -> Sequence[ir.Value]:
        op, name, [x, *others] = op_of(node), name_of(node), inputs_of(node)
        parts = [self.division.columns[value][self.rank] for value in node.outputs if value in self.division.columns]
        if isinstance(op, ops.Gather) and x.is_initializer():
            return self._from_table(name, x, others[0])
        if isinstance(op, ops.Projection) and node in self.division.summed:
            return self._summed(name, op, x, others)
        if isinstance(op, ops.Projection):
            return self._add(op, [self._whole(x), *(self._weight(w, Slice(0, parts[0])) for w in others)], name)
        if not parts:
            return self._add(op, [self._whole(value) for value in inputs_of(node)], name)
        if isinstance(op, ops.Split):
            op = ops.Split(tuple(map(length_of, parts)))
        return self._add(op, [self.values.get(value) or self._whole(value) for value in inputs_of(node)], name)

    def _from_table(self, name: str, table: ir.Value, rows: ir.Value) -> Sequence[ir.Value]:
        """The first row is a weight, not an attribute, so that ranks of equal shapes can run the same code."""
        span, offset = share_outputs(shape_of(table)[0], self.division.degree)[self.rank], f"{name}.first_row"
        self.offsets[offset] = span[0]
        first = add_weight(self.graph, Weight(offset, (1,), torch.int32, functools.partial(self._load, offset)))
        part = self._add(GatherShard(), [self._weight(table, Slice(0, (span,))), self._whole(rows), first], name)
        return self._join(AllReduce(), part[0])

    def _summed(self, name: str, op: ops.Projection, x: ir.Value, operands: list[ir.Value]) -> Sequence[ir.Value]:
        [span] = self.division.columns[x][self.rank]
        op, cuts = op.of_inputs(*span)
        weights, bias = operands[: len(cuts)], operands[len(cuts) :]
        self.zeroed += map(name_of, bias if self.rank else [])
        inputs = [self.values[x], *map(self._weight, weights, cuts), *map(self._whole, bias)]
        return self._join(AllReduce(), self._add(op, inputs, name)[0])

    def _whole(self, value: ir.Value) -> ir.Value:
        if value.is_initializer():
            return self._weight(value, None)
        if value not in self.division.columns:
            return self.values[value]
        if value not in self.gathered:
            widths = tuple(map(length_of, self.division.columns[value]))
            [self.gathered[value]] = self._join(AllGather(widths), self.values[value])
        return self.gathered[value]

    def _join(self, collective: ops.Op, part: ir.Value) -> Sequence[ir.Value]:
        """The whole takes over the name."""
        name, part.name = name_of(part), f"{part.name}.part"
        [whole] = self._add(collective, [part], f"{name}.joined")
        whole.name = name
        return [whole]

    def _add(self, op: ops.Op, inputs: Sequence[ir.Value], name: str) -> Sequence[ir.Value]:
        self.graph.append(node := make_node(op, inputs, name))
        return node.outputs

    def _weight(self, value: ir.Value, cut: Slice | None) -> ir.Value:
        name, shape = name_of(value), shape_of(value)
        if self.cuts.setdefault(name, cut) != cut:
            raise CheckError(f"{name} would be divided in two ways. This is a fault in lmkiln.")
        load = functools.partial(self._load, name)
        return add_weight(
            self.graph, Weight(name, cut.shape(shape) if cut else shape, weight_of(value).torch_dtype, load)
        )

    def _load(self, name: str) -> Tensor:
        def read(name: str, cut: Slice | None) -> Tensor:
            whole = weight_of(self.source.initializers[name]).load()
            return cut.apply(whole) if cut else whole

        return self._shard.tensor(name, read)
