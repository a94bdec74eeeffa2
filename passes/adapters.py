"""Gives a decoder's linears room for the LoRA adapters that are named at load."""

from collections.abc import Mapping

import onnx_ir as ir

from lmkiln.artifacts.plans import ADAPTER_SLOTS, ADAPTER_TILES, TILE_ROWS, AdapterSite
from lmkiln.compiler.ir.graph import inputs_of, make_node, name_of, nodes_of, replace_nodes
from lmkiln.compiler.ir.ops import AdaptedLinear, Linear, LowRankUpdate


def admit_adapters(graph: ir.Graph, sites: Mapping[str, AdapterSite], rank: int) -> ir.Graph:
    """A copy of the graph, in which the linear at each site takes pools of factors as two more inputs."""
    graph = graph.clone()
    graph.inputs.append(tiles := ir.val(ADAPTER_TILES, ir.DataType.INT32, (ADAPTER_TILES, 2 + TILE_ROWS)))
    for node, linear in nodes_of(graph, Linear):
        if site := sites.get(name := name_of(node)):
            shapes = site.shapes(rank).items()
            pools = [ir.val(name + suffix, ir.DataType.FLOAT, (ADAPTER_SLOTS, *shape)) for suffix, shape in shapes]
            graph.inputs.extend(pools)
            op = AdaptedLinear(linear, LowRankUpdate(tuple(site.modules.values())))
            replace_nodes([node], make_node(op, [*inputs_of(node), *pools, tiles], name), node.outputs)
    return graph
