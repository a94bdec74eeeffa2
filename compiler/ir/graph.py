"""Building, reading, editing and checking an `onnx_ir` graph of lmkiln's ops."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.plans import Cache, RecurrentState
from lmkiln.compiler.ir.ops.base import Op, Shape, ShapeError
from lmkiln.compiler.ir.weights import Weight
from lmkiln.errors import CheckError

DOMAIN = "lmkiln"
IR_VERSION = 10


OPSET = 2  # `migration.py` reads version 1
DRAFT_GRAPH = "draft"  # the name of a graph that drafts. A decoder has its family's

Item = TypeVar("Item", bound=Op)
State = TypeVar("State", Cache, RecurrentState)


def make_node(op: Op, inputs: Sequence[ir.Value], name: str) -> ir.Node:
    """A node that carries the op in its metadata. ONNX attributes are written only when the graph is stored."""
    shapes = op.shapes(*map(shape_of, inputs))
    names = [name] if len(shapes) == 1 else [f"{name}.{index}" for index in range(len(shapes))]
    dtypes = [ir.DataType.INT32 if i in op.integer_outputs else ir.DataType.FLOAT for i in range(len(shapes))]
    outputs = list(map(ir.val, names, dtypes, shapes))
    node = ir.node(type(op).__name__, inputs, domain=DOMAIN, outputs=outputs, name=name)
    set_op(node, op)
    return node


def op_of(node: ir.Node) -> Op:
    op: Op = node.meta["op"]
    return op


def set_op(node: ir.Node, op: Op) -> None:
    """Replaces a node's op by one with the same inputs and outputs."""
    node.op_type, node.meta["op"] = type(op).__name__, op


def nodes_of(graph: Iterable[ir.Node], kind: type[Item]) -> list[tuple[ir.Node, Item]]:
    """The nodes whose ops are of that kind, each with its op."""
    return [(node, op) for node in graph if isinstance(op := op_of(node), kind)]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs. Optional ones come last and are left off, so none is ever None."""
    return [value for value in node.inputs if value is not None]


def name_of(item: ir.Value | ir.Node) -> str:
    assert item.name is not None
    return item.name


def shape_of(value: ir.Value) -> Shape:
    assert value.shape is not None, value.name
    return tuple(size if isinstance(size, int) else size.value for size in value.shape)


def weight_of(value: ir.Value) -> Weight:
    assert isinstance(value.const_value, Weight), value.name
    return value.const_value


def add_weight(graph: ir.Graph, weight: Weight) -> ir.Value:
    """Adds an initializer, or gives new contents to the one of that name."""
    assert weight.name is not None
    if weight.name not in graph.initializers:
        graph.register_initializer(ir.val(weight.name, weight.dtype, weight.shape, const_value=weight))
    value = graph.initializers[weight.name]
    value.const_value, value.dtype = weight, weight.dtype
    return value


def sole_producer(value: ir.Value, kind: type[Op]) -> ir.Node | None:
    """The node of that kind that makes `value`, if nothing else sees the value on its way to its one consumer."""
    node = value.producer()
    private = len(value.uses()) == 1 and not value.is_graph_output()
    return node if node is not None and private and node.op_type == kind.__name__ else None


def take_over(old: Iterable[ir.Value], new: Iterable[ir.Value]) -> None:
    """Gives each new value the consumers and the name of an old one."""
    for before, after in zip(old, new, strict=True):
        before.replace_all_uses_with(after, replace_graph_outputs=True)
        after.name = before.name


def replace_nodes(old: Sequence[ir.Node], new: ir.Node, outputs: Iterable[ir.Value]) -> None:
    """Puts `new` where the last of `old` was. Its outputs take over from `outputs`, names included."""
    graph = old[-1].graph
    assert isinstance(graph, ir.Graph)
    graph.insert_before(old[-1], new)
    take_over(outputs, new.outputs)
    weights = {value for node in old for value in inputs_of(node) if value.is_initializer()}
    graph.remove(old, safe=True)
    for value in weights:
        if not value.uses():
            del graph.initializers[name_of(value)]


def caches_of(graph: ir.Graph) -> dict[str, Cache]:
    return _pools_of(graph, Cache)


def states_of(graph: ir.Graph) -> dict[str, RecurrentState]:
    return _pools_of(graph, RecurrentState)


def _pools_of(graph: ir.Graph, kind: type[State]) -> dict[str, State]:
    """The graph's inputs that its ops declare as state of that kind."""
    declared = ((inputs_of(node)[index], state) for node in graph for index, state in op_of(node).state.items())
    return {name_of(pool): state for pool, state in declared if isinstance(state, kind)}


def rewrite_ops(graph: ir.Graph, kind: type[Item], rewrite: Callable[[Item], Op]) -> ir.Graph:
    """A copy of the graph, in which each op of that kind is rewritten."""
    graph = graph.clone()
    for node, op in nodes_of(graph, kind):
        set_op(node, rewrite(op))
    return graph


class GraphBuilder:
    """Writes a graph from its first node to its last. `scope` goes before the names of what is added."""

    def __init__(self, name: str | None) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={DOMAIN: OPSET}, name=name)
        self.scope = ""

    def input(self, name: str, shape: Shape, dtype: ir.DataType | None = ir.DataType.INT32) -> ir.Value:
        value = ir.val(self.scope + name, dtype, shape)
        self.graph.inputs.append(value)
        return value

    def weight(self, name: str, shape: Sequence[int], dtype: torch.dtype, load: Callable[[], Tensor]) -> ir.Value:
        return add_weight(self.graph, Weight(self.scope + name, shape, dtype, load))

    def node(self, name: str, op: Op, *inputs: ir.Value) -> Sequence[ir.Value]:
        self.graph.append(node := make_node(op, inputs, self.scope + name))
        return node.outputs

    def apply(self, name: str, op: Op, *inputs: ir.Value) -> ir.Value:
        """Appends a node whose op has one output, and returns that output."""
        [output] = self.node(name, op, *inputs)
        return output


def check(graph: ir.Graph, stage: str) -> None:
    """Validates a graph: values are made before use and have their ops' shapes, and every weight is used."""

    def fail(problem: str) -> CheckError:
        return CheckError(f"The graph is invalid after {stage}: {problem}. This is a fault in lmkiln.")

    known = {*graph.inputs, *graph.initializers.values()}
    for node in graph:
        if not known.issuperset(inputs_of(node)):
            raise fail(f"{node.name} reads a value that nothing has made")
        try:
            shapes = op_of(node).shapes(*map(shape_of, inputs_of(node)))
        except ShapeError as error:
            raise fail(f"{node.name} ({node.op_type}): {error}") from error
        if shapes != tuple(map(shape_of, node.outputs)):
            raise fail(f"{node.name} should give {shapes}")
        known.update(node.outputs)
    for value in graph.initializers.values():
        if not value.uses():
            raise fail(f"the weight {value.name} is unused")
    if not known.issuperset(graph.outputs):
        raise fail("nothing makes its output")


def to_bytes(graph: ir.Graph) -> bytes:
    content: bytes = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION, producer_name=DOMAIN)).SerializeToString()
    return content
