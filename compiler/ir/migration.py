"""Brings a graph that an earlier release stored up to today's ops. Its weights, and their names, stay as they are."""

import onnx_ir as ir

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import DOMAIN, OPSET, inputs_of, make_node, name_of, replace_nodes, set_op, shape_of


def migrate_opset_1(graph: ir.Graph) -> None:
    """Version 1 had an op for each weight format, and spelt attention out as a split, norms and rotations.

    It sets the op of each node that has changed. The others are read as today's are.
    """
    for node in graph:
        match node.op_type:
            case "W4A16Linear":
                set_op(node, ops.Linear(Int4(node.attributes["group_size"].as_int())))
            case "W8A8Linear":
                set_op(node, ops.Linear(Int8(), "int8"))
            case "SwiGLU":
                set_op(node, ops.GLU("silu"))
            case "PagedAttention":
                _join_attention(node)
    graph.opset_imports[DOMAIN] = OPSET


def _join_attention(attention: ir.Node) -> None:
    q, k, v, cache, *paging = inputs_of(attention)
    split, rotaries = _producer(v), [_producer(q), _producer(k)]
    norms = [node for rotary in rotaries if (node := _producer(inputs_of(rotary)[0])) is not split]
    _, _, kv_heads, _, head_dim = shape_of(cache)
    spec = AttentionSpec(
        heads=shape_of(q)[1] // head_dim,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        window=attention.attributes.get_int("window", 0),
        frequencies=tuple(rotaries[0].attributes["frequencies"].as_floats()),
        rotary_scale=rotaries[0].attributes.get_float("scale", 1.0),
        norm_epsilon=norms[0].attributes["epsilon"].as_float() if norms else None,
    )
    inputs = [*inputs_of(split), cache, *paging, *(inputs_of(norm)[1] for norm in norms)]
    joined = make_node(ops.Attention(spec), inputs, name_of(attention))
    replace_nodes([split, *norms, *rotaries, attention], joined, attention.outputs)


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node
