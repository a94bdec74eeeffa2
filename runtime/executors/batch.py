"""One step's work, in the one form that is packed for the device and sent to the other ranks."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.images import ImageGrid
from lmkiln.artifacts.plans import Plan

_ALIGNMENT = 64  # int32s; TensorRT wants 256 bytes
_INLINE_BYTES = 1 << 16  # CUDA sends this much without waiting even if it is not pinned, which saves that time

STATE_ROWS = "state_rows"  # int32 [tokens, 2]: the row of `HiddenStates` that each token reads, and the one it writes
Tables = dict[str, Sequence[Sequence[int]] | npt.NDArray[np.int32]]  # the inputs that are matrices, by name
# The size of a step that counts a table's rows, where that is not its sequences.
_ROWS_OF = {plans.ADAPTER_TILES: "tiles", plans.AXIS_POSITIONS: "tokens", STATE_ROWS: "tokens"}


class StepShape(NamedTuple):
    """The sizes of a step's inputs."""

    tokens: int
    sequences: int
    outputs: int
    tiles: int = 1  # of `ADAPTER_TILES`


@dataclass(frozen=True, slots=True)
class SeqSlice:
    """One sequence's part in a step."""

    token_ids: Sequence[int]
    start: int  # the position of the first of them; all before it are in the cache
    pages: Sequence[int]  # of the whole sequence, these tokens included
    outputs: int = 1  # how many of the last tokens give logits
    images: Sequence[
        tuple[int, Tensor]
    ] = ()  # an offset among its tokens, and the features [rows, width] that go there
    slot: int | None = None  # its row of the device's page table, for as long as it holds pages
    known_pages: int = 0  # how many of `pages` earlier steps have put in that row
    # Under recurrent layers: where its state is at `start`, and where it then goes. With none, both are the spare slot,
    # which serves one sequence at a time.
    state_slots: tuple[int, ...] = ()
    # In a plan with a window: the pages of the windowed pools that these tokens attend to, by their index in the
    # sequence. With none it has the spare ones, which likewise serve one sequence at a time.
    window_pages: Mapping[int, int] = field(default_factory=dict)
    adapter: int = plans.NO_ADAPTER  # its slot
    grids: Sequence[ImageGrid] = ()  # of all the sequence's images

    @property
    def end(self) -> int:
        """The sequence's length after this step."""
        return self.start + len(self.token_ids)

    @property
    def new_pages(self) -> Sequence[int]:
        return self.pages[self.known_pages :]


