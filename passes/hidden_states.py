"""Has a decoder give its last hidden states beside its logits, for the layers that draft from them."""

import onnx_ir as ir

from lmkiln.artifacts.plans import HIDDEN_STATES, LOGIT_ROWS
from lmkiln.compiler.ir.graph import inputs_of


def expose_hidden_states(graph: ir.Graph) -> ir.Graph:
    """A copy of the graph with a second output: every token's row of what the head's rows are gathered from."""
    graph = graph.clone()
    [rows] = (value for value in graph.inputs if value.name == LOGIT_ROWS)
    [gather] = rows.consumers()
    states = inputs_of(gather)[0]
    norm = states.producer()
    assert norm is not None
    norm.name = states.name = HIDDEN_STATES  # partitioning names each value for its node
    graph.outputs.append(states)
    return graph
