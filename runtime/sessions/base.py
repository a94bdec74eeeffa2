"""The session interface, which is the same for a decoder and for a vision tower."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import psutil
import torch
from torch import Tensor

from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import DTYPES, HIDDEN_STATES, NEW_ROWS, STATE_SLOTS, TOKEN_IDS
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.plugins.host_memory import free_memory

NamedTensors = dict[str, Tensor]
Run = Callable[[NamedTensors, int], NamedTensors]


class Session(ABC):
    """One plan, loaded on its device. Given a group, it runs that rank's share."""

    def __init__(self, files: PlanFiles, device: torch.device, group: Communicator | None) -> None:
        self.files = files
        self.key = files.key
        self.plan = files.plan
        self.device = device  # of the tensors that it takes and gives
        self.dtype = DTYPES[self.key.dtype]
        self.group = group
        self.sharers = group.join(device) if group else 1  # ranks on its device
        self.weight_bytes: dict[str, int] = {}  # of each that it has loaded

    @staticmethod
    @abstractmethod
    def unsupported_reason(entry: PlanEntry) -> str | None:
        """Why this machine cannot run that plan, if it cannot."""

    @abstractmethod
    def run(self, inputs: NamedTensors, rows: int) -> NamedTensors:
        """The plan's outputs, whose result has that many rows. On a GPU it may return before they are ready."""

    def run_part(self, inputs: NamedTensors, outputs: Sequence[str]) -> list[Tensor]:
        """Runs one half of one of the plan's mixtures by itself, on this rank alone."""
        raise NotImplementedError

    def after_probes(self) -> None:  # noqa: B027 - most sessions have nothing to do
        """Called once every kernel has run, and has been found right."""

    @contextlib.contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        """Closes it if the block fails. Otherwise the traceback would keep it alive, and the device full."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:  # noqa: B027
        """Ends whatever dropping the session would not."""

    @property
    def place(self) -> str:
        """Where it runs, for messages."""
        return str(self.device)

    def free_bytes(self) -> int:
        """The device memory that this rank may still take."""
        if self.device.type == "cpu":
            return free_memory() // self.sharers
        return torch.cuda.mem_get_info(self.device)[0] // self.sharers

    def total_bytes(self) -> int:
        """This rank's part of the device's whole memory."""
        if self.device.type == "cpu":
            return psutil.virtual_memory().total // self.sharers
        return torch.cuda.mem_get_info(self.device)[1] // self.sharers

    def load_weights(self, device: torch.device, names: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """The plan's weights, or the named ones, one at a time."""
        bindings = self.plan.weights if names is None else {name: self.plan.weights[name] for name in names}
        for name, weight in zip(bindings, self.files.weights(list(bindings.values()), device), strict=True):
            self.weight_bytes[name] = weight.nbytes
            yield name, weight

    def blank_outputs(self, rows: int, inputs: NamedTensors | None = None) -> NamedTensors:
        """The result has that many rows. Hidden states have one for each of the inputs' tokens."""
        tokens = len((inputs or {}).get(TOKEN_IDS, ()))
        return {
            name: torch.empty(
                tokens if name == HIDDEN_STATES else rows, int(spec.shape[1]), dtype=self.dtype, device=self.device
            )
            for name, spec in self.plan.outputs.items()
        }

    def blank_new_rows(self, inputs: NamedTensors) -> NamedTensors:
        """For a plan of standard ops, which gives each cache's new rows, and each new state, as outputs."""
        return {
            name + NEW_ROWS: inputs[name].new_empty(len(inputs[TOKEN_IDS]), 2, cache.kv_heads, cache.head_dim)
            for name, cache in self.plan.caches.items()
        } | {
            name + NEW_ROWS: inputs[name].new_empty(len(inputs[STATE_SLOTS]), *state.shape)
            for name, state in self.plan.states.items()
        }


class KernelSession(Session):
    """A session whose kernels update the caches in place, and whose runs can be captured as CUDA graphs."""

    def __init__(self, files: PlanFiles, group: Communicator | None) -> None:
        super().__init__(files, driver.current_device(), group)
        driver.unload_unused_kernels()

    @abstractmethod
    def attach_state(self, pools: NamedTensors) -> None:
        """Gives it the pools of pages, of recurrent state and of adapters, before its first run."""

    @abstractmethod
    def run(self, inputs: NamedTensors, rows: int) -> NamedTensors:
        """With no `rows`, the step only fills the caches, as a chunk does that is not its prompt's last."""

    def for_capture(self) -> Run:
        """A `run` for one CUDA graph, and so for the same input tensors each time. Its first call is not captured."""
        return self.run

    @property
    def padded_sequences(self) -> int:
        """The most sequences that a step may have, counting those that pad it."""
        return self.plan.max_sequences
