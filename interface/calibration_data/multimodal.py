"""Calibration samples with images."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lmkiln.compiler.ir.evaluator import evaluate_features
from lmkiln.compiler.ir.feeds import MultimodalSample, tile_feed
from lmkiln.errors import UsageError
from lmkiln.runtime.multimodal.images import ImageReader, is_image, source_of
from lmkiln.runtime.multimodal.inputs import grids_of
from lmkiln.runtime.multimodal.prompts import ImagePrompter, images_of
from lmkiln.runtime.multimodal.tiling import within_pixels
from lmkiln.runtime.text.chat_template import Messages
from lmkiln.source import SourceModel


class MultimodalSampler:
    """Makes a calibration sample of a conversation with images."""

    def __init__(self, source: SourceModel, folder: Path, length: int, device: torch.device) -> None:
        """`folder` is where relative image paths start."""
        assert source.vision is not None
        self._source, self._config, self._tower = source, source.vision.config, source.tower(False, device)
        self._folder, self._length, self._device = folder, length, device

    def __call__(self, messages: Messages) -> MultimodalSample:
        """The sample for one conversation. Its images are as large as fit its length, and at least one tile each."""
        config, tokenizer, context = self._config, self._source.require_tokenizer(), self._source.decoder.context
        room = self._length // config.tokens_per_tile // sum(len(images_of(message)) for message in messages)
        tiling = within_pixels(config.tiling, max(room - config.tiling.thumbnail, 1) * config.tiling.size**2)
        prompter = ImagePrompter(config, tokenizer, ImageReader(tiling))
        ids, images = prompter.encode(
            [self._with_files(message) for message in messages],
            lambda marked: tokenizer.encode_chat(marked, open_reply=False),
            context,
        )
        if len(ids) > context:
            raise UsageError(f"A conversation with images has {len(ids)} tokens, but the context holds {context}.")
        features = []
        for image in images:
            feed = tile_feed([tile.pixels for tile in image.tiles], config)
            features.append((image.start, evaluate_features(self._tower, feed, self._device)))
        digest = hashlib.sha256(b"".join(image.digest for image in images)).hexdigest()
        return MultimodalSample(ids, features, digest, grids_of(images))

    def _with_files(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Opens the images that a message names by path.

        A request may not name local files, but calibration data may.
        """

        def resolved(part: Any) -> Any:
            source, settings = source_of(part) if is_image(part) else (None, {})
            if not isinstance(source, str) or source.lower().startswith(("data:", "http:", "https:")):
                return part
            return {"type": "image_url", "image_url": {**settings, "url": self._folder / source}}

        content = message.get("content")
        return {**message, "content": list(map(resolved, content))} if isinstance(content, list) else message
