"""A checkpoint's decoder and tokenizer as transformers runs them, and how far ours are from those."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from lmkiln.artifacts.probes import row_errors
from lmkiln.artifacts.text import TOKENIZER_FILE
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.models.multimodal import decoder_config
from lmkiln.compiler.frontend.models.rope import merge_rope_spellings
from lmkiln.compiler.ir.evaluator import EXACT, Arithmetic, Block, Evaluator, split_into_blocks
from lmkiln.compiler.ir.feeds import token_feeds
from lmkiln.compiler.ir.graph import name_of
from lmkiln.runtime.text.tokenizer import Tokenizer
from lmkiln.source import SourceModel
from lmkiln.verify.hf_model import NoReference, in_transformers, layers_of, layerwise_model, parse_config
from lmkiln.verify.hf_weights import float_weights, nested_decoder

# For the embedding, each layer and the head: its error over the size of what it adds, at the 90th centile of its rows.
LayerErrors = dict[str, float]

# By bits: the layer error past which the cause is a fault, not rounding.
LAYER_LIMITS = {16: 0.01, 8: 0.2, 4: 0.6}

MAKERS_INTERNVL = "internvl_chat"  # a layout that transformers lacks, though it has the maths
# Only their decoders are run: the outer model reads weights while they are unloaded (Gemma 4's in transformers 5.17).
_READ_UNLOADED_WEIGHTS = ("idefics3", "gemma4")
_BATCH_TOKENS = 2048  # each batch reads all the weights again, and holds its logits
_PLAIN_TEXT = "  The kiln's 1,250 °C glow:\n\n\tdef fire(pots):\n        return '窑火 🔥'  "
_CHAT = [
    {"role": "user", "content": "How hot is a kiln? 多少度"},
    {"role": "assistant", "content": "About 1,250 °C."},
    {"role": "user", "content": " And\n\nfor glass? "},
]


class DecoderReference:
    """The checkpoint's decoder in transformers."""

    def __init__(self, source: SourceModel, device: torch.device) -> None:
        values = source.config_json
        if values.get("model_type") in (MAKERS_INTERNVL, *_READ_UNLOADED_WEIGHTS):
            values = decoder_config(Fields(values))
        config = parse_config(values)
        self._config, self._device = config.get_text_config(), device
        _settle_rope(self._config.rope_parameters, values.get("text_config") or values, source.decoder.context)
        weights = float_weights(source.stored_checkpoint(), device)
        if self._config is not config:  # the newer families have only the names of transformers' own modules
            weights = {_as_held(name): load for name, load in nested_decoder(weights).items()}
        self._model = layerwise_model(config, weights, device)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Layers, vocabulary and width."""
        return self._config.num_hidden_layers, self._config.vocab_size, self._config.hidden_size

    def logits(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """Each sequence's in turn, on the CPU."""
        count = max(_BATCH_TOKENS // max(map(len, sequences)), 1)
        for first in range(0, len(sequences), count):
            batch = sequences[first : first + count]
            for token_ids, logits in zip(batch, self._run(batch), strict=True):
                yield logits[: len(token_ids)].cpu()

    def layer_errors(self, graph: ir.Graph, token_ids: Sequence[int], arithmetic: Arithmetic = EXACT) -> LayerErrors:
        states = layer_states(layers_of(self._model.get_decoder()), lambda: self._run([token_ids]))
        evaluator = Evaluator(token_feeds([token_ids]), self._device, arithmetic)
        return errors_by_layer(graph, evaluator, states, "the embedding", "the head")

    @torch.no_grad()
    def _run(self, batch: Sequence[Sequence[int]]) -> Tensor:
        # Attention is causal, so padding at the end needs no mask.
        padded = nn.utils.rnn.pad_sequence([torch.tensor(ids, device=self._device) for ids in batch], batch_first=True)
        with in_transformers("run this model"):
            return self._model(padded, use_cache=False).logits


def first_divergence(errors: LayerErrors, bits: int) -> str | None:
    return next((name for name, error in errors.items() if not error <= LAYER_LIMITS[bits]), None)


def token_differences(folder: Path, tokenizer: Tokenizer) -> dict[str, str | None]:
    """For plain text, and for chat where there is a template: how our ids differ from transformers', if they do."""
    if not (folder / TOKENIZER_FILE).exists():
        raise NoReference(f"the model has no {TOKENIZER_FILE}")
    with in_transformers("use this tokenizer") as library:
        # AutoTokenizer would swap in a class by the model's type, which garbles CodeQwen's text.
        theirs = library.PreTrainedTokenizerFast.from_pretrained(folder)
        expected = {"plain text": theirs(_PLAIN_TEXT).input_ids}
        if theirs.chat_template:
            expected["chat"] = theirs.apply_chat_template(_CHAT, add_generation_prompt=True, return_dict=False)
    actual = {"plain text": tokenizer.encode(_PLAIN_TEXT)}
    if tokenizer.config.chat_template:
        actual["chat"] = tokenizer.encode_chat(_CHAT)
    return {kind: _difference(actual.get(kind, []), expected.get(kind, [])) for kind in actual | expected}


def _as_held(nested: str) -> str:
    return nested.replace("language_model.model.", "model.language_model.").removeprefix("language_model.")


def _settle_rope(rope: dict[str, Any], values: dict[str, Any], context: int) -> None:
    """Changes transformers' RoPE settings in the two ways in which lmkiln differs on purpose."""
    if values.get("rope_scaling") and "rope_theta" in (values.get("rope_parameters") or {}):
        rope |= merge_rope_spellings(values)["rope_scaling"]  # transformers lets the one replace the other
    if "long_factor" in rope and context > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]  # a long artifact uses LongRoPE's long factors throughout


def layer_states(layers: Sequence[nn.Module], run: Callable[[], Tensor]) -> list[Tensor]:
    """For a batch of one: what the first layer takes, what each layer gives, and the output."""
    states: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for layer in layers[:1]:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: states.append(output)))
        states.append(run())
    return [state.flatten(0, -2) for state in states]


def errors_by_layer(graph: ir.Graph, evaluator: Evaluator, states: list[Tensor], first: str, last: str) -> LayerErrors:
    """Each part is fed what transformers fed it, so that none is blamed for the errors before it."""
    errors: LayerErrors = {}
    given: Tensor | float = 0.0
    for (layer, blocks), expected in zip(itertools.groupby(split_into_blocks(graph), _layer_of), states, strict=True):
        for block in blocks:
            evaluator.advance(block)
        [actual], before = evaluator.activations, given if layer else 0.0
        by_row = row_errors(actual - before, expected - before)
        errors[layer or (last if errors else first)] = float(by_row.quantile(0.9, interpolation="nearest"))
        given = actual.copy_(expected)  # in place, so the next part takes it
    return errors


def _layer_of(block: Block) -> str | None:
    match = re.match(r"(vision\.)?layers\.\d+", name_of(block[-1]))
    return match[0] if match else None


def _difference(ours: list[int], theirs: list[int]) -> str | None:
    for at, pair in enumerate(itertools.zip_longest(ours, theirs)):
        if pair[0] != pair[1]:
            return f"the ids from position {at} on are {ours[at : at + 4]}, and transformers' are {theirs[at : at + 4]}"
    return None
