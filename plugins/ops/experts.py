"""A mixture of experts as two routines: its router, and its experts. No launch depends on what the router chooses."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lmkiln.artifacts.formats.layouts import CHUNK
from lmkiln.artifacts.plans import SMALLEST_TOTAL
from lmkiln.artifacts.programs.cuda import (
    COUNTER_BYTES,
    MAX_ROWS,
    NULL,
    ROWS,
    WORKSPACE,
    Extent,
    Launch,
    Routine,
    Variant,
    scratch_after,
)
from lmkiln.plugins.cuda.codegen import Constant, KernelSet
from lmkiln.plugins.ops.elementwise import per_vector, quantise_rows
from lmkiln.plugins.ops.gemm import choose_config, config_for_tiles
from lmkiln.plugins.ops.gemm_configs import GemmConfig, GemmShape, WgmmaConfig

MAX_EXPERTS = 1024
MAX_CHOICES = 32  # and as many groups: a warp's lanes hold them

_ROUTER_WARPS = 8
_ROUTER_ROWS = {16: 1, None: _ROUTER_WARPS}  # a block's tokens, by the most in the step
_ROW_LIMITS = (1, 4, 16, 64, 256, 512, 1024, None)
_UNSORTED_ROWS = 4  # few of so many tokens share an expert, so sorting would cost two launches and save little
_SORT_THREADS = 512


@dataclass(frozen=True)
class RouterShape:
    """A router's sizes, and the fields of the IR's `Route`."""

    width: int
    experts: int
    top_k: int
    score: str
    normalise: bool
    scale: float
    biased: bool
    corrected: bool
    groups: int
    top_groups: int
    rescaled: bool


@dataclass(frozen=True)
class ExpertsShape:
    """`count` experts on this rank. The two GEMMs are those of one."""

    count: int
    top_k: int
    gate_up: GemmShape
    down: GemmShape
    permuted: bool = False
    dealt: bool = False  # whether an input says which expert is its first

    @property
    def linears(self) -> dict[str, GemmShape]:
        return {"gate_up": self.gate_up, "down": self.down}


def route(kernels: KernelSet, shape: RouterShape) -> Routine:
    """Outputs have the plan's type, so each int32 choice takes two of its elements."""
    constants: dict[str, Constant] = {name.upper(): value for name, value in vars(shape).items() if name != "score"}
    constants |= {"SIGMOID": shape.score == "sigmoid", "SMALLEST_TOTAL": SMALLEST_TOTAL, "WARPS": _ROUTER_WARPS}
    has = {"bias": shape.biased, "correction": shape.corrected, "scales": shape.rescaled}
    vectors = [name if has[name] else NULL for name in has]

    def variant(max_rows: int | None, rows: int) -> Variant:
        launch = kernels.launch(
            "experts/route.cuh",
            constants | {"ROWS": rows},
            [Extent(factors={ROWS: 1}, divisor=rows), math.ceil(shape.experts / _ROUTER_WARPS)],
            32 * _ROUTER_WARPS,
            ["x", "router", *vectors, "choices", "weights", WORKSPACE, ROWS],
        )
        return Variant((launch,), max_rows, workspace_bytes=COUNTER_BYTES + 4 * shape.experts * (max_rows or MAX_ROWS))

    return Routine(
        inputs=("x", "router", *(name for name in vectors if name != NULL)),
        outputs={"choices": 2 * shape.top_k, "weights": shape.top_k},
        sizes={ROWS: (0, 0)},
        variants=tuple(itertools.starmap(variant, _ROUTER_ROWS.items())),
    )


def experts(kernels: KernelSet, shape: ExpertsShape, row_limits: Sequence[int | None] = _ROW_LIMITS) -> Routine:
    operands = [f"{name}_{operand}" for name, linear in shape.linears.items() for operand in linear.layouts]
    return Routine(
        inputs=("x", "choices", "weights", *operands, *["orders"] * shape.permuted, *["first"] * shape.dealt),
        outputs={"out": shape.down.n},
        sizes={ROWS: (0, 0)},
        variants=tuple(_Step(kernels, shape, limit).variant() for limit in row_limits),
    )


