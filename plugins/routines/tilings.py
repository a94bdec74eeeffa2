"""The ways of dividing a W4A16 product among blocks and warps, each able to describe its own launch."""

import dataclasses
import math
from dataclasses import dataclass

from lmkiln.plugins.launches import COUNTER_BYTES, COUNTERS, NULL, PROCESSORS, ROWS, WORKSPACE, Boxes, Extent, Variant
from lmkiln.plugins.layouts import CHUNK, TILE, record_bytes
from lmkiln.plugins.sources import Constant, KernelSet


@dataclass(frozen=True)
class GemmShape:
    features: int
    depth: int
    group_size: int
    biased: bool = False
    gated: bool = False  # the features are gates and ups, and the output is their SwiGLU

    @property
    def chunks(self) -> int:
        return math.ceil(self.depth / CHUNK)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    rows: int  # per block
    tiles: int  # of features, per warp
    splits: int = 1  # blocks that share one output patch
    stages: int
    blocks_per_sm: int = 1  # that the registers must leave room for

    @property
    def block_features(self) -> int:
        raise NotImplementedError

    @property
    def parts(self) -> int:
        """How many pipelines divide the inputs of one patch."""
        return self.splits

    def shared_bytes(self, shape: GemmShape) -> int:
        raise NotImplementedError

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        raise NotImplementedError

    def patches(self, shape: GemmShape, rows: int) -> int:
        return math.ceil(rows / self.rows) * math.ceil(shape.features / self.block_features)

    def _weight_bytes(self, shape: GemmShape) -> int:
        return self.block_features // TILE * record_bytes(shape.group_size)

    def _partial_bytes(self) -> int:
        return 4 * self.rows * (self.block_features + 4)

    def _constants(self, shape: GemmShape) -> dict[str, Constant]:
        own = {name.upper(): value for name, value in dataclasses.asdict(self).items()}
        sizes = {"FEATURES": shape.features, "DEPTH": shape.depth, "GROUP": shape.group_size}
        return {**sizes, "BIASED": shape.biased, "GATED": shape.gated, **own}


@dataclass(frozen=True, kw_only=True)
class MmaTiling(Tiling):
    team_warps: int
    teams: int

    @property
    def block_features(self) -> int:
        return TILE * self.tiles * self.team_warps

    @property
    def parts(self) -> int:
        return self.splits * self.teams

    def shared_bytes(self, shape: GemmShape) -> int:
        stage = self._weight_bytes(shape) + self.rows * (2 * CHUNK + 16)
        return self.teams * max(self.stages * stage, self._partial_bytes() if self.parts > 1 else 0)

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        launch = kernels.launch(
            "w4a16_mma.cu",
            self._constants(shape),
            [Extent(factors={ROWS: 1}, divisor=self.rows), self.patches(shape, 1), self.splits],
            32 * self.team_warps * self.teams,
            ["x", "weights", "bias" if shape.biased else NULL, "out", WORKSPACE, ROWS],
            self.shared_bytes(shape),
        )
        if self.splits == 1:
            return Variant((launch,), max_rows)
        assert max_rows is not None
        assert self.patches(shape, max_rows) <= COUNTERS
        partials = self.patches(shape, max_rows) * self.splits * 4 * self.rows * self.block_features
        return Variant((launch,), max_rows, workspace_bytes=COUNTER_BYTES + partials)


@dataclass(frozen=True, kw_only=True)
class WgmmaTiling(Tiling):
    warpgroups: int

    @property
    def block_features(self) -> int:
        return TILE * self.tiles * 4 * self.warpgroups

    @property
    def worker_registers(self) -> int:
        """An estimate: the sums, two sets of unpacked weights, and bookkeeping."""
        return self.tiles * (self.rows // 2 + 32) + 28

    def shared_bytes(self, shape: GemmShape) -> int:
        ring = self.stages * (self._weight_bytes(shape) + self.rows * 2 * CHUNK)
        return max(ring, self._partial_bytes() if self.splits > 1 else 0) + 16 * self.stages

    def variant(self, kernels: KernelSet, shape: GemmShape, max_rows: int | None) -> Variant:
        slots = kernels.architecture.processors * self.blocks_per_sm
        if max_rows is not None and (self.splits > 1 or self.patches(shape, max_rows) <= slots):
            blocks = Extent(self.patches(shape, max_rows))
        else:
            assert self.splits == 1, "a cluster takes a single patch"
            blocks = Extent(factors={PROCESSORS: self.blocks_per_sm})
        short_of_registers = self.worker_registers > 512 // math.ceil(self.blocks_per_sm * (self.warpgroups + 0.25))
        loader_threads = 128 if short_of_registers else 32
        launch = kernels.launch(
            "w4a16_wgmma.cu",
            self._constants(shape) | {"LOADER_THREADS": loader_threads},
            [blocks, 1, self.splits],
            128 * self.warpgroups + loader_threads,
            ["x", "weights", "bias" if shape.biased else NULL, "out", ROWS],
            self.shared_bytes(shape),
            macros=_wgmma_macros(self.rows),
            cluster=self.splits,
            tensor_maps={"x": Boxes(shape.depth, self.rows)},
        )
        return Variant((launch,), max_rows)


def _wgmma_macros(rows: int) -> dict[str, str]:
    """The instruction names every accumulator, and C++ cannot loop inside an `asm` statement."""
    count = rows // 2
    *sums, a0, a1, a2, a3, descriptor = (f"%{index}" for index in range(count + 5))
    return {
        "WGMMA_SHAPE": f'"m64n{rows}k16"',
        "WGMMA_PLACEHOLDERS": f'"{{{", ".join(sums)}}}, {{{a0}, {a1}, {a2}, {a3}}}, {descriptor}"',
        "WGMMA_ACCUMULATORS(c)": ", ".join(f'"+f"(c[{index // 4}][{index % 4}])' for index in range(count)),
    }
