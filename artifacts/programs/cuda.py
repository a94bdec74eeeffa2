"""Kernel launches as plain data.

A plan stores these beside its cubins, so it runs the same way under a later lmkiln whose kernels have changed.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# Names that every launch may use, beside its routine's operands and sizes.
ROWS = "rows"
SEQUENCES = "sequences"
TABLE_WIDTH = "table_width"
ADAPTER_TILES = "adapter_tiles"  # the rows of the input of that name
WIDTH = "width"  # of the logits
VOCABULARY = "vocabulary"  # how many of those may be sampled
PROCESSORS = "processors"  # of the card that runs it
WORKSPACE = "workspace"
NULL = "null"

MAX_ROWS = 2048  # in one step
COUNTERS = 1024  # `Workspace::arrivals` in common.cuh
COUNTER_BYTES = 4 * COUNTERS


@dataclass(frozen=True)
class Extent:
    """One dimension of a grid: ceil((constant + the sum of factor * size) / divisor)."""

    constant: int = 0
    factors: dict[str, int] = field(default_factory=dict)
    divisor: int = 1

    def evaluate(self, sizes: dict[str, int]) -> int:
        total = self.constant + sum(factor * sizes[name] for name, factor in self.factors.items())
        return -(-total // self.divisor)


EACH_ROW = Extent(factors={ROWS: 1})


@dataclass(frozen=True)
class TmaDescriptor:
    """An operand that TMA reads: a [rows, columns] matrix, read in swizzled boxes of [box_rows, 64]."""

    columns: int
    box_rows: int
    rows: Extent = EACH_ROW


@dataclass(frozen=True)
class Launch:
    cubin: str
    function: str
    grid: tuple[Extent, ...]
    threads: int
    arguments: tuple[str, ...]
    shared_bytes: int = 0
    cluster: int = 1  # blocks, along z
    dependent: bool = False  # programmatic dependent launch (PDL): it may start before the previous kernel ends
    tensor_maps: dict[str, TmaDescriptor] = field(default_factory=dict)

    def renamed(self, old: str, new: str) -> "Launch":
        """The same launch, with another argument in the place of one."""
        return replace(self, arguments=tuple(new if name == old else name for name in self.arguments))


@dataclass(frozen=True)
class Variant:
    launches: tuple[Launch, ...]
    max_rows: int | None = None
    decode_only: bool = False  # needs one row per sequence
    workspace_bytes: int = 0
    scratch: dict[str, int] = field(default_factory=dict)  # more names for launches: offsets into the workspace
    verify_only: bool = False  # needs more sequences than rows, which is how a verifying step is padded
    unadapted: bool = False  # needs a step in which no row has an adapter

    def takes(self, sizes: Mapping[str, int]) -> bool:
        rows = sizes[ROWS]
        return (
            rows <= (self.max_rows or rows)
            and (not self.decode_only or rows == sizes[SEQUENCES])
            and (not self.verify_only or rows < sizes[SEQUENCES])
            and (not self.unadapted or sizes[ADAPTER_TILES] == 1)
        )


def scratch_after(used: int, sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """A variant's `scratch` and `workspace_bytes`, for buffers of those sizes behind the counters and what is used."""
    aligned = (size + -size % 128 for size in (max(used, COUNTER_BYTES), *sizes.values()))
    *starts, end = itertools.accumulate(aligned)
    return dict(zip(sizes, starts, strict=True)), end


@dataclass(frozen=True)
class Routine:
    """One op at fixed widths. The first variant that fits a step runs it."""

    inputs: tuple[str, ...]
    outputs: dict[str, int]  # name -> width; each has `rows` rows
    sizes: dict[str, tuple[int, ...]]  # name -> (input, axis)
    variants: tuple[Variant, ...]

    @property
    def workspace_bytes(self) -> int:
        return max(variant.workspace_bytes for variant in self.variants)

    @property
    def cubins(self) -> list[str]:
        return sorted({launch.cubin for variant in self.variants for launch in variant.launches})

    def variant_for(self, sizes: dict[str, int]) -> Variant:
        """The last takes any step."""
        return next(variant for variant in self.variants if variant.takes(sizes))


@dataclass(frozen=True)
class Call:
    routine: str  # a key of `Program.routines`, a key of `TORCH_OPS`, or a collective
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    widths: tuple[int, ...] = ()  # of each rank's part, in an all-gather
    attributes: dict[str, Any] = field(default_factory=dict)  # the keywords of a torch op


CUBLAS_LINEAR = "cublas_linear"  # the torch op of an unquantised linear


@dataclass(frozen=True)
class Program:
    """A `cuda` plan."""

    routines: dict[str, Routine]
    calls: tuple[Call, ...]
