"""From a message's image part to tiles."""

import dataclasses
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from lmkiln.artifacts.images import ImageTiling
from lmkiln.errors import UsageError
from lmkiln.runtime.multimodal.decoding import decode
from lmkiln.runtime.multimodal.fetching import MAX_BYTES, Fetcher, within_limit
from lmkiln.runtime.multimodal.inputs import Tile
from lmkiln.runtime.multimodal.tiling import cut_tiles, with_max_tiles, within_pixels

_MOST_TILES = 128
_USUAL_SQUARES = 4096  # at native resolution, unless --max-pixels allows more: 4 megapixels in Qwen3-VL
_LOW_DETAIL_PIXELS = 512 * 512  # at native resolution, as OpenAI has it
_REMEMBERED_FILES = 32  # each takes up to 13 MB, at the usual limits
_DECODERS = 4  # at once; a photograph takes hundreds of megabytes while it is decoded


class Picture(NamedTuple):
    tiles: tuple[Tile, ...]  # as in `Cut`
    columns: int


def chosen_tiling(tiling: ImageTiling, max_tiles: int | None, max_pixels: int | None, most_squares: int) -> ImageTiling:
    """The model's, under the user's limits. `most_squares` is what the tower's plan takes at native resolution."""
    if max_tiles is not None:
        if tiling.is_native:
            raise UsageError("This model takes each image whole, so it has no --max-tiles. Use --max-pixels.")
        if type(max_tiles) is not int or not 1 <= max_tiles <= _MOST_TILES:
            raise UsageError(f"--max-tiles must be from 1 to {_MOST_TILES}, not {max_tiles!r}.")
        tiling = with_max_tiles(tiling, max_tiles)
    square = tiling.size**2
    if max_pixels is None:
        return within_pixels(tiling, _USUAL_SQUARES * square)
    most = square * (most_squares if tiling.is_native else _MOST_TILES)
    if type(max_pixels) is not int or not square <= max_pixels <= most:
        raise UsageError(f"--max-pixels must be from {square} to {most} for this plan, not {max_pixels!r}.")
    return within_pixels(dataclasses.replace(tiling, max_pixels=max_pixels), max_pixels)


class ImageReader:
    """Fetches, decodes and tiles images, on any thread. It caches the last few, as each turn of a chat resends them."""

    def __init__(self, tiling: ImageTiling, hosts: Sequence[str] = ()) -> None:
        self._tiling, self._hosts = tiling, hosts
        self._fetcher = Fetcher(hosts)
        self._remembered: OrderedDict[tuple[bytes, ImageTiling], Picture] = OrderedDict()
        self._lock = threading.Lock()
        self._decoders = threading.Semaphore(_DECODERS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the settings alone."""
        return ImageReader, (self._tiling, self._hosts)

    def read(self, part: Mapping[str, Any]) -> Picture:
        """The tiles of one image part. Errors are clauses, for the caller to say which image they are about."""
        source, settings = source_of(part)
        tiling = self._tiling_for(settings)
        if isinstance(source, Image.Image):
            return _picture(decode(source), tiling)
        content = self._content(source)
        key = hashlib.sha256(content).digest(), tiling
        with self._lock:
            picture = self._remembered.get(key)
        if picture is None:
            with self._decoders:
                picture = _picture(decode(content), tiling)
        with self._lock:
            self._remembered[key] = picture
            self._remembered.move_to_end(key)
            if len(self._remembered) > _REMEMBERED_FILES:
                self._remembered.popitem(last=False)
        return picture

    def _tiling_for(self, settings: Mapping[str, Any]) -> ImageTiling:
        """A request may ask for less, in OpenAI's way, LMDeploy's or Qwen's, but never for more."""
        tiling, detail = self._tiling, settings.get("detail")
        if detail not in (None, "auto", "low", "high", "original"):
            raise UsageError(f"its detail must be auto, low or high, not {detail!r:.40}")
        asked = {key: settings[key] for key in ("max_dynamic_patch", "max_pixels") if settings.get(key) is not None}
        for key, most in asked.items():
            if type(most) is not int or most < 1:
                raise UsageError(f"its {key} must be a positive integer, not {most!r:.40}")
            if key == "max_pixels":
                tiling = within_pixels(tiling, most)
            else:
                tiling = with_max_tiles(tiling, min(most, tiling.max_tiles))
        is_low = detail == "low" and not asked
        return within_pixels(tiling, _LOW_DETAIL_PIXELS if tiling.is_native else 1) if is_low else tiling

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


def _picture(image: Image.Image, tiling: ImageTiling) -> Picture:
    tiles, columns = cut_tiles(image, tiling)
    digests = (hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest() for pixels in tiles)
    return Picture(tuple(map(Tile, tiles, digests)), columns)
