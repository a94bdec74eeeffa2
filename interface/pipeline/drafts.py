"""The graph that drafts tokens for speculation: a smaller model, or the checkpoint's own MTP layer."""

import logging

import onnx_ir as ir
import torch

from lmkiln.artifacts.hub import find_artifact
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.writer import TOWER_GRAPH_FILE
from lmkiln.compiler.frontend.models.mtp import DRAFT_SCOPE, build_mtp, holds_mtp
from lmkiln.compiler.ir.graph import name_of, states_of, weight_of
from lmkiln.compiler.ir.stored import stored_graph
from lmkiln.compiler.ir.weights import Weight
from lmkiln.errors import UsageError
from lmkiln.runtime.loader import read_text_parts
from lmkiln.runtime.text.tokenizer import Tokenizer
from lmkiln.source import SourceModel

log = logging.getLogger(__name__)


def draft_model(given: str, target: SourceModel, random_weights: bool, device: torch.device) -> ir.Graph:
    """A checkpoint's decoder or an artifact's, with its weights as they are, under names of their own."""
    if folder := find_artifact(given, None):
        artifact = Artifact(folder)
        if TOWER_GRAPH_FILE in artifact.manifest.files:
            raise UsageError(f"The draft {given} takes images. Compile it with --text-only.")
        _require_vocabulary(given, read_text_parts(artifact)[1], artifact.manifest.dimensions.vocabulary, target)
        graph = stored_graph(artifact)
    else:
        source = SourceModel.open(given, text_only=True)
        _require_vocabulary(given, source.tokenizer, source.decoder.vocabulary, target)
        graph = source.graph(random_weights, device)
    if states_of(graph):
        raise UsageError(f"The draft {given} has recurrent layers, and a draft may have only attention.")

    for value in list(graph.initializers.values()):
        weight = weight_of(value)
        value.const_value = Weight(DRAFT_SCOPE + name_of(value), weight.shape.numpy(), weight.torch_dtype, weight.load)
        value.name = DRAFT_SCOPE + name_of(value)
    for node in list(graph)[:-1]:  # partitioning names some weights for their nodes. The last names the logits
        node.name = DRAFT_SCOPE + name_of(node)
    return graph


def has_mtp(source: SourceModel, decoder: ir.Graph) -> bool:
    """Whether the checkpoint holds an MTP layer that can be read. A damaged one must not stop the decoder's compile."""
    if source.decoder.mtp is None or not holds_mtp(source.config, checkpoint := source.stored_checkpoint()):
        return False
    try:
        build_mtp(source.config, checkpoint, decoder)
    except UsageError as error:
        log.warning("The checkpoint's MTP layer is left out, so it will not draft. %s", error)
        return False
    return True


def _require_vocabulary(given: str, tokenizer: Tokenizer | None, rows: int, target: SourceModel) -> None:
    """Embeddings may be padded to different sizes, so tokenizers decide where there are any."""
    if tokenizer and target.tokenizer:
        ours, theirs = target.tokenizer.vocabulary(), tokenizer.vocabulary()
        differing = len({*ours.items()} ^ {*theirs.items()})
        problem = f"{differing:,} tokens are not in both under one id" if differing else ""
    else:
        problem = f"it has {rows:,} tokens, not {wanted:,}" if rows != (wanted := target.decoder.vocabulary) else ""
    if problem:
        raise UsageError(f"The draft {given} has another vocabulary than {target.folder.name}: {problem}.")
