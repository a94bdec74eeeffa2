"""What our kernels need to know of a mixture's nodes."""

import onnx_ir as ir

from lmkiln.artifacts.formats.layouts import TILE
from lmkiln.artifacts.plans import PlanKey
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import inputs_of, nodes_of, shape_of
from lmkiln.errors import UsageError
from lmkiln.plugins.ops.experts import MAX_CHOICES, MAX_EXPERTS, ExpertsShape, RouterShape
from lmkiln.plugins.ops.gemm_configs import GemmShape


def router_shape(node: ir.Node, op: ops.Route) -> RouterShape:
    experts, width = shape_of(inputs_of(node)[1])
    return RouterShape(width, experts, **vars(op))


def experts_shape(node: ir.Node, op: ops.Experts) -> ExpertsShape:
    shapes = tuple(map(shape_of, inputs_of(node)))
    hidden, width = shapes[0][1], op.width(shapes)
    gate_up = GemmShape(
        2 * width, hidden, op.gate_up.format, op.gate_up.activations, op.biased, op.glu.function, op.glu.limit
    )
    down = GemmShape(hidden, width, op.down.format, op.down.activations, op.biased)
    return ExpertsShape(op.count, shapes[1][1], gate_up, down, op.permuted, op.share == "dealt")


def check_mixture_limits(graph: ir.Graph, key: PlanKey) -> None:
    for node, route in nodes_of(graph, ops.Route):
        if router_shape(node, route).experts > MAX_EXPERTS or max(route.top_k, route.groups) > MAX_CHOICES:
            raise UsageError(
                f"The {key.target} target routes among up to {MAX_EXPERTS} experts, in up to {MAX_CHOICES} groups, and "
                f"chooses up to {MAX_CHOICES}. {node.name} is beyond that. Use --target onnx."
            )
    for node, experts in nodes_of(graph, ops.Experts):
        down = experts_shape(node, experts).down
        if down.n % TILE or 2 * down.k % TILE:
            raise UsageError(
                f"The {key.target} target needs a mixture's hidden size to be a multiple of {TILE}, and an expert's "
                f"width of {TILE // 2}. Those of {node.name} are {down.n} and {down.k}. Use --target onnx."
            )
