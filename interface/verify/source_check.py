"""The check in every compile: was the checkpoint read as transformers reads it?"""

import contextlib
import importlib
import logging
import os
from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch

from lmkiln.artifacts.manifest import Comparison
from lmkiln.artifacts.text import TOKENIZER_FILE
from lmkiln.compiler.ir.evaluator import Arithmetic
from lmkiln.errors import CheckError
from lmkiln.source import SourceModel
from lmkiln.verify.hf_model import NoReference
from lmkiln.verify.hf_reference import DecoderReference, LayerErrors, first_divergence, token_differences
from lmkiln.verify.hf_tower import tower_errors

log = logging.getLogger(__name__)

SWITCH = "LMKILN_VERIFY"


def import_transformers() -> None:
    """Takes seconds, so a compile does it beside other work. Any failure is left for the comparison to report."""
    if os.environ.get(SWITCH) != "0":
        with contextlib.suppress(Exception):
            for module in ("modeling_layers", "modeling_utils", "generation.utils", "models.auto.modeling_auto"):
                importlib.import_module(f"transformers.{module}")


def compare_with_transformers(
    source: SourceModel, decoder: ir.Graph, tower: ir.Graph | None, token_ids: Sequence[int], device: torch.device
) -> tuple[Comparison, ...]:
    """Compares the graphs layer by layer, and raises at the first that differs. Returns what could be compared."""
    unrounded = Arithmetic(rounds_activations=False)  # as the reference has them
    parts = {"decoder": lambda: DecoderReference(source, device).layer_errors(decoder, token_ids, unrounded)}
    if tower is not None:
        parts["tower"] = lambda: tower_errors(source, tower, device)
    if os.environ.get(SWITCH) == "0":
        return tuple(Comparison(part, ran=False, reason=f"{SWITCH} was 0") for part in parts)
    comparisons = tuple(_compare(source, part, errors) for part, errors in parts.items())
    _compare_tokens(source)
    return comparisons


def _compare(source: SourceModel, part: str, measure: Callable[[], LayerErrors]) -> Comparison:
    try:
        errors = measure()
    except NoReference as reason:
        log.warning("The %s was not compared with transformers, because %s.", part, reason)
        log.debug("The comparison's cause of failure:", exc_info=reason)
        return Comparison(part, ran=False, reason=str(reason))
    if layer := first_divergence(errors, bits=16):
        raise CheckError(
            f"lmkiln and transformers read {source.folder.name} differently, first in {layer}, which is off by "
            f"{errors[layer]:.2g} of its size. If transformers is the one at fault, set {SWITCH}=0."
        )
    return Comparison(part, ran=True)


def _compare_tokens(source: SourceModel) -> None:
    try:
        differences = token_differences(source.tokenizer_folder, source.tokenizer) if source.tokenizer else {}
    except NoReference as reason:
        log.info("Token ids were not compared with transformers', because %s.", reason)
        return
    for kind, difference in differences.items():
        if difference:
            log.warning("For %s, %s. lmkiln follows %s as it is written.", kind, difference, TOKENIZER_FILE)
