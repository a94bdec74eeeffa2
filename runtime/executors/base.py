"""The executor interface."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lmkiln.artifacts import serde
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plans import DTYPES, PLAN_FILE, Binding, Cache, Plan, pages_for
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.sharding import RankShard, ShardPlan, shard_plan_file
from lmkiln.errors import UsageError
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.plugins.host_memory import free_memory
from lmkiln.plugins.layouts import LAYOUTS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    """What a deployment allows of the memory, where that is less than the plan could use."""

    cache_share: float = 0.8  # of the memory that is free once the weights are in
    context: int | None = None  # tokens in one sequence
    sequences: int | None = None  # in one step


@dataclass(frozen=True, slots=True)
class SeqSlice:
    """One sequence's part in a step."""

    token_ids: Sequence[int]
    start: int  # the position of the first of them; all before it are in the cache
    pages: Sequence[int]  # of the whole sequence, these tokens included
    outputs: int = 1  # how many of the last tokens give logits
    images: Sequence[tuple[int, Tensor]] = ()  # an offset in the chunk, and the features [rows, width] that go there


class Executor(ABC):
    """Runs one plan's steps over its own page pool. Given a group, it runs that rank's share of them."""

    page_count: int

    def __init__(
        self,
        artifact: Artifact,
        entry: PlanEntry,
        limits: Limits,
        device: torch.device,
        group: Communicator | None = None,
    ) -> None:
        self.artifact = artifact
        self.key = entry.key
        self.limits = limits
        self.device = device
        self.dtype = DTYPES[entry.key.dtype]
        self.weight_bytes: dict[str, int] = {}  # of each that it has loaded
        self.group = group
        self.sharers = group.join(device) if group else 1  # ranks on its device
        self._shard = (
            artifact.record(ShardPlan, shard_plan_file(group.size)).ranks[group.rank] if group else RankShard()
        )
        self.plan = self.record(Plan, PLAN_FILE)

    @staticmethod
    @abstractmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        """Why this machine cannot run that plan, if it cannot."""

    @abstractmethod
    def forward(self, seqs: Sequence[SeqSlice], prev_token_ids: Tensor | None = None) -> Tensor:
        """Logits [outputs, vocabulary] on the device, which are valid until the next step. It may return early.

        `prev_token_ids` holds ids that the host has not seen yet. They replace the step's first tokens.
        """

    def confirm(self) -> None:  # noqa: B027
        """Raises if it has failed in the background. Results that have reached the host are good only after this."""

    def after_probes(self) -> None:  # noqa: B027 - most executors have nothing to do
        """Called once every kernel has run, and has been found right."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever dropping the executor would not."""

    @property
    def place(self) -> str:
        """Where it runs, for messages."""
        return str(self.device)

    @property
    def context(self) -> int:
        """The longest sequence that it can hold."""
        return min(self._wanted_context, self.page_count * self.plan.page_size)

    @property
    def max_sequences(self) -> int:
        return min(self.plan.max_sequences, self.limits.sequences or self.plan.max_sequences)

    @property
    def _wanted_context(self) -> int:
        compiled = self.artifact.manifest.dimensions.context
        return min(compiled, self.limits.context or compiled)

    def path(self, file: str) -> str:
        """Where one of this rank's plan files lies within the artifact."""
        return self.key.find(file, self.group.rank if self.group else 0, self.artifact.manifest.files)

    def read(self, file: str) -> bytes:
        return self.artifact.read(self.path(file))

    def record(self, kind: type[serde.Record], file: str) -> serde.Record:
        return self.artifact.record(kind, self.path(file))

    def tensor(self, name: str) -> Tensor:
        """This rank's part of a stored tensor."""
        return self._shard.tensor(name, self.artifact.tensor)

    def laid_out_weights(
        self, device: torch.device, names: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        bindings = self.plan.weights if names is None else {name: self.plan.weights[name] for name in names}
        for name, weight in lay_out(bindings, self.tensor, self.dtype, device):
            self.weight_bytes[name] = weight.nbytes
            yield name, weight

    def load_weights(self, device: torch.device) -> dict[str, Tensor]:
        return dict(self.laid_out_weights(device))

    def free_bytes(self) -> int:
        """Those that this rank may take."""
        if self.device.type == "cpu":
            return free_memory() // self.sharers
        return torch.cuda.mem_get_info(self.device)[0] // self.sharers

    def size_pools(self) -> None:
        """Sets `page_count`, to the same number on every rank. It counts on room for one page more."""
        plan, context = self.plan, self._wanted_context
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # repacking leaves its temporaries in torch's cache
        if self.group:
            self.group.exchange("weights are in")
        affordable = int(self.limits.cache_share * self.free_bytes()) // plan.page_bytes(self.key) - 1
        useful = plan.max_sequences * pages_for(context, plan.page_size)
        count = min(affordable, useful, (plan.max_pages or useful + 1) - 1)
        self.page_count = self.group.minimum(count) if self.group else count
        if self.page_count < 1:
            raise UsageError(f"The weights leave no memory for the KV cache on {self.place}.")
        if self.context < context:
            log.warning("Memory holds a context of %d tokens, not %d.", self.context, context)

    def allocate_pools(self) -> dict[str, Tensor]:
        """Zeroed pools of `page_count` pages and one more, where the padding of a batch may write."""
        self.size_pools()
        return {name: self._pool(cache) for name, cache in self.plan.caches.items()}

    def _pool(self, cache: Cache) -> Tensor:
        shape, dtype = self.plan.pool_shape(cache, self.page_count + 1), cache.element(self.key)
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)


def lay_out(
    bindings: Mapping[str, Binding], read: Callable[[str], Tensor], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Weights as a plan takes them, one at a time, from the stored tensors that `read` gives."""
    for name, binding in bindings.items():
        sources = (read(source).to(device) for source in binding.sources)
        yield name, LAYOUTS[binding.layout](dtype, *sources).contiguous()
