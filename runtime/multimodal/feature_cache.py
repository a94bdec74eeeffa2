"""Gives each step the features of the tiles that it covers, and encodes those that it has not seen lately."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmkiln.artifacts.plans import FEATURES
from lmkiln.plugins.cuda.timing import Stopwatch
from lmkiln.runtime.multimodal.encoder import Encoder
from lmkiln.runtime.multimodal.inputs import PlacedImage, Tile

_CACHE_BYTES = 256 << 20  # 256 tiles of a 2B model
_MOST_TILES = 4096


class _Piece(NamedTuple):
    offset: int  # within its chunk
    tile: Tile
    rows: slice  # of the tile's features


class FeatureCache:
    """An LRU cache of tiles' features. A long prompt is encoded as its prefill advances, so no step waits long."""

    def __init__(self, encoder: Encoder, capacity: int | None = None) -> None:
        self.encoder = encoder
        self.tiles_encoded = 0
        self._stopwatches: deque[Stopwatch] = deque()
        tile = encoder.session.blank_outputs(encoder.config.tokens_per_tile)[FEATURES]
        capacity = capacity or min(max(_CACHE_BYTES // tile.nbytes, 1), _MOST_TILES)
        self._pool = tile.new_empty(capacity, *tile.shape)  # taken now, so that the KV cache leaves room for it
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def rows_for(self, chunks: Sequence[tuple[Sequence[PlacedImage], int, int]]) -> list[list[tuple[int, Tensor]]]:
        """`SeqSlice.images` for each (images, start, end) of one step. The rows are valid until the next call."""
        pieces = [list(self._pieces(*chunk)) for chunk in chunks]
        features = self._features({piece.tile.digest: piece.tile for of_chunk in pieces for piece in of_chunk})
        return [[(offset, features[tile.digest][rows]) for offset, tile, rows in of_chunk] for of_chunk in pieces]

    def take_seconds(self) -> float:
        """The time of the encoding that has ended since the last call. It never waits for the device."""
        seconds = 0.0
        while self._stopwatches and self._stopwatches[0].ended:
            seconds += self._stopwatches.popleft().seconds()
        return seconds

    def _pieces(self, images: Sequence[PlacedImage], start: int, end: int) -> Iterator[_Piece]:
        length = self.encoder.config.tokens_per_tile
        for image in images:
            if image.start < end and start < image.end:
                for first, tile in zip(range(image.start, image.end, length), image.tiles, strict=True):
                    if (low := max(first, start)) < (high := min(first + length, end)):
                        yield _Piece(low - start, tile, slice(low - first, high - first))

    def _features(self, tiles: dict[bytes, Tile]) -> dict[bytes, Tensor]:
        known = {digest: self._pool[self._slots[digest]] for digest in tiles if digest in self._slots}
        for digest in known:
            self._slots.move_to_end(digest)
        if not (missing := [tile for digest, tile in tiles.items() if digest not in known]):
            return known

        stopwatch = Stopwatch(self.encoder.device)
        shape, pinned = (len(missing), *missing[0].pixels.shape), self.encoder.device.type == "cuda"
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
        np.stack([tile.pixels for tile in missing], out=pixels.numpy())
        fresh = dict(zip((tile.digest for tile in missing), self.encoder.encode(pixels), strict=True))
        self.tiles_encoded += len(fresh)
        # The last tile may go on in the next step, so it is kept first. This step's known ones must stay as they are.
        for digest in [*reversed(fresh)][: len(self._pool) - len(known)]:
            self._keep(digest, fresh[digest])
        stopwatch.stop()
        self._stopwatches.append(stopwatch)
        return known | fresh

    def _keep(self, digest: bytes, features: Tensor) -> None:
        slot = len(self._slots) if len(self._slots) < len(self._pool) else self._slots.popitem(last=False)[1]
        self._slots[digest] = slot
        self._pool[slot] = features
