"""Gives a text decoder its ways in for an image's features."""

from dataclasses import replace

import onnx_ir as ir

from lmkiln.artifacts.plans import AXIS_POSITIONS, IMAGE_FEATURES, IMAGE_MASK, TOKEN_IDS
from lmkiln.compiler.frontend.models.vision.specs import VisionModel
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import inputs_of, make_node, name_of, nodes_of, replace_nodes, shape_of


def embedding_of(decoder: ir.Graph) -> ir.Node:
    [embedding] = next(value for value in decoder.inputs if value.name == TOKEN_IDS).consumers()
    return embedding


def admit_images(decoder: ir.Graph, model: VisionModel) -> None:
    """In place. A row's first features replace the embedding, and any others join the first layers' outputs."""
    tokens, hidden = shape_of(embedding_of(decoder).outputs[0])
    features = ir.val(IMAGE_FEATURES, ir.DataType.FLOAT, (tokens, model.config.width))
    mask = ir.val(IMAGE_MASK, ir.DataType.INT32, (tokens,))
    decoder.inputs.extend([features, mask])

    def splice(after: ir.Node, op: ops.Splice, name: str) -> None:
        [x] = after.outputs
        readers = x.uses()
        decoder.insert_after(after, node := make_node(op, [x, features, mask], name))
        for reader, index in readers:
            reader.replace_input_with(index, node.outputs[0])

    splice(embedding_of(decoder), ops.Splice(), "splice")
    for layer in range(len(model.tower.tapped_layers)):
        splice(
            decoder.node(f"layers.{layer}.mlp_sum"), ops.Splice((1 + layer) * hidden, True), f"layers.{layer}.splice"
        )
    if model.rotary_axes:
        _rotate_by_axes(decoder, model.rotary_axes)


def _rotate_by_axes(decoder: ir.Graph, axes: tuple[int, ...]) -> None:
    """Any frequencies beyond those that have an axis take time."""
    decoder.inputs.append(positions := ir.val(AXIS_POSITIONS, ir.DataType.INT32, ("tokens", 3)))
    for node, op in nodes_of(decoder, ops.Attention):
        count, inputs = len(op.spec.frequencies), inputs_of(node)
        by_axes = ops.Attention(replace(op.spec, rotary_axes=(axes + (0,) * count)[:count]))
        replace_nodes([node], make_node(by_axes, [*inputs[:5], positions, *inputs[5:]], name_of(node)), node.outputs)
