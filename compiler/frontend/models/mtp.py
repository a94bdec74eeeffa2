"""Builds the graph of a checkpoint's own drafting layer, which was trained for multi-token prediction (MTP).

From the hidden state that chose a token, and that token's embedding, it predicts the token after. It has the decoder's
embedding and head.
"""

import onnx_ir as ir

from lmkiln.artifacts import plans
from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.models.config import ModelConfig
from lmkiln.compiler.frontend.models.decoder import DecoderBuilder
from lmkiln.compiler.frontend.models.families import FAMILIES
from lmkiln.compiler.frontend.models.specs import LAYER_MODULE
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import add_weight, inputs_of, name_of, op_of, weight_of

DRAFT_SCOPE = "draft."  # before the name of every weight that the decoder does not have too
HAS_MTP = "has_mtp"  # in a decoder's metadata, where such a layer reads its final norm's output


def holds_mtp(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    return (mtp := config.decoder.mtp) is not None and checkpoint.holds(mtp.names["projection"][0])


def build_mtp(config: ModelConfig, checkpoint: Checkpoint, decoder: ir.Graph) -> ir.Graph:
    """The decoder's head is taken as it is there, quantised or not."""
    spec, mtp = config.decoder, config.decoder.mtp
    assert mtp is not None
    in_layers = {
        name: tuple(module.replace(LAYER_MODULE, mtp.layer_module) for module in modules)
        for name, modules in FAMILIES[config.family].names.items()
    }
    build = DecoderBuilder(config.family, spec, {**in_layers, **mtp.names}, checkpoint)
    build.layer_module = mtp.layer_module
    previous = build.input(plans.PREVIOUS_STATES, ("tokens", spec.hidden), ir.DataType.FLOAT)
    table = add_weight(build.graph, weight_of(decoder.initializers["embedding.weight"]))
    embedded = build.apply("embedding", ops.Gather(), table, build.token_ids)

    build.layer, build.scope = 0, DRAFT_SCOPE
    both = build.norm("embedding_norm", embedded), build.norm("state_norm", previous)
    x = build.projection("projection", build.apply("joined", ops.Concat(), *both), spec.hidden)
    *_, layer = (layer for layer in spec.layers if isinstance(layer.attention, AttentionSpec))
    x = build.norm("norm", build.decoder_layer(layer, x, None))

    build.scope = ""
    x = build.apply("wanted", ops.Gather(), x, build.logit_rows)
    nodes = list(decoder)
    for node in nodes[[each.name for each in nodes].index("wanted") + 1 :]:
        weights = (add_weight(build.graph, weight_of(value)) for value in inputs_of(node)[1:])
        x = build.apply(name_of(node), op_of(node), x, *weights)
    build.graph.outputs.append(x)
    return build.graph
