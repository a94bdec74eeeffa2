"""From a message's image part to tiles."""

import dataclasses
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from lmkiln.artifacts.images import ImageTiling
from lmkiln.errors import UsageError
from lmkiln.runtime.multimodal.decoding import decode
from lmkiln.runtime.multimodal.fetching import MAX_BYTES, Fetcher, within_limit
from lmkiln.runtime.multimodal.inputs import Tile
from lmkiln.runtime.multimodal.tiling import cut_tiles

Tiles = tuple[Tile, ...]

_MOST_TILES = 128
_REMEMBERED_FILES = 32  # each takes up to 8 MB, at 13 tiles of 448 pixels
_DECODERS = 4  # at once; a photograph takes hundreds of megabytes while it is decoded


class ImageReader:
    """Fetches, decodes and tiles images, on any thread. It caches the last few, as each turn of a chat resends them."""

    def __init__(self, tiling: ImageTiling, hosts: Sequence[str] = (), max_tiles: int | None = None) -> None:
        if max_tiles is not None and (type(max_tiles) is not int or not 1 <= max_tiles <= _MOST_TILES):
            raise UsageError(f"--max-tiles must be from 1 to {_MOST_TILES}, not {max_tiles!r}.")
        self._tiling, self._hosts = _with_cap(tiling, max_tiles or tiling.max_tiles), hosts
        self._fetcher = Fetcher(hosts)
        self._remembered: OrderedDict[tuple[bytes, ImageTiling], Tiles] = OrderedDict()
        self._lock = threading.Lock()
        self._decoders = threading.Semaphore(_DECODERS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the settings alone."""
        return ImageReader, (self._tiling, self._hosts)

    def read(self, part: Mapping[str, Any]) -> Tiles:
        """The tiles of one image part. Errors are clauses, for the caller to say which image they are about."""
        source, settings = source_of(part)
        tiling = self._tiling_for(settings)
        if isinstance(source, Image.Image):
            return _tiles(decode(source), tiling)
        content = self._content(source)
        key = hashlib.sha256(content).digest(), tiling
        with self._lock:
            tiles = self._remembered.get(key)
        if tiles is None:
            with self._decoders:
                tiles = _tiles(decode(content), tiling)
        with self._lock:
            self._remembered[key] = tiles
            self._remembered.move_to_end(key)
            if len(self._remembered) > _REMEMBERED_FILES:
                self._remembered.popitem(last=False)
        return tiles

    def _tiling_for(self, settings: Mapping[str, Any]) -> ImageTiling:
        """A request may ask for fewer tiles, in OpenAI's way or in LMDeploy's, but never for more."""
        detail, wanted = settings.get("detail"), settings.get("max_dynamic_patch")
        if detail not in (None, "auto", "low", "high", "original"):
            raise UsageError(f"its detail must be auto, low or high, not {detail!r:.40}")
        if wanted is None:
            wanted = 1 if detail == "low" else self._tiling.max_tiles
        if type(wanted) is not int or wanted < 1:
            raise UsageError(f"its max_dynamic_patch must be a positive integer, not {wanted!r:.40}")
        return _with_cap(self._tiling, min(wanted, self._tiling.max_tiles))

    def _content(self, source: Any) -> bytes:
        """Text is always a URL. So nothing that arrives as JSON can name a local file."""
        if isinstance(source, str):
            return self._fetcher.read(source)
        if isinstance(source, bytes | bytearray):
            return within_limit(bytes(source))
        if not isinstance(source, os.PathLike):
            raise UsageError('it must be like {"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}')
        try:
            with Path(source).open("rb") as file:
                return within_limit(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise UsageError(f"{source} cannot be read ({error.strerror})") from error


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def source_of(part: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """The image and its settings, from a part in OpenAI's form or in that of transformers."""
    if isinstance(inner := part.get("image_url"), Mapping):
        return inner.get("url"), inner
    return next((part[key] for key in ("image_url", "image", "url", "path") if key in part), None), part


def _tiles(image: Image.Image, tiling: ImageTiling) -> Tiles:
    return tuple(Tile(pixels, hashlib.sha256(pixels.tobytes()).digest()) for pixels in cut_tiles(image, tiling))


def _with_cap(tiling: ImageTiling, cap: int) -> ImageTiling:
    return dataclasses.replace(tiling, min_tiles=min(tiling.min_tiles, cap), max_tiles=cap)
