"""From a conversation with images to token ids, and the places of the images among them."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lmkiln.artifacts.images import VisionConfig
from lmkiln.errors import PromptTooLongError, UsageError
from lmkiln.runtime.multimodal.images import ImageReader, Picture, is_image
from lmkiln.runtime.multimodal.inputs import PlacedImage, Tile
from lmkiln.runtime.text.chat_template import IMAGE_PART, Markup, Messages
from lmkiln.runtime.text.tokenizer import Tokenizer

_MARKER = re.compile("<image>|<IMAGE_TOKEN>")  # the makers', and LMDeploy's


class ImagePrompter:
    """Tokenises conversations with images, and expands each image into its placeholder tokens."""

    def __init__(self, config: VisionConfig, tokenizer: Tokenizer, pictures: ImageReader) -> None:
        placeholder_id = tokenizer.token_to_id(config.placeholder)
        assert placeholder_id is not None  # compile has checked
        self._config, self._tokenizer, self._placeholder_id, self._pictures = (
            config,
            tokenizer,
            placeholder_id,
            pictures,
        )

    def encode(
        self, messages: Messages, encode_chat: Callable[[Messages], list[int]], context: int
    ) -> tuple[list[int], list[PlacedImage]]:
        """It may decode and fetch, so it belongs on the request's thread."""
        if not isinstance(messages, list | tuple) or not (parts := [*itertools.chain(*map(images_of, messages))]):
            return encode_chat(messages), []
        ids = encode_chat([self._marked(message) for message in messages])
        places = [position for position, token in enumerate(ids) if token == self._placeholder_id]
        if len(places) != len(parts):
            raise UsageError(
                f"The conversation has {len(parts)} images, but its prompt has {len(places)} places for one. The chat "
                f"template may have dropped a message, or the text may hold {self._config.placeholder}."
            )

        expanded, images, copied = list[int](), list[PlacedImage](), 0
        for place, picture in zip(places, self._read(parts, context), strict=True):
            expanded += ids[copied:place]
            copied = place + 1
            for piece in self._spelled(picture):
                if isinstance(piece, int):
                    expanded.append(piece)
                    continue
                columns = piece[0].pixels.shape[1] // self._config.tiling.size if self._config.packing else 0
                images.append(PlacedImage(len(expanded), len(expanded) + self._tokens(piece), piece, columns))
                expanded += [self._placeholder_id] * self._tokens(piece)
        return expanded + ids[copied:], images

    def _spelled(self, picture: Picture) -> list[int | tuple[Tile, ...]]:
        """What takes the place of an image's one placeholder: tokens, and runs of tiles."""
        if (captions := self._config.captions) is None:
            return [picture.tiles]
        rows, columns = range((len(picture.tiles) - 1) // picture.columns), range(picture.columns)
        lines = ["".join(captions.tile.format(row=row + 1, column=x + 1) for x in columns) + "\n" for row in rows]
        text, tiles = "".join(lines) + "\n" * bool(lines) + captions.whole, iter(picture.tiles)
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [(next(tiles),) if token == self._placeholder_id else token for token in ids]

    def _tokens(self, tiles: Sequence[Tile]) -> int:
        return sum(self._config.tokens_of(*tile.pixels.shape[:2]) for tile in tiles)

    def _read(self, parts: Sequence[Mapping[str, Any]], context: int) -> list[Picture]:
        """Stops as soon as they cannot fit, which bounds the work that one request can cause."""
        pictures, least = [], self._config.tokens_per_tile
        tokens = least * len(parts)
        for number, part in enumerate(parts, start=1):
            if tokens > context:
                flag = "--max-pixels" if self._config.tiling.is_native else "--max-tiles"
                message = (
                    f"The images need at least {tokens} tokens, but the context holds {context}. Send fewer, or make "
                    f'them smaller with "detail": "low" or {flag}.'
                )
                raise PromptTooLongError(message, tokens, context, at_least=True)
            try:
                pictures.append(self._pictures.read(part))
            except UsageError as error:
                raise UsageError(f"Image {number} cannot be used: {error}.") from error
            tokens += self._tokens(pictures[-1].tiles) - least
        return pictures

    def _marked(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Images go where their parts are. With InternVL's markup, markers in the text may place them instead."""
        if not (count := len(images_of(message))):
            return message
        markup, parts = self._config.markup, message["content"]
        if not markup:
            return {**message, "content": [IMAGE_PART if is_image(part) else part for part in parts]}
        others = [part for part in parts if not is_image(part)]
        texts = [part["text"] for part in others if isinstance(part, Mapping) and isinstance(part.get("text"), str)]
        pieces = _MARKER.split("\n".join(texts))
        if len(texts) == len(others) and len(pieces) == count + 1:
            content = [part for piece in pieces for part in (Markup(markup), {"type": "text", "text": piece})][1:]
        else:
            content = [Markup(markup + "\n") if is_image(part) else part for part in parts]
        return {**message, "content": content}


def images_of(message: Any) -> list[Mapping[str, Any]]:
    """A message's image parts. A malformed message has none, and the chat template says what is wrong with it."""
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(filter(is_image, content)) if isinstance(content, list) else []
