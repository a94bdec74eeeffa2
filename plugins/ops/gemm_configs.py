"""GEMM configs: the tile sizes, split-K and pipeline depth of a quantised linear, and the launch that each makes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lmkiln.artifacts.formats.activations import UNROUNDED
from lmkiln.artifacts.formats.base import KernelFormat, WeightFormat
from lmkiln.artifacts.formats.layouts import CHUNK, TILE
from lmkiln.artifacts.programs.cuda import (
    COUNTER_BYTES,
    COUNTERS,
    EACH_ROW,
    NULL,
    PROCESSORS,
    ROWS,
    WORKSPACE,
    Extent,
    Launch,
    TmaDescriptor,
    Variant,
)
from lmkiln.plugins.cuda.codegen import Constant, Constants, CppType, KernelSet, define_wgmma, include
from lmkiln.plugins.ops.elementwise import activations_type, gate_constants

# Up to here, 4-bit weights multiply 16-bit activations even in a plan with int8 ones: such steps wait for memory, so
# rounding would cost quality and a launch, and gain nothing.
WEIGHT_ONLY_ROWS = 64

_DIGITS_BYTES = 3 * (CHUNK + 16)  # `Digits` in fixed_point.cuh


@dataclass(frozen=True)
class GemmShape:
    """A quantised linear, or an expert's, of `n` output features and `k` inputs."""

    n: int
    k: int
    format: WeightFormat
    activations: str = UNROUNDED
    biased: bool = False
    gate: str | None = None  # with an activation function, the features are gates and ups, and the output their GLU
    gate_limit: float = 0  # of a clamped GLU

    @property
    def kernel(self) -> KernelFormat:
        return self.format.kernel(self.activations)

    def for_rows(self, max_rows: int | None) -> "GemmShape":
        """The linear as steps of up to that many rows run it."""
        weight_only = self.kernel.requantises and max_rows is not None and max_rows <= WEIGHT_ONLY_ROWS
        return dataclasses.replace(self, activations=UNROUNDED) if weight_only else self

    @property
    def chunks(self) -> int:
        return math.ceil(self.k / CHUNK)

    @property
    def tiles(self) -> int:
        return math.ceil(self.n / TILE)

    @property
    def rounds_activations(self) -> bool:
        return self.activations != UNROUNDED

    @property
    def is_w4a16(self) -> bool:
        return self.format.bits == 4 and not self.rounds_activations

    @property
    def input_bytes(self) -> int:
        """The bytes of one row of x in one chunk."""
        return CHUNK if self.rounds_activations else 2 * CHUNK

    @property
    def layouts(self) -> dict[str, tuple[str, tuple[str, ...]]]:
        """The routine's operands after x. Each is a layout, and the parts of the linear that it takes."""
        suffix = "_gated" if self.gate else ""
        layouts = {name: (layout + suffix, parts) for name, (layout, parts) in self.kernel.operands.items()}
        return layouts | ({"bias": ("interleaved" if self.gate else "dense", ("bias",))} if self.biased else {})

    @property
    def arguments(self) -> list[str]:
        """The kernels' first parameters."""
        inputs = ["row_codes", "row_scales"] if self.rounds_activations else ["x", NULL]
        return [*inputs, *(name if name in self.layouts else NULL for name in ("weights", "scales", "bias")), "out"]


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """What the configs of both kernels have."""

    rows: int  # per block
    tiles: int  # of features, per warp
    split_k: int = 1  # blocks that share one output tile
    stages: int
    blocks_per_sm: int = 1  # that the registers must leave room for

    @property
    def block_features(self) -> int:
        raise NotImplementedError

    @property
    def parts(self) -> int:
        """How many pipelines divide the inputs of one output tile."""
        return self.split_k

    def shared_bytes(self, shape: GemmShape) -> int:
        raise NotImplementedError

    def launch(
        self, kernels: KernelSet, shape: GemmShape, header: str, more: Constants, rows: Extent, arguments: Sequence[str]
    ) -> Launch:
        """A launch of its kernel, or of one that is built on it, over that many rows of x."""
        raise NotImplementedError

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        raise NotImplementedError

    def reads_once(self, max_rows: int | None) -> dict[str, Constant]:
        """Whether one block has all the rows of a weight, which then need not stay in L2."""
        return {"READS_ONCE": max_rows is not None and max_rows <= self.rows}

    def output_tiles(self, shape: GemmShape, rows: int) -> int:
        return math.ceil(rows / self.rows) * math.ceil(shape.n / self.block_features)

    def _weight_bytes(self, shape: GemmShape) -> int:
        return self.block_features // TILE * shape.kernel.record_bytes

    def _constants(self, shape: GemmShape) -> dict[str, Constant]:
        types = {"Weights": CppType(shape.kernel.type), "Activations": activations_type(shape.activations)}
        own = {name.upper(): value for name, value in dataclasses.asdict(self).items()}
        linear = {"N": shape.n, "K": shape.k, "BIASED": shape.biased, **gate_constants(shape.gate, shape.gate_limit)}
        return {**types, **linear, **own}


GemmConfigs = Mapping[int | None, GemmConfig]  # by the largest row count of each, rising and ending in None


