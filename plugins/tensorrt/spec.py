"""All that a plugin knows, as the one field that it serialises into its engine."""

import json
from dataclasses import dataclass

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import ALL_GATHER, ALL_REDUCE
from lmkiln.artifacts.programs.cuda import Routine
from lmkiln.errors import CheckError

NAMESPACE = "lmkiln"
PLUGIN_VERSION = "1"
FIELD = "spec"
SPEC_VERSION = 1

KERNEL_PLUGIN = "LmkilnKernel"  # launches the routine that it carries, whatever op that runs
# Format version 1 registered that same plugin under a name for each op, and its engines still ask for those.
_EARLIER_NAMES = ("W4A16Linear", "W4A16SwiGLU", "W8A8Linear", "W8A8SwiGLU", "RotaryPagedAttention")
PLUGIN_NAMES = (KERNEL_PLUGIN, ALL_REDUCE, ALL_GATHER, *_EARLIER_NAMES)


@dataclass(frozen=True)
class Part:
    """A plugin that can also be launched outside its engine, as a mixture's probes need."""

    routine: int  # in `KernelIndex.routines`
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class KernelIndex:
    """The list of an engine's routines, stored beside it so that their kernels can be loaded before it runs."""

    name: str  # a digest of the cubins
    routines: tuple[Routine, ...]
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PluginSpec:
    """A plugin's routine, and what TensorRT must be told of its inputs and outputs."""

    version: int = SPEC_VERSION
    routine: Routine  # that of a collective has shapes, and nothing to launch
    kernels: str  # its `KernelIndex`'s name
    input_types: tuple[str, ...]  # TensorRT's names; the routine's outputs have the first input's
    in_place: tuple[int, ...] | int | None = ()  # as `pools` gives it. Format version 1 has one, or null
    widths: tuple[int, ...] = ()  # of each rank's part, in an all-gather

    @property
    def is_collective(self) -> bool:
        return not self.routine.variants

    @property
    def pools(self) -> tuple[int, ...]:
        """The inputs that it writes to, which TensorRT sees as more outputs."""
        return (self.in_place,) if isinstance(self.in_place, int) else self.in_place or ()

    @property
    def typed_as(self) -> tuple[int, ...]:
        """For each output, the input whose type it has."""
        return (0,) * len(self.routine.outputs) + self.pools

    def encode(self) -> bytes:
        return serde.encode(self)

    @classmethod
    def decode(cls, content: bytes) -> "PluginSpec":
        content = content.rstrip(b"\0")
        if (version := json.loads(content).get("version")) != SPEC_VERSION:
            raise CheckError(f"The engine's plugins have version {version}; this lmkiln reads {SPEC_VERSION}.")
        return serde.decode(cls, content, "A plugin's field")
