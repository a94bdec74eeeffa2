"""Weight-only linears, for a target that cannot multiply the activations that a format asks for."""

from dataclasses import replace

import onnx_ir as ir

from lmkiln.artifacts.formats.activations import UNROUNDED
from lmkiln.compiler.ir.graph import rewrite_ops
from lmkiln.compiler.ir.ops.linear import Linear


def weight_only(graph: ir.Graph) -> ir.Graph:
    """Leaves activations unrounded wherever the weight's format allows it."""
    return rewrite_ops(
        graph, Linear, lambda op: replace(op, activations=UNROUNDED) if UNROUNDED in op.format.activations else op
    )
