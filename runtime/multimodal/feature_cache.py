"""Gives each step the features of the tiles that it covers, and encodes those that it has not seen lately."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from lmkiln.artifacts.plans import FEATURES, pages_for
from lmkiln.plugins.cuda.timing import Stopwatch
from lmkiln.runtime.multimodal.encoder import Encoder
from lmkiln.runtime.multimodal.inputs import PlacedImage, Tile

_CACHE_BYTES = 256 << 20  # 256 tiles of InternVL2-2B, or 8 megapixels of Qwen3-VL-8B
_MOST_BLOCKS = 4096
_NATIVE_BLOCK = 256  # rows. Where tiles have one size, a block is a tile's


class _Piece(NamedTuple):
    offset: int  # within its chunk
    tile: Tile
    block: int  # of the tile's features
    rows: slice  # of that block


class FeatureCache:
    """An LRU cache of tiles' features. A long prompt is encoded as its prefill advances, so no step waits long."""

    def __init__(self, encoder: Encoder, capacity: int | None = None) -> None:
        """`capacity` is in blocks. By default it holds two of the largest tile, if nothing else."""
        self.encoder, tiling = encoder, encoder.config.tiling
        self.tiles_encoded = 0
        self._stopwatches: deque[Stopwatch] = deque()
        self._block_rows = _NATIVE_BLOCK if tiling.is_native else encoder.config.tokens_per_tile
        block = encoder.session.blank_outputs(self._block_rows)[FEATURES]
        least = 2 * pages_for(max(tiling.max_pixels * tiling.is_native // tiling.size**2, 1), self._block_rows)
        capacity = capacity or min(max(_CACHE_BYTES // block.nbytes, least), _MOST_BLOCKS)
        self._pool = block.new_empty(capacity, *block.shape)  # taken now, so that the KV cache leaves room for it
        self._free = list(range(capacity))
        self._blocks: OrderedDict[bytes, list[int]] = OrderedDict()  # by tile, least recently used first

    def rows_for(self, chunks: Sequence[tuple[Sequence[PlacedImage], int, int]]) -> list[list[tuple[int, Tensor]]]:
        """`SeqSlice.images` for each (images, start, end) of one step. The rows are valid until the next call."""
        pieces = [list(self._pieces(*chunk)) for chunk in chunks]
        blocks = self._features({piece.tile.digest: piece.tile for of_chunk in pieces for piece in of_chunk})
        return [[(at, blocks[tile.digest][block][rows]) for at, tile, block, rows in each] for each in pieces]

    def take_seconds(self) -> float:
        """The time of the encoding that has ended since the last call. It never waits for the device."""
        seconds = 0.0
        while self._stopwatches and self._stopwatches[0].ended:
            seconds += self._stopwatches.popleft().seconds()
        return seconds

    def _pieces(self, images: Sequence[PlacedImage], start: int, end: int) -> Iterator[_Piece]:
        for image in (each for each in images if each.start < end and start < each.end):
            length = (image.end - image.start) // len(image.tiles)
            for first in range(image.start, image.end, self._block_rows):
                if (low := max(first, start)) < (high := min(first + self._block_rows, image.end, end)):
                    tile, within = divmod(first - image.start, length)
                    rows = slice(low - first, high - first)
                    yield _Piece(low - start, image.tiles[tile], within // self._block_rows, rows)

    def _features(self, tiles: dict[bytes, Tile]) -> dict[bytes, Sequence[Tensor]]:
        """Each tile's blocks."""
        found: dict[bytes, Sequence[Tensor]] = {}
        for digest in filter(self._blocks.__contains__, tiles):
            self._blocks.move_to_end(digest)
            found[digest] = [self._pool[block] for block in self._blocks[digest]]
        if not (missing := [tile for digest, tile in tiles.items() if digest not in found]):
            return found

        stopwatch, room = Stopwatch(self.encoder.device), len(self._pool) - sum(map(len, found.values()))
        pixels = [tile.pixels for tile in missing]
        fresh = self.encoder.encode(pixels).split([*map(self.encoder.tokens_of, pixels)])
        self.tiles_encoded += len(missing)
        # The last tile may go on in the next step, so it is kept first. This step's known ones must stay as they are.
        for tile, features in reversed([*zip(missing, fresh, strict=True)]):
            found[tile.digest] = blocks = features.split(self._block_rows)
            if (room := room - len(blocks)) >= 0:
                self._keep(tile.digest, blocks)
        stopwatch.stop()
        self._stopwatches.append(stopwatch)
        return found

    def _keep(self, digest: bytes, blocks: Sequence[Tensor]) -> None:
        while len(self._free) < len(blocks):
            self._free += self._blocks.popitem(last=False)[1]
        self._blocks[digest] = [self._free.pop() for _ in blocks]
        for place, rows in zip(self._blocks[digest], blocks, strict=True):
            self._pool[place, : len(rows)] = rows
