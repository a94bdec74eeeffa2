"""Several ranks as one executor, so that nothing above it knows of ranks."""

import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.reader import Artifact
from lmkiln.errors import Error
from lmkiln.plugins.distributed import communicator
from lmkiln.runtime.distributed import rpc, startup
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.registry import open_executor


class DistributedExecutor(Executor):
    """Runs rank 0's share of each step, having told the other ranks to run theirs."""

    def __init__(self, artifact: Artifact, entry: PlanEntry, limits: Limits) -> None:
        self._workers = pool = startup.start_workers(entry.key.tp)
        self._number = next(pool.model_numbers)
        if not pool.persistent:
            weakref.finalize(self, pool.close)
        with pool.in_lockstep():
            pool.set_timeout(communicator.LOAD_LIMIT)
            where: dict[str, Any] = {"folder": str(artifact.folder.absolute()), "digest": artifact.digest}
            self._command("load", **where, plan=str(entry.key), limits=dataclasses.asdict(limits))
            self._own = open_executor(artifact, entry, limits, pool.group)
            probe_rows = pool.group.exchange(self._own.plan.probe_rows)
            pool.set_timeout(rpc.SILENCE_LIMIT)
            super().__init__(self._own.session, limits)
        # Ranks of other shapes have other kernels, and the probes must reach those too.
        self.plan = dataclasses.replace(self.plan, probe_rows=tuple(sorted(set().union(*probe_rows))))
        self.page_count, self.state_count = self._own.page_count, self._own.state_count
        self.window_count, self.drafter = self._own.window_count, self._own.drafter

    def forward(self, batch: Batch) -> Tensor:
        return self._forward(batch)  # each rank's own executor tells a draft's batch from the decoder's

    def hold_adapter(self, slot: int, factors: Mapping[str, Tensor]) -> None:
        with self._workers.in_lockstep():
            self._command("hold_adapter", factors, slot=slot)
            self._own.hold_adapter(slot, factors)

    def _forward(self, batch: Batch) -> Tensor:
        (rows, images), prev_token_ids = batch.to_message(), batch.prev_token_ids
        with self._workers.in_lockstep():
            count = None if prev_token_ids is None else len(prev_token_ids)
            self._command("step", images, seqs=rows, prev_token_ids=count, drafting=batch.drafting)
            if prev_token_ids is not None:  # from device to device, so that no host waits for it
                self._workers.group.broadcast(prev_token_ids.long().contiguous())
            logits = self._own.forward(batch)
            if logits.is_cuda:
                self._workers.last_step = torch.cuda.current_stream().record_event()
        return logits

    def confirm(self) -> None:
        self._workers.confirm()

    def after_probes(self) -> None:
        with self._workers.in_lockstep():
            self._command("after_probes")
            self._own.after_probes()

    def close(self) -> None:
        if not hasattr(self, "_own"):
            return
        if not self._workers.ended:
            with contextlib.suppress(Error), self._workers.in_lockstep():
                if self._workers.last_step is not None:  # it needs the other ranks to finish
                    self._workers.last_step.synchronize()
                self._command("unload")
        self._own.close()
        del self._own, self.session, self.drafter
        if self._workers.group.capturable:
            gc.collect()  # NCCL closes only when no graph holds its collectives
        if not self._workers.persistent:
            self._workers.close()

    def _command(self, command: str, tensors: Mapping[str, Tensor] | None = None, **details: Any) -> None:
        self._workers.broadcast({"command": command, "model": self._number, **details}, tensors)