@dataclass(frozen=True, kw_only=True)
class MmaConfig(GemmConfig):
    """A config of gemm_mma.cuh, where `teams` of `team_warps` warps split K within a block."""

    team_warps: int
    teams: int
    bulk: bool = False  # whether TMA brings the weights
    fixed_point: bool = False  # whether it multiplies as fixed_point.cuh does
    by_columns: bool = False  # whether it multiplies as by_columns.cuh does

    @property
    def block_features(self) -> int:
        return TILE * self.tiles * self.team_warps

    @property
    def parts(self) -> int:
        return self.split_k * self.teams

    @property
    def threads(self) -> int:
        return 32 * self.team_warps * self.teams

    def shared_bytes(self, shape: GemmShape) -> int:
        stage = self._weight_bytes(shape) + self.rows * (shape.input_bytes + 16)
        partial_sums = 4 * self.rows * (self.block_features + 4) if self.parts > 1 else 0
        digits = _DIGITS_BYTES * (self.teams * self.team_warps if self.fixed_point else 1)
        parts = 8 * self.teams * self.stages, digits, self.teams * max(self.stages * stage, partial_sums)
        return sum(128 * math.ceil(part / 128) for part in parts)

    def launch(
        self, kernels: KernelSet, shape: GemmShape, header: str, more: Constants, rows: Extent, arguments: Sequence[str]
    ) -> Launch:
        scale_afterwards = self.rows <= 16 and shape.kernel.zero_points and not kernels.architecture.is_volta
        return kernels.launch(
            header,
            {**self._constants(shape), "SCALE_AFTERWARDS": scale_afterwards, **more},
            [dataclasses.replace(rows, divisor=self.rows), self.output_tiles(shape, 1), self.split_k],
            self.threads,
            arguments,
            self.shared_bytes(shape),
            preamble=[include(shape.kernel.header)],
            blocks_per_sm=self.blocks_per_sm,
        )

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        arguments = [*shape.arguments, WORKSPACE, ROWS]
        launch = self.launch(kernels, shape, "gemm/gemm_mma.cuh", self.reads_once(max_rows), EACH_ROW, arguments)
        if self.split_k == 1:
            return Variant((launch,), max_rows)
        assert max_rows is not None
        assert self.output_tiles(shape, max_rows) <= COUNTERS
        partials = self.output_tiles(shape, max_rows) * self.split_k * 4 * self.rows * self.block_features
        return Variant((launch,), max_rows, workspace_bytes=COUNTER_BYTES + partials)


@dataclass(frozen=True, kw_only=True)
class WgmmaConfig(GemmConfig):
    """A config of gemm_wgmma.cuh, where warpgroups share a block's features and a cluster splits K."""

    warpgroups: int

    @property
    def block_features(self) -> int:
        return TILE * self.tiles * 4 * self.warpgroups

    def worker_registers(self, shape: GemmShape) -> int:
        """An estimate: the sums, a chunk of unpacked weights for each tile or of sums for one, and bookkeeping."""
        sums = self.rows // 2
        return self.tiles * sums + (sums + 16 if shape.kernel.promotes else 32 * self.tiles) + 28

    def fits_registers(self, shape: GemmShape) -> bool:
        """Whether the workers have enough, once the loader has cut its own to 24."""
        return self.worker_registers(shape) <= min(240, (512 // self.blocks_per_sm - 24) // self.warpgroups)

    def shared_bytes(self, shape: GemmShape) -> int:
        ring = self.stages * (self._weight_bytes(shape) + self.rows * shape.input_bytes)
        most_owned = math.ceil(self.tiles * self.rows / 8 / self.split_k) if self.split_k > 1 else 1
        parts = most_owned * self.split_k * 128 * self.warpgroups * 16
        return max(ring, parts) + 16 * (self.stages + 1)

    def launch(
        self, kernels: KernelSet, shape: GemmShape, header: str, more: Constants, rows: Extent, arguments: Sequence[str]
    ) -> Launch:
        short_of_registers = self.worker_registers(shape) > 512 // math.ceil(
            self.blocks_per_sm * (self.warpgroups + 0.25)
        )
        loader_threads = 128 if short_of_registers else 32
        operand = shape.activations if shape.rounds_activations else kernels.dtype
        columns = shape.chunks * CHUNK // 2 if shape.rounds_activations else shape.k  # TMA counts 16-bit elements
        return kernels.launch(
            header,
            {**self._constants(shape), "LOADER_THREADS": loader_threads, **more},
            [Extent(factors={PROCESSORS: self.blocks_per_sm})],
            128 * self.warpgroups + loader_threads,
            arguments,
            self.shared_bytes(shape),
            preamble=[include(shape.kernel.header), define_wgmma(self.rows, operand)],
            blocks_per_sm=self.blocks_per_sm,
            cluster=self.split_k,
            tensor_maps={arguments[0]: TmaDescriptor(columns, self.rows, rows)},
        )

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        arguments, slots = [*shape.arguments, ROWS], kernels.architecture.processors * self.blocks_per_sm
        launch = self.launch(kernels, shape, "gemm/gemm_wgmma.cuh", self.reads_once(max_rows), EACH_ROW, arguments)
        if max_rows is not None and (self.split_k > 1 or self.output_tiles(shape, max_rows) <= slots):
            grid = self.output_tiles(shape, max_rows), 1, self.split_k
            launch = dataclasses.replace(launch, grid=tuple(map(Extent, grid)))
        else:
            assert self.split_k == 1, "a cluster takes a single output tile"
        return Variant((launch,), max_rows)
