"""Tensor parallelism: from one graph to one for each rank, with the shard plan that gives each its weights.

Each op has its own rule, and this pass knows none of them. It asks the ops from the last to the first, so that what
attention and the MLP want reaches the column-parallel linears before them; then from the first to the last, so that the
linears after them become row-parallel. Partial sums are all-reduced, and a split value that an op needs whole is
all-gathered.
"""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.sharding import RankShard, Slice, length_of
from lmkiln.compiler.ir.graph import (
    GraphBuilder,
    inputs_of,
    make_node,
    name_of,
    nodes_of,
    op_of,
    replace_nodes,
    shape_of,
    sole_producer,
    weight_of,
)
from lmkiln.compiler.ir.ops.base import Columns, Op, Shapes, ShardedOp
from lmkiln.compiler.ir.ops.basic import Add
from lmkiln.compiler.ir.ops.collective import AllGather, AllReduce
from lmkiln.errors import CheckError, UsageError


class RankGraph(NamedTuple):
    graph: ir.Graph
    shard: RankShard
    input_cuts: Mapping[str, Slice] = MappingProxyType({})  # its part of the pools that it does not take whole


def partition(graph: ir.Graph, degree: int) -> list[RankGraph]:
    _require_divisible(graph, degree)
    sharding = _Sharding(graph, degree)
    return [_RankBuilder(graph, sharding, rank).build() for rank in range(degree)]


def _require_divisible(graph: ir.Graph, degree: int) -> None:
    most, what = min(filter(None, (op_of(node).shard_limit(_input_shapes(node)) for node in graph)))
    if degree > most:
        raise UsageError(f"The model has {most} {what}, too few for --tp {degree}. It takes --tp 1 to {most}.")


def _input_shapes(node: ir.Node) -> Shapes:
    return tuple(map(shape_of, inputs_of(node)))


def _reduce_sums_once(graph: ir.Graph) -> None:
    """Adds two partial sums before they are all-reduced, as those of the routed experts and of a shared one."""
    for node, op in nodes_of(graph, Add):
        reductions = [found for value in inputs_of(node) if (found := sole_producer(value, AllReduce))]
        if len(reductions) == len(node.inputs):
            part = make_node(op, [inputs_of(each)[0] for each in reductions], f"{node.name}.part")
            graph.insert_before(node, part)
            replace_nodes(
                [*reductions, node], make_node(AllReduce(), part.outputs, f"{node.name}.joined"), node.outputs
            )


class _Sharding:
    """Each rank's part of the nodes that are split, and of the values between them."""

    def __init__(self, graph: ir.Graph, degree: int) -> None:
        self.shards: dict[ir.Node, list[ShardedOp]] = {}
        self.slices: dict[ir.Value, list[Slice]] = {}  # of activations and of state
        for node in reversed(graph):
            wanted = self._columns(node.outputs[0])
            self._record(node, op_of(node).shard_for(_input_shapes(node), degree, wanted))
            if wanted and node not in self.shards:
                raise CheckError(f"{node.name} ({node.op_type}) has no sharding rule. This is a fault in lmkiln.")
        for node in graph:
            if node not in self.shards:
                given = self._columns(inputs_of(node)[0])
                self._record(node, op_of(node).shard_from(_input_shapes(node), degree, given))

    def _columns(self, value: ir.Value) -> Columns | None:
        return [each.spans for each in self.slices[value]] if value in self.slices else None

    def _record(self, node: ir.Node, shards: list[ShardedOp] | None) -> None:
        if shards is None:
            return
        self.shards[node] = shards
        for index in shards[0].inputs:
            if not (value := inputs_of(node)[index]).is_initializer():
                self.slices[value] = [shard.inputs[index] for shard in shards]
        if shards[0].columns is not None:
            self.slices[node.outputs[0]] = [Slice(1, shard.columns or ()) for shard in shards]


class _RankBuilder(GraphBuilder):
    def __init__(self, source: ir.Graph, sharding: _Sharding, rank: int) -> None:
        super().__init__(source.name)
        self.source, self.sharding, self.rank = source, sharding, rank
        self.values: dict[ir.Value, ir.Value] = {}  # the source's -> this rank's part of it
        self.gathered: dict[ir.Value, ir.Value] = {}
        self.slices: dict[str, Slice | None] = {}  # of the weights
        self.zeroed: list[str] = []
        self.offsets: dict[str, int] = {}

    def build(self) -> RankGraph:
        cuts = {name_of(x): slices[self.rank] for x in self.source.inputs if (slices := self.sharding.slices.get(x))}
        for value in self.source.inputs:
            cut, shape = cuts.get(name_of(value)), shape_of(value)
            self.values[value] = self.input(name_of(value), cut.shape(shape) if cut else shape, value.dtype)
        for node in self.source:
            if shards := self.sharding.shards.get(node):
                outputs: Sequence[ir.Value] = [self._sharded(node, shards[self.rank])]
            else:
                outputs = self.node(name_of(node), op_of(node), *map(self._whole, inputs_of(node)))
            self.values |= zip(node.outputs, outputs, strict=True)
        self.graph.outputs.extend(map(self._whole, self.source.outputs))
        _reduce_sums_once(self.graph)
        return RankGraph(self.graph, self._shard, cuts)

    @functools.cached_property
    def _shard(self) -> RankShard:
        return RankShard({name: each for name, each in self.slices.items() if each}, tuple(self.zeroed), self.offsets)

    def _sharded(self, node: ir.Node, shard: ShardedOp) -> ir.Value:
        sources = inputs_of(node)
        inputs = [self._part(value, shard.inputs.get(index)) for index, value in enumerate(sources)]
        if self.rank > 0:
            self.zeroed += (name_of(sources[index]) for index in shard.first_rank_only)
        if shard.first_row is not None:  # a weight, not an attribute, so that ranks of equal shapes share their code
            self.offsets[name := f"{node.name}.first_row"] = shard.first_row
            inputs.append(self.weight(name, (1,), torch.int32, functools.partial(self._load, name)))
        output = self.apply(name_of(node), shard.op, *inputs)
        return self._join(AllReduce(), output) if shard.columns is None else output

    def _part(self, value: ir.Value, taken: Slice | None) -> ir.Value:
        if taken is None:
            return self._whole(value)
        return self._weight(value, taken) if value.is_initializer() else self.values[value]

    def _whole(self, value: ir.Value) -> ir.Value:
        if value.is_initializer():
            return self._weight(value, None)
        if value not in self.sharding.slices:
            return self.values[value]
        if value not in self.gathered:
            widths = tuple(length_of(each.spans) for each in self.sharding.slices[value])
            self.gathered[value] = self._join(AllGather(widths), self.values[value])
        return self.gathered[value]

    def _join(self, collective: Op, part: ir.Value) -> ir.Value:
        """The whole takes over the name."""
        name, part.name = name_of(part), f"{part.name}.part"
        whole = self.apply(f"{name}.joined", collective, part)
        whole.name = name
        return whole

    def _weight(self, value: ir.Value, taken: Slice | None) -> ir.Value:
        name, shape = name_of(value), shape_of(value)
        if self.slices.setdefault(name, taken) != taken:
            raise CheckError(f"{name} would be split in two ways. This is a fault in lmkiln.")
        load = functools.partial(self._load, name)
        return self.weight(name, taken.shape(shape) if taken else shape, weight_of(value).torch_dtype, load)

    def _load(self, name: str) -> Tensor:
        def read(name: str, cut: Slice | None) -> Tensor:
            whole = weight_of(self.source.initializers[name]).load()
            return cut.apply(whole) if cut else whole

        return self._shard.tensor(name, read)
