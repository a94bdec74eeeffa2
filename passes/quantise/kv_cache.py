"""Sets the precision of the KV cache."""

from dataclasses import replace

import onnx_ir as ir

from lmkiln.compiler.ir.graph import rewrite_ops
from lmkiln.compiler.ir.ops.attention import Attention


def quantise_cache(graph: ir.Graph, bits: int) -> ir.Graph:
    return rewrite_ops(graph, Attention, lambda op: Attention(replace(op.spec, kv_bits=bits)))
