"""Sets the precision of the KV cache."""

import onnx_ir as ir

from lmkiln.compiler.ir.graph import op_of
from lmkiln.compiler.ir.ops import PagedAttention


def quantise_cache(graph: ir.Graph, bits: int) -> ir.Graph:
    graph = graph.clone()
    for node in graph:
        if isinstance(op_of(node), PagedAttention):
            node.attributes.add(ir.AttrInt64("bits", bits))
    return graph
