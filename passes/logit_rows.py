"""Drops the tokens that give no logits as soon as nothing needs them, which spares a prompt most of its last layer."""

import onnx_ir as ir

from lmkiln.artifacts.plans import ADAPTER_TILES, LOGIT_ROWS
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import inputs_of, make_node, op_of, shape_of


def gather_early(graph: ir.Graph) -> ir.Graph:
    """A copy of the graph that gathers the logits' rows straight after the last op with state, or with features.

    Every later op treats each row on its own. A graph stays as it is if it gives no logits, gives more than
    those, or takes adapters, whose tiles name rows of the whole step.
    """
    graph = graph.clone()
    rows = next((value for value in graph.inputs if value.name == LOGIT_ROWS), None)
    if rows is None or len(graph.outputs) > 1 or any(value.name == ADAPTER_TILES for value in graph.inputs):
        return graph
    [gather], nodes = rows.consumers(), list(graph)
    last = max(index for index, node in enumerate(nodes) if op_of(node).state or isinstance(op_of(node), ops.Splice))
    gather.outputs[0].replace_all_uses_with(inputs_of(gather)[0])
    graph.remove(gather, safe=True)
    tail = [node for node in nodes[last + 1 :] if node is not gather]

    gathered: dict[ir.Value, ir.Value] = {}
    for node in tail:
        for index, value in enumerate(inputs_of(node)):
            if value.producer() not in (None, *tail):
                if value not in gathered:
                    early = make_node(ops.Gather(), [value, rows], f"{value.name}.wanted")
                    graph.insert_before(tail[0], early)
                    [gathered[value]] = early.outputs
                node.replace_input_with(index, gathered[value])
        for output, shape in zip(node.outputs, op_of(node).shapes(*map(shape_of, inputs_of(node))), strict=True):
            output.shape = ir.Shape(shape)
    return graph
