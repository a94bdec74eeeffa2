"""A step's chunks as the arrays that plans take."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.runtime.executors.base import Chunk

_ALIGNMENT = 64  # int32s; TensorRT wants 256 bytes


class StepInputs:
    """All of a step's arrays in one host buffer, so that one copy takes them to the device.

    Steps of the same shape have the same layout, which a captured graph relies on.
    """

    def __init__(self, chunks: Sequence[Chunk], table_width: int, pinned: bool) -> None:
        starts = [0, *itertools.accumulate(len(chunk.token_ids) for chunk in chunks)]
        lists = {
            plans.TOKEN_IDS: [token for chunk in chunks for token in chunk.token_ids],
            plans.POSITIONS: [at for chunk in chunks for at in range(chunk.start, chunk.start + len(chunk.token_ids))],
            plans.QUERY_STARTS: starts,
            plans.LOGIT_ROWS: [
                row for chunk, end in zip(chunks, starts[1:], strict=True) for row in range(end - chunk.outputs, end)
            ],
        }
        self.outputs = len(lists[plans.LOGIT_ROWS])
        lists[plans.LOGIT_ROWS] = lists[plans.LOGIT_ROWS] or [0]  # no plan takes an empty tensor

        self._table_shape = (len(chunks), table_width)
        self._spans, end = {}, 0
        for name, size in [
            *((name, len(items)) for name, items in lists.items()),
            (plans.PAGE_TABLE, len(chunks) * table_width),
        ]:
            self._spans[name] = slice(end, end + size)
            end += size + -size % _ALIGNMENT
        self.host = torch.empty(end, dtype=torch.int32, pin_memory=pinned)

        array: npt.NDArray[np.int32] = self.host.numpy()
        array.fill(0)
        for name, items in lists.items():
            array[self._spans[name]] = items
        for row, chunk in zip(array[self._spans[plans.PAGE_TABLE]].reshape(self._table_shape), chunks, strict=True):
            row[: len(chunk.pages)] = chunk.pages[:table_width]

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """The arrays within `host`, or within a copy of it."""
        views = {name: buffer[span] for name, span in self._spans.items()}
        views[plans.PAGE_TABLE] = views[plans.PAGE_TABLE].view(self._table_shape)
        return views
