"""The ways of dividing a quantised product among blocks and warps, each able to describe its own launch."""

import dataclasses
import math
from dataclasses import dataclass

from lmkiln.artifacts.programs.cuda import (
    COUNTER_BYTES,
    COUNTERS,
    NULL,
    PROCESSORS,
    ROWS,
    WORKSPACE,
    Extent,
    TmaDescriptor,
    Variant,
)
from lmkiln.plugins.cuda.codegen import Constant, KernelSet, wgmma_macros
from lmkiln.plugins.layouts import CHUNK, TILE, record_bytes


@dataclass(frozen=True)
class GemmShape:
    n: int
    k: int
    group_size: int | None  # of 4-bit weights; None for W8A8
    biased: bool = False
    gated: bool = False  # the features are gates and ups, and the output is their SwiGLU

    @property
    def chunks(self) -> int:
        return math.ceil(self.k / CHUNK)

    @property
    def tiles(self) -> int:
        return math.ceil(self.n / TILE)

    @property
    def int8(self) -> bool:
        return self.group_size is None

    @property
    def record_bytes(self) -> int:
        return TILE * CHUNK if self.group_size is None else record_bytes(self.group_size)

    @property
    def input_bytes(self) -> int:
        """Of one row of x, in one chunk."""
        return CHUNK if self.int8 else 2 * CHUNK

    @property
    def arguments(self) -> list[str]:
        """The kernels' first parameters."""
        inputs = ["row_codes", "row_scales", "weights", "scales"] if self.int8 else ["x", NULL, "weights", NULL]
        return [*inputs, "bias" if self.biased else NULL, "out"]


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    rows: int  # per block
    tiles: int  # of features, per warp
    split_k: int = 1  # blocks that share one output patch
    stages: int
    blocks_per_sm: int = 1  # that the registers must leave room for

    @property
    def block_features(self) -> int:
        raise NotImplementedError

    @property
    def parts(self) -> int:
        """How many pipelines divide the inputs of one patch."""
        return self.split_k

    def shared_bytes(self, shape: GemmShape) -> int:
        raise NotImplementedError

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        raise NotImplementedError

    def output_tiles(self, shape: GemmShape, rows: int) -> int:
        return math.ceil(rows / self.rows) * math.ceil(shape.n / self.block_features)

    def _weight_bytes(self, shape: GemmShape) -> int:
        return self.block_features // TILE * shape.record_bytes

    def _partial_bytes(self) -> int:
        return 4 * self.rows * (self.block_features + 4)

    def _constants(self, shape: GemmShape) -> dict[str, Constant]:
        own = {name.upper().replace("SPLIT_K", "SPLITS"): value for name, value in dataclasses.asdict(self).items()}
        sizes = {"FEATURES": shape.n, "DEPTH": shape.k, "GROUP": shape.group_size or 0}
        return {**sizes, "BIASED": shape.biased, "GATED": shape.gated, **own}


@dataclass(frozen=True, kw_only=True)
class MmaConfig(GemmConfig):
    team_warps: int
    teams: int

    @property
    def block_features(self) -> int:
        return TILE * self.tiles * self.team_warps

    @property
    def parts(self) -> int:
        return self.split_k * self.teams

    def shared_bytes(self, shape: GemmShape) -> int:
        stage = self._weight_bytes(shape) + self.rows * (shape.input_bytes + 16)
        return self.teams * max(self.stages * stage, self._partial_bytes() if self.parts > 1 else 0)

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        scale_afterwards = self.rows <= 16 and not shape.int8 and not kernels.architecture.is_volta
        launch = kernels.launch(
            "gemm_mma.cu",
            self._constants(shape),
            [Extent(factors={ROWS: 1}, divisor=self.rows), self.output_tiles(shape, 1), self.split_k],
            32 * self.team_warps * self.teams,
            [*shape.arguments, WORKSPACE, ROWS],
            self.shared_bytes(shape),
            macros={"INT8": str(int(shape.int8)), "SCALE_AFTERWARDS": str(int(scale_afterwards))},
        )
        if self.split_k == 1:
            return Variant((launch,), max_rows)
        assert max_rows is not None
        assert self.output_tiles(shape, max_rows) <= COUNTERS
        partials = self.output_tiles(shape, max_rows) * self.split_k * 4 * self.rows * self.block_features
        return Variant((launch,), max_rows, workspace_bytes=COUNTER_BYTES + partials)


@dataclass(frozen=True, kw_only=True)
class WgmmaConfig(GemmConfig):
    warpgroups: int

    @property
    def block_features(self) -> int:
        return TILE * self.tiles * 4 * self.warpgroups

    @property
    def worker_registers(self) -> int:
        """An estimate: the sums, two sets of unpacked weights, and bookkeeping."""
        return self.tiles * (self.rows // 2 + 32) + 28

    def shared_bytes(self, shape: GemmShape) -> int:
        ring = self.stages * (self._weight_bytes(shape) + self.rows * shape.input_bytes)
        return max(ring, self._partial_bytes() if self.split_k > 1 else 0) + 16 * self.stages

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        slots = kernels.architecture.processors * self.blocks_per_sm
        if max_rows is not None and (self.split_k > 1 or self.output_tiles(shape, max_rows) <= slots):
            blocks = Extent(self.output_tiles(shape, max_rows))
        else:
            assert self.split_k == 1, "a cluster takes a single patch"
            blocks = Extent(factors={PROCESSORS: self.blocks_per_sm})
        short_of_registers = self.worker_registers > 512 // math.ceil(self.blocks_per_sm * (self.warpgroups + 0.25))
        loader_threads = 128 if short_of_registers else 32
        launch = kernels.launch(
            "gemm_wgmma.cu",
            self._constants(shape) | {"LOADER_THREADS": loader_threads},
            [blocks, 1, self.split_k],
            128 * self.warpgroups + loader_threads,
            [*shape.arguments, ROWS],
            self.shared_bytes(shape),
            macros={"INT8": str(int(shape.int8)), **wgmma_macros(self.rows, "int8" if shape.int8 else kernels.dtype)},
            cluster=self.split_k,
            tensor_maps={
                shape.arguments[0]: TmaDescriptor(shape.chunks * CHUNK // 2 if shape.int8 else shape.k, self.rows)
            },
        )
        return Variant((launch,), max_rows)
