"""A step's chunks as the arrays that plans take."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.runtime.executors.base import SeqSlice

_ALIGNMENT = 64  # int32s; TensorRT wants 256 bytes


class StepInputs:
    """All of a step's arrays in one host buffer, so that one copy takes them to the device.

    Steps of the same shape have the same layout, which a captured graph relies on.
    """

    def __init__(self, seqs: Sequence[SeqSlice], table_width: int, pinned: bool) -> None:
        starts = [0, *itertools.accumulate(len(seq.token_ids) for seq in seqs)]
        lists = {
            plans.TOKEN_IDS: [token for seq in seqs for token in seq.token_ids],
            plans.POSITIONS: [at for seq in seqs for at in range(seq.start, seq.start + len(seq.token_ids))],
            plans.QUERY_STARTS: starts,
            plans.LOGIT_ROWS: [
                row for seq, end in zip(seqs, starts[1:], strict=True) for row in range(end - seq.outputs, end)
            ],
        }
        self.outputs = len(lists[plans.LOGIT_ROWS])
        lists[plans.LOGIT_ROWS] = lists[plans.LOGIT_ROWS] or [0]  # no plan takes an empty tensor

        self._table_shape = (len(seqs), table_width)
        self._spans, end = {}, 0
        for name, size in [
            *((name, len(items)) for name, items in lists.items()),
            (plans.PAGE_TABLE, len(seqs) * table_width),
        ]:
            self._spans[name] = slice(end, end + size)
            end += size + -size % _ALIGNMENT
        self.host = torch.empty(end, dtype=torch.int32, pin_memory=pinned)

        array: npt.NDArray[np.int32] = self.host.numpy()
        array.fill(0)
        for name, items in lists.items():
            array[self._spans[name]] = items
        for row, seq in zip(array[self._spans[plans.PAGE_TABLE]].reshape(self._table_shape), seqs, strict=True):
            row[: len(seq.pages)] = seq.pages[:table_width]

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """The arrays within `host`, or within a copy of it."""
        views = {name: buffer[span] for name, span in self._spans.items()}
        views[plans.PAGE_TABLE] = views[plans.PAGE_TABLE].view(self._table_shape)
        return views
