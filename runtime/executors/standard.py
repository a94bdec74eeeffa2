"""Executors for plans of standard ops, which read the page pool and leave writing it to us."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.runtime.executors.base import Executor, SeqSlice
from lmkiln.runtime.executors.batch import StepInputs
from lmkiln.runtime.executors.images import image_inputs


class StandardExecutor(Executor):
    pools: dict[str, Tensor]

    @abstractmethod
    def execute(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        """Fills `outputs`, or replaces its tensors. All the tensors are on the device."""

    def forward(self, seqs: Sequence[SeqSlice], prev_token_ids: Tensor | None = None) -> Tensor:
        if prev_token_ids is not None:
            ids = prev_token_ids.tolist()
            known = [dataclasses.replace(seq, token_ids=[token]) for seq, token in zip(seqs, ids, strict=False)]
            seqs = [*known, *seqs[len(ids) :]]
        # The plan takes sequences of one length at a time. Decoding ones are neighbours, so they stay one batch.
        groups = itertools.groupby(seqs, lambda seq: len(seq.token_ids))
        return torch.cat([self._forward_alike(list(group)) for _, group in groups])

    def _forward_alike(self, seqs: list[SeqSlice]) -> Tensor:
        page_size = self.plan.page_size
        history_pages = plans.pages_for(max(seq.start for seq in seqs), page_size)
        step = StepInputs(seqs, max(history_pages, 1), pinned=False)
        inputs = step.views(step.host.to(self.device))
        inputs |= image_inputs(seqs, self.plan.image_width, self.dtype, self.device)
        del inputs[plans.QUERY_STARTS]

        tokens, rows = len(inputs[plans.TOKEN_IDS]), len(inputs[plans.LOGIT_ROWS])
        vocabulary = self.artifact.manifest.dimensions.vocabulary
        outputs = {plans.LOGITS: torch.empty(rows, vocabulary, dtype=self.dtype, device=self.device)}
        for name, cache in self.plan.caches.items():
            inputs[name] = self.pools[name].flatten(0, 2)
            outputs[name + plans.NEW_ROWS] = self.pools[name].new_empty(tokens, 2, cache.kv_heads, cache.head_dim)
        self.execute(inputs, outputs)

        places = [
            (seq.pages[position // page_size], position % page_size)
            for seq in seqs
            for position in range(seq.start, seq.start + len(seq.token_ids))
        ]
        pages, slots = torch.tensor(places, device=self.device).T
        for name, pool in self.pools.items():
            pool[pages, :, :, slots] = outputs[name + plans.NEW_ROWS]
        return outputs[plans.LOGITS][: step.outputs]
