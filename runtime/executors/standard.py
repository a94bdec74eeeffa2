"""The executor of plans of standard ONNX ops, which read the KV cache and leave writing it to us."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.runtime.executors.base import Executor, Limits
from lmkiln.runtime.executors.batch import Batch, PackedBatch
from lmkiln.runtime.sessions.base import Session


class StandardExecutor(Executor):
    """Runs a batch in groups of equal length, and writes each group's new keys and values to the cache."""

    def __init__(self, session: Session, limits: Limits) -> None:
        super().__init__(session, limits)
        self.pools = self.allocate_pools()

    def forward(self, batch: Batch) -> Tensor:
        seqs = batch.seqs
        if batch.prev_token_ids is not None:
            ids = batch.prev_token_ids.tolist()
            seqs = [
                *(replace(seq, token_ids=[token]) for seq, token in zip(seqs, ids, strict=False)),
                *seqs[len(ids) :],
            ]
        # The plan takes sequences of one length at a time. Decoding ones are neighbours, so they stay one batch.
        groups = itertools.groupby(seqs, lambda seq: len(seq.token_ids))
        return torch.cat([self._forward_alike(Batch(list(group))) for _, group in groups])

    def _forward_alike(self, batch: Batch) -> Tensor:
        history_pages = plans.pages_for(max(seq.start for seq in batch.seqs), self.plan.page_size)
        packed = PackedBatch(batch, max(history_pages, 1), pinned=False)
        inputs = packed.views(packed.host.to(self.device)) | batch.image_inputs(self.plan, self.device)
        del inputs[plans.QUERY_STARTS]
        inputs |= {name: pool.flatten(0, 2) for name, pool in self.pools.items()}
        outputs = self.session.run(inputs, len(inputs[plans.LOGIT_ROWS]))

        pages, rows = torch.tensor(batch.slots(self.plan.page_size), device=self.device).T
        for name, pool in self.pools.items():
            pool[pages, :, :, rows] = outputs[name + plans.NEW_ROWS]
        return outputs[plans.LOGITS][: packed.outputs]
