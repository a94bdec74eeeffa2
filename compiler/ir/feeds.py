"""The inputs of a graph, for the evaluator."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.adapter_slots import probe_factors, tiles_of
from lmkiln.artifacts.image_inputs import Pixels, axis_positions, tower_inputs
from lmkiln.artifacts.images import ImageGrid, VisionConfig
from lmkiln.compiler.ir.graph import name_of, shape_of

Feed = Callable[[ir.Value], Tensor]  # gives any of a graph's inputs, for one batch

_BATCH_TOKENS = 1024


class MultimodalSample(list[int]):
    """Token ids for the evaluator, of which some stand for images."""

    def __init__(
        self,
        token_ids: Iterable[int],
        images: Sequence[tuple[int, Tensor]],
        digest: str,
        grids: Sequence[ImageGrid] = (),
    ) -> None:
        super().__init__(token_ids)
        self.grids = grids
        self.images = images  # (first position, features)
        self.digest = digest  # of the pixels

    def __repr__(self) -> str:
        """It tells samples apart, as that of a plain list does."""
        return f"{super().__repr__()} with images {self.digest}"


class TokenFeed:
    """A decoder's inputs for whole sequences that lie end to end, each with its own cache page and state slot.

    In a graph that takes adapters, they all have the probe adapter.
    """

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self.sequences = sequences
        self.lengths = [len(sequence) for sequence in sequences]
        starts = [0, *itertools.accumulate(self.lengths)]
        arrays = {
            plans.TOKEN_IDS: [token for sequence in sequences for token in sequence],
            plans.POSITIONS: [position for length in self.lengths for position in range(length)],
            plans.QUERY_STARTS: starts,
            plans.PAGE_TABLE: [[page] for page in range(len(sequences))],
            plans.STATE_SLOTS: [[slot, slot] for slot in range(len(sequences))],
            plans.LOGIT_ROWS: list(range(starts[-1])),
        }
        self._arrays = {name: torch.tensor(values) for name, values in arrays.items()}

    def __call__(self, value: ir.Value) -> Tensor:
        if value.name in self._arrays:
            return self._arrays[name_of(value)]
        if value.name in (plans.IMAGE_FEATURES, plans.IMAGE_MASK):
            return self._image_input(value)
        if value.name == plans.AXIS_POSITIONS:
            chunks = (
                (each.grids if isinstance(each, MultimodalSample) else (), 0, len(each)) for each in self.sequences
            )
            return torch.from_numpy(axis_positions(chunks))
        if value.name == plans.ADAPTER_TILES:
            return torch.from_numpy(tiles_of([(0, sum(self.lengths))]))
        if shape_of(value)[0] == plans.ADAPTER_SLOTS:
            return probe_factors(name_of(value), shape_of(value)[1:])[None]
        sizes = {"pages": len(self.lengths), plans.SLOTS: len(self.lengths), "page_size": max(self.lengths)}
        return torch.zeros([size if isinstance(size, int) else sizes[size] for size in shape_of(value)])

    def _image_input(self, value: ir.Value) -> Tensor:
        is_mask, parts = value.name == plans.IMAGE_MASK, []
        for sequence in self.sequences:
            parts.append(torch.zeros(len(sequence), *shape_of(value)[1:]))
            for start, features in sequence.images if isinstance(sequence, MultimodalSample) else ():
                parts[-1][start : start + len(features)] = 1 if is_mask else features
        return torch.cat(parts).to(torch.int32 if is_mask else torch.float32)


def tile_feed(tiles: Sequence[Pixels], config: VisionConfig) -> Feed:
    """A vision tower's inputs."""
    inputs = tower_inputs(tiles, config)
    return lambda value: inputs[name_of(value)]


def token_feeds(sequences: Sequence[Sequence[int]]) -> list[TokenFeed]:
    """The sequences in order, in batches of about `_BATCH_TOKENS`."""
    batches: list[list[Sequence[int]]] = [[]]
    for sequence in sequences:
        if batches[-1] and sum(map(len, batches[-1])) + len(sequence) > _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(sequence)
    return list(map(TokenFeed, batches))
