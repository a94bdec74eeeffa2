"""The decoder's last hidden states, kept by page as its keys are, for an MTP layer to draft from."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lmkiln.artifacts.plans import HIDDEN_STATES, PREVIOUS_STATES
from lmkiln.runtime.executors.batch import STATE_ROWS, SeqSlice
from lmkiln.runtime.sessions.base import NamedTensors


class HiddenStates:
    """A pool with a row for each place in each page, after a spare one.

    The decoder writes every token's row. The MTP layer reads them, and writes its own state after a sequence's last,
    where the next token that it drafts finds it. The decoder writes over those as it verifies the draft.
    """

    def __init__(self, pool: Tensor, page_size: int, draft_tokens: int = 0) -> None:
        self._pool, self._page_size, self._is_draft = pool, page_size, draft_tokens > 0
        self._taken = pool.new_empty(draft_tokens, pool.shape[1])

    def for_draft(self, max_tokens: int) -> "HiddenStates":
        return HiddenStates(self._pool, self._page_size, max_tokens)

    def rows(self, seqs: Sequence[SeqSlice]) -> npt.NDArray[np.int32]:
        """`STATE_ROWS`."""
        tables = [np.zeros((0, 2), np.int32)]
        for seq in seqs:
            size, first = self._page_size, seq.start // self._page_size
            positions = np.arange(seq.start, min(seq.end + 1, len(seq.pages) * size))
            own = 1 + np.asarray(seq.pages[first:])[positions // size - first] * size + positions % size
            tables.append(table := np.zeros((len(seq.token_ids), 2), np.int32))
            table[:, int(not self._is_draft)] = own[: len(table)]
            if self._is_draft and seq.outputs and len(own) > len(table):
                table[-1, 1] = own[-1]
        return np.concatenate(tables)

    def around(self, run: Callable[[NamedTensors], NamedTensors], inputs: NamedTensors) -> NamedTensors:
        """Runs a plan on the states that it reads, and keeps those that it gives."""
        inputs = dict(inputs)
        read, written = inputs.pop(STATE_ROWS).T
        if self._is_draft:  # into memory that lasts, since TensorRT keeps the address that it first saw
            inputs[PREVIOUS_STATES] = torch.index_select(self._pool, 0, read, out=self._taken[: len(read)])
        outputs = run(inputs)
        self._pool[written] = outputs[HIDDEN_STATES]
        return outputs
