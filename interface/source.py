"""The model to compile: its config and tokenizer, and lazy access to its weights."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from lmkiln.artifacts.adapters import Adapter
from lmkiln.artifacts.plans import DTYPES
from lmkiln.artifacts.text import TOKENIZER_FILE, TextConfig
from lmkiln.artifacts.weight_names import decoder_name, plain_name
from lmkiln.compiler.frontend.checkpoint.config_file import overridden, read_config
from lmkiln.compiler.frontend.checkpoint.hub import ModelFolder, find_adapter, find_model
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint, RandomCheckpoint, StoredCheckpoint
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.lora import Merger, adapted_config
from lmkiln.compiler.frontend.models.config import ModelConfig, parse_config
from lmkiln.compiler.frontend.models.decoder import build_decoder
from lmkiln.compiler.frontend.models.multimodal import MULTIMODAL_TYPES, decoder_config
from lmkiln.compiler.frontend.models.specs import DecoderSpec
from lmkiln.compiler.frontend.models.vision.families import VISION_FAMILIES
from lmkiln.compiler.frontend.models.vision.internvl_template import with_conversation
from lmkiln.compiler.frontend.models.vision.specs import VisionModel
from lmkiln.compiler.frontend.models.vision.splicing import admit_images
from lmkiln.compiler.frontend.models.vision.tower import build_tower
from lmkiln.compiler.frontend.tokenizer.config import read_text_config
from lmkiln.compiler.frontend.tokenizer.definition import tokenizer_definition
from lmkiln.errors import UsageError
from lmkiln.runtime.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class SourceAdapter(NamedTuple):
    """An adapter to merge into the checkpoint."""

    folder: ModelFolder
    changes: Adapter


@dataclass(frozen=True)
class SourceModel:
    """A checkpoint whose config and tokenizer have been read, and that can build its graphs."""

    folder: ModelFolder
    config_json: dict[str, Any]  # with any overrides
    decoder_json: dict[str, Any]  # the same, or the part of it that a text model would have
    config: ModelConfig
    text: TextConfig
    tokenizer_json: bytes | None
    tokenizer: Tokenizer | None
    vision: VisionModel | None = None  # the tower to compile
    skips_tower: bool = False  # the checkpoint has one that is left out
    adapter: SourceAdapter | None = None

    @classmethod
    def open(
        cls,
        model: str,
        revision: str | None = None,
        session_len: int | None = None,
        text_only: bool = False,
        hf_overrides: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> "SourceModel":
        folder = find_model(model, revision, adapted=adapter is not None)
        values = overridden(read_config(folder), hf_overrides or {})
        merged = None if adapter is None else _open_adapter(adapter, folder)
        values = adapted_config(values, merged.changes) if merged else values
        language = decoder_config(Fields(values)) if str(values.get("model_type")) in MULTIMODAL_TYPES else values
        config, vision = parse_config(language, session_len), _vision_of(values, folder.path, text_only)
        compiled = None if text_only else vision
        skips_tower = compiled is None and language is not values
        if (definition := tokenizer_definition(_tokenizer_folder(folder, merged))) is None:
            text = read_text_config(folder.path, values, lambda token: None)
            return cls(folder, values, language, config, text, None, None, compiled, skips_tower, merged)
        tokenizer = Tokenizer(definition, TextConfig())
        text = read_text_config(folder.path, values, tokenizer.token_to_id)
        if merged:
            text = _overlaid(text, read_text_config(merged.folder.path, {}, tokenizer.token_to_id))
        if compiled and (missing := [token for token in compiled.tokens if tokenizer.token_to_id(token) is None]):
            raise UsageError(f"The tokenizer lacks {', '.join(missing)}, so it does not belong to this vision model.")
        if vision and vision.config.markup:
            text = with_conversation(text, vision, folder.path, tokenizer.token_to_id, bool(tokenizer.encode("")))
        tokenizer.config = text
        return cls(folder, values, language, config, text, definition, tokenizer, compiled, skips_tower, merged)

    @property
    def tokenizer_folder(self) -> Path:
        return _tokenizer_folder(self.folder, self.adapter)

    @property
    def decoder(self) -> DecoderSpec:
        return self.config.decoder

    def graph(self, random_weights: bool, device: torch.device) -> ir.Graph:
        """The decoder."""
        if (scheme := self.config.quantisation) and any(rule.refusal for rule in scheme.rules):
            # From shapes alone, so that a rule that holds for some layer is refused before the weights are fetched.
            build_decoder(self.config, self._checkpoint(True, device))
        checkpoint = self._checkpoint(random_weights, device)
        if self.vision:
            build_tower(self.vision, checkpoint)  # claims its weights, so that only stray ones are left over
        graph = build_decoder(self.config, checkpoint)
        if self.vision:
            admit_images(graph, self.vision)
        if self.tokenizer is None and not random_weights:
            log.warning("%s has no %s, so the artifact will take only token ids.", self.folder.name, TOKENIZER_FILE)
        return graph

    def tower(self, random_weights: bool, device: torch.device) -> ir.Graph:
        assert self.vision is not None
        return build_tower(self.vision, self._checkpoint(random_weights, device))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(f"{self.folder.name} has no {TOKENIZER_FILE}, which calibration needs.")
        return self.tokenizer

    def stored_checkpoint(self) -> StoredCheckpoint:
        self.folder.fetch_weights()
        rename = decoder_name if self.skips_tower else plain_name if self.vision else str
        checkpoint = StoredCheckpoint(self.folder.path, self.config.quantisation, rename)
        if self.adapter:
            merger = Merger(checkpoint.tensors, self.config, f"The adapter {self.adapter.folder.name}")
            merger.merge(self.adapter.changes, rename)
        return checkpoint

    def _checkpoint(self, random_weights: bool, device: torch.device) -> Checkpoint:
        if random_weights:
            return RandomCheckpoint(DTYPES[self.config.dtype], device, self.config.quantisation)
        return self.stored_checkpoint()


def _open_adapter(given: str, model: ModelFolder) -> SourceAdapter:
    folder = find_adapter(given)
    changes = Adapter.read(folder.path)
    trained_on = Path(changes.base_model).name.casefold()
    if model.revision and trained_on not in ("", model.revision, Path(model.name).name.casefold()):
        log.warning("%s was trained on %s, and is being merged into %s.", given, changes.base_model, model.name)
    return SourceAdapter(folder, changes)


def _tokenizer_folder(model: ModelFolder, adapter: SourceAdapter | None) -> Path:
    """Trainers save the tokenizer beside an adapter, with any tokens that they added."""
    return adapter.folder.path if adapter and (adapter.folder.path / TOKENIZER_FILE).exists() else model.path


def _overlaid(base: TextConfig, adapters: TextConfig) -> TextConfig:
    """A fine-tune often has a chat template and an end of turn of its own."""
    templates = adapters if adapters.chat_template else base
    return replace(
        templates,
        end_ids=tuple(sorted({*base.end_ids, *adapters.end_ids})),
        special_tokens=base.special_tokens | adapters.special_tokens,
        generation=base.generation,
    )


def _vision_of(values: dict[str, Any], folder: Path, text_only: bool) -> VisionModel | None:
    """With `text_only`, only InternVL's is read, since it also has the prompt's format."""
    if (kind := str(values.get("model_type"))) in VISION_FAMILIES:
        return VISION_FAMILIES[kind](Fields(values), folder) if not text_only or "internvl" in kind else None
    if kind in MULTIMODAL_TYPES and not text_only:
        log.warning(
            "lmkiln has no vision tower for %s, so the artifact will refuse images. --text-only accepts that.", kind
        )
    return None


def within_vocabulary(sequences: list[list[int]], vocabulary: int) -> list[list[int]]:
    if (largest := max(map(max, sequences))) >= vocabulary:
        raise UsageError(
            f"{TOKENIZER_FILE} gives the id {largest}, but the model's vocabulary is {vocabulary}. "
            "They do not belong together."
        )
    return sequences