class _Step:
    """The launches for steps of up to `max_rows` tokens. routed.cuh shows how their pairs become rows."""

    def __init__(self, kernels: KernelSet, shape: ExpertsShape, max_rows: int | None) -> None:
        self.kernels, self.max_rows, tokens = kernels, max_rows, max_rows or MAX_ROWS
        self.shape = shape = replace(
            shape, gate_up=shape.gate_up.for_rows(max_rows), down=shape.down.for_rows(max_rows)
        )
        self.rounds = any(linear.rounds_activations for linear in shape.linears.values())
        self.sorted = tokens > _UNSORTED_ROWS or shape.permuted or self.rounds
        self.pairs = tokens * shape.top_k
        self.configs = {name: self._config(linear) for name, linear in shape.linears.items()}
        [self.height] = {config.rows for config in self.configs.values()}
        self.padding = min(shape.count, self.pairs) * (self.height - 1)  # rows, at most: each expert's last tile
        self.first = "first" if shape.dealt else NULL
        self.constants = {"EXPERTS": shape.count, "TOP_K": shape.top_k, "DEALT": shape.dealt, "SORTED": self.sorted}

    def variant(self) -> Variant:
        shape, tiles = self.shape, math.ceil((self.pairs + self.padding) / self.height)
        rows, hidden = tiles * self.height, shape.down.n
        # `routed` holds the experts' inputs, and later their outputs.
        sizes = {
            "places": 4 * self.pairs,
            "tiles": 4 + 8 * tiles,
            "routed": 2 * rows * hidden,
            "inner": 2 * rows * shape.down.k,
        }
        if self.rounds:
            sizes |= {"row_scales": 4 * rows, "row_codes": rows * CHUNK * max(shape.gate_up.chunks, shape.down.chunks)}
        scratch, end = scratch_after(0, sizes)
        combined = ["routed", "choices", self.first, "places", "weights", "out"]
        launches = (
            *(self._sort() if self.sorted else ()),
            *self._product("gate_up", "routed" if self.sorted else "x", "inner"),
            *self._product("down", "inner", "routed"),
            per_vector(self.kernels, "experts/combine_rows.cuh", hidden, combined, **self.constants),
        )
        return Variant(launches, self.max_rows, workspace_bytes=end, scratch=scratch)

    def _config(self, linear: GemmShape) -> GemmConfig:
        architecture = self.kernels.architecture
        if self.sorted:
            return config_for_tiles(architecture, linear, self.pairs / self.shape.count)
        return choose_config(architecture, replace(linear, n=linear.n * self.shape.top_k), 1)

    def _sort(self) -> list[Launch]:
        shape, constants = self.shape, self.constants | {"ROWS": self.height}
        sort = self.kernels.launch(
            "experts/sort_pairs.cuh",
            constants | {"THREADS": _SORT_THREADS},
            [1],
            _SORT_THREADS,
            ["choices", self.first, "places", "tiles", ROWS],
            shared_bytes=8 * shape.count,
        )
        arguments = ["x", "places", "tiles", "orders" if shape.permuted else NULL, "routed"]
        copy = per_vector(
            self.kernels, "experts/dispatch_rows.cuh", shape.gate_up.k, arguments, PERMUTED=shape.permuted, **constants
        )
        return [sort, replace(copy, grid=(Extent(factors={ROWS: shape.top_k}), copy.grid[1]))]

    def _product(self, name: str, x: str, out: str) -> list[Launch]:
        kernels, linear, config = self.kernels, self.shape.linears[name], self.configs[name]
        rows = Extent(self.padding, {ROWS: self.shape.top_k})
        names = {"x": x, "out": out, **{operand: f"{name}_{operand}" for operand in linear.layouts}}
        operands = [names.get(each, each) for each in linear.arguments]
        constants = self.constants | config.reads_once(math.ceil(self.pairs / self.shape.count))
        if isinstance(config, WgmmaConfig):
            product = config.launch(kernels, linear, "experts/grouped_wgmma.cuh", constants, rows, [*operands, "tiles"])
        else:
            constants["FOLLOWS_ROUTER"], arguments = x == "x", [*operands, "choices", self.first, "tiles"]
            product = config.launch(kernels, linear, "experts/grouped_mma.cuh", constants, rows, arguments)
        if not linear.rounds_activations:
            return [product]
        # It rounds the padding too, whatever that holds. No product reads those rows.
        quantise = quantise_rows(
            kernels, linear.k, linear.chunks * CHUNK, linear.activations, linear.kernel.requantises
        )
        return [replace(quantise, grid=(rows,), arguments=(x, *quantise.arguments[1:])), product]