@dataclass(frozen=True, slots=True)
class Batch:
    """The sequences of one step. Prefill chunks and decoding sequences may be mixed."""

    seqs: Sequence[SeqSlice]
    # Tokens that the last step sampled and the host has not seen yet. They replace the batch's first token ids.
    prev_token_ids: Tensor | None = None
    drafting: bool = False  # whether it is for the graph that drafts, and not for the decoder

    @property
    def shape(self) -> StepShape:
        tokens, outputs = sum(len(seq.token_ids) for seq in self.seqs), sum(seq.outputs for seq in self.seqs)
        return StepShape(tokens, len(self.seqs), outputs)

    @property
    def page_table(self) -> Tables:
        return {plans.PAGE_TABLE: [seq.pages for seq in self.seqs]}

    def slots(self, page_size: int) -> list[tuple[int, int]]:
        """For each token, the page and the row within it where its key and value go."""
        return [(seq.pages[at // page_size], at % page_size) for seq in self.seqs for at in range(seq.start, seq.end)]

    def image_inputs(self, plan: Plan, device: torch.device) -> dict[str, Tensor]:
        """The image features and their mask. Empty for a plan that takes no images."""
        if (spec := plan.inputs.get(plans.IMAGE_FEATURES)) is None:
            return {}
        starts = [0, *itertools.accumulate(len(seq.token_ids) for seq in self.seqs)]
        features = torch.zeros(starts[-1], int(spec.shape[1]), dtype=plans.DTYPES[spec.dtype], device=device)
        mask = torch.zeros(starts[-1], dtype=torch.int32, device=device)
        for seq, first in zip(self.seqs, starts, strict=False):
            for offset, rows in seq.images:
                span = slice(first + offset, first + offset + len(rows))
                features[span] = rows
                mask[span].fill_(1)
        return {plans.IMAGE_FEATURES: features, plans.IMAGE_MASK: mask}

    def to_message(self) -> tuple[list[Any], dict[str, Tensor]]:
        """JSON and host tensors for the other ranks. `prev_token_ids` travel apart, from device to device."""
        rows = [
            [
                list(seq.token_ids),
                seq.start,
                seq.outputs,
                [offset for offset, _ in seq.images],
                seq.slot,
                seq.known_pages,
                list(seq.new_pages),
                seq.state_slots,
                list(seq.window_pages.items()),
                seq.adapter,
                seq.grids,
            ]
            for seq in self.seqs
        ]
        # Copies, since safetensors refuses views of one tensor.
        images = {
            f"{index}.{offset}": features.to("cpu", copy=True).contiguous()
            for index, seq in enumerate(self.seqs)
            for offset, features in seq.images
        }
        return rows, images

    @classmethod
    def from_message(
        cls,
        rows: Sequence[Any],
        images: Mapping[str, Tensor],
        prev_token_ids: Tensor | None,
        pages_by_slot: dict[int, list[int]],
    ) -> "Batch":
        """A message holds only new pages. The receiver keeps the others in `pages_by_slot`, which this updates."""
        seqs = []
        for index, row in enumerate(rows):
            token_ids, start, outputs, offsets, slot, known_pages, new_pages, states, window, adapter, grids = row
            pages = [] if slot is None else pages_by_slot.setdefault(slot, [])
            pages[known_pages:] = new_pages
            features = [(offset, images[f"{index}.{offset}"]) for offset in offsets]
            held = slot, known_pages, tuple(states), dict(window), adapter, [ImageGrid(*grid) for grid in grids]
            seqs.append(SeqSlice(token_ids, start, pages, outputs, features, *held))
        return cls(seqs, prev_token_ids)


class PackedBatch:
    """All of a batch's arrays in one host buffer, so that one copy takes them to the device.

    Given a larger `shape`, it pads them: with sequences of no tokens, and then tokens of no sequence. The layout
    depends on the shape alone, which a captured graph relies on, and on the `widths` of the tables, whose rows are cut
    or padded to fit.
    """

    def __init__(
        self, batch: Batch, tables: Tables, widths: Mapping[str, int], pinned: bool, shape: StepShape | None = None
    ) -> None:
        seqs, shape = batch.seqs, shape or batch.shape
        starts = [0, *itertools.accumulate(len(seq.token_ids) for seq in seqs)]
        lists = {
            plans.TOKEN_IDS: [token for seq in seqs for token in seq.token_ids],
            plans.POSITIONS: [at for seq in seqs for at in range(seq.start, seq.end)],
            plans.QUERY_STARTS: starts + starts[-1:] * (shape.sequences - len(seqs)),
            plans.LOGIT_ROWS: [
                row for seq, end in zip(seqs, starts[1:], strict=True) for row in range(end - seq.outputs, end)
            ],
        }
        self.outputs = len(lists[plans.LOGIT_ROWS])
        self._widths = widths
        self._spans, end = _layout(shape, *widths.items())
        array = np.zeros(end, np.int32)
        for name, items in lists.items():
            array[self._spans[name].start : self._spans[name].start + len(items)] = items
        for name, rows in tables.items():
            places = array[self._spans[name]].reshape(-1, widths[name])
            if isinstance(rows, np.ndarray):
                places[: len(rows)] = rows
            else:
                for place, row in zip(places, rows, strict=False):
                    place[: len(row)] = row[: len(place)]
        self.host = torch.from_numpy(array)
        if pinned and array.nbytes > _INLINE_BYTES:
            self.host = self.host.pin_memory()

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """The arrays within `host`, or within a copy of it."""
        views = {name: buffer[span] for name, span in self._spans.items()}
        return views | {name: views[name].view(-1, width) for name, width in self._widths.items()}


@functools.lru_cache(maxsize=1024)
def _layout(shape: StepShape, *widths: tuple[str, int]) -> tuple[dict[str, slice], int]:
    """Where each array lies, and their end."""
    sizes = {
        plans.TOKEN_IDS: shape.tokens,
        plans.POSITIONS: shape.tokens,
        plans.QUERY_STARTS: shape.sequences + 1,
        plans.LOGIT_ROWS: max(shape.outputs, 1),  # no plan takes an empty tensor
        **{name: getattr(shape, _ROWS_OF.get(name, "sequences")) * width for name, width in widths},
    }
    spans, end = {}, 0
    for name, size in sizes.items():
        spans[name] = slice(end, end + size)
        end += size + -size % _ALIGNMENT
    return spans, end
