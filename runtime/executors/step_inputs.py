"""A step's inputs on the device. They stay at the same addresses, because CUDA graphs read them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lmkiln.artifacts.adapter_slots import most_tiles
from lmkiln.artifacts.plans import IMAGE_MASK, PAGE_TABLE, TOKEN_IDS, WINDOW_TABLE, Plan, window_span
from lmkiln.runtime.executors.batch import Batch, PackedBatch, SeqSlice, StepShape, Tables


class StepInputs:
    """Buffers for the largest step. Any other step uses the start of each."""

    def __init__(
        self, plan: Plan, device: torch.device, table_width: int, spare_page: int, widths: Mapping[str, int]
    ) -> None:
        self._plan, self._device = plan, device
        self._widths = dict(widths)  # of the tables that the host sends whole
        if plan.window:
            self._widths[WINDOW_TABLE] = min(window_span(plan.max_tokens, plan.window, plan.page_size), table_width)
        largest = StepShape(
            plan.max_tokens, plan.max_sequences + 1, plan.max_tokens, most_tiles(plan.max_tokens, plan.max_sequences)
        )
        self._packed = self._pack(Batch([]), {}, largest).host.to(device)
        self._table = PageTable(plan.max_sequences, table_width, spare_page, device)
        self._images = Batch([SeqSlice(range(plan.max_tokens), 0, [])]).image_inputs(plan, device)
        self._holds_images = False

    def views(self, shape: StepShape) -> dict[str, Tensor]:
        """Where a step of that shape finds its inputs."""
        views = self._pack(Batch([]), {}, shape).views(self._packed)
        if PAGE_TABLE in self._plan.inputs:
            views[PAGE_TABLE] = self._table.in_step_order[: shape.sequences]
        return views | {name: buffer[: shape.tokens] for name, buffer in self._images.items()}

    def load(self, batch: Batch, tables: Tables, shape: StepShape) -> None:
        """Copies a batch in, padded to that shape."""
        packed = self._pack(batch, tables, shape)
        self._packed[: len(packed.host)].copy_(packed.host, non_blocking=True)
        if (sampled := batch.prev_token_ids) is not None:
            packed.views(self._packed)[TOKEN_IDS][: len(sampled)].copy_(sampled)
        self._table.update(batch.seqs)
        if self._images:
            self._load_images(batch)

    def _load_images(self, batch: Batch) -> None:
        if self._holds_images:
            self._images[IMAGE_MASK].zero_()
        self._holds_images = any(seq.images for seq in batch.seqs)
        if self._holds_images:
            for name, rows in batch.image_inputs(self._plan, self._device).items():
                self._images[name][: len(rows)] = rows

    def _pack(self, batch: Batch, tables: Tables, shape: StepShape) -> PackedBatch:
        return PackedBatch(batch, tables, self._widths, self._device.type == "cuda", shape)


class PageTable:
    """The running sequences' pages, kept on the device, so that the host sends only those that are new.

    A sequence keeps a row, its slot, from step to step. The kernels read a copy in the step's order, whose rows past
    the last sequence name the spare page: that is where padding writes.
    """

    def __init__(self, slots: int, width: int, spare_page: int, device: torch.device) -> None:
        self._by_slot = torch.full((slots + 1, width), spare_page, dtype=torch.int32, device=device)
        self.in_step_order = self._by_slot.clone()
        self._spare_slot = slots
        self._order: list[int] = []

    def update(self, seqs: Sequence[SeqSlice]) -> None:
        """A sequence with no slot, such as a probe, has its pages in this step's copy alone."""
        order = [self._spare_slot if seq.slot is None else seq.slot for seq in seqs]
        grown = [(seq.slot, seq) for seq in seqs if seq.slot is not None and seq.known_pages < len(seq.pages)]
        slotless = [(row, seq) for row, seq in enumerate(seqs) if seq.slot is None]
        if grown or slotless or order != self._order:
            self._write(self._by_slot, grown)
            rows = order + [self._spare_slot] * (len(self._order) - len(order))
            torch.index_select(self._by_slot, 0, self._upload(rows), out=self.in_step_order[: len(rows)])
            self._order = order
            self._write(self.in_step_order, slotless)

    def _write(self, table: Tensor, rows: Sequence[tuple[int, SeqSlice]]) -> None:
        """Adds each sequence's new pages to that row."""
        places, pages = list[int](), list[int]()
        for row, seq in rows:
            first = row * table.shape[1]
            places += range(first + seq.known_pages, first + len(seq.pages))
            pages += seq.new_pages
        if pages:
            both = self._upload(places + pages)
            table.view(-1)[both[: len(pages)]] = both[len(pages) :]

    def _upload(self, values: list[int]) -> Tensor:
        host, device = torch.from_numpy(np.array(values, np.int32)), self._by_slot.device
        return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
