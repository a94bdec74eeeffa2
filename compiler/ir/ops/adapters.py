"""LoRA updates, whose factors each row takes from a slot of two pools. `ADAPTER_TILES` says which."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lmkiln.artifacts.plans import NO_ADAPTER, TILE_ROWS
from lmkiln.artifacts.sharding import Slice, length_of
from lmkiln.compiler.ir.ops.base import Columns, Composite, Op, Shape, Shapes, ShardedOp, Tensors, require
from lmkiln.compiler.ir.ops.basic import GLU
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.sharding import spans_within


@dataclass(frozen=True)
class LowRankUpdate(Op):
    """y + x A' B'. Each run of `widths` columns was a module of its own, and has its own rows of A."""

    widths: tuple[int, ...]

    def shapes(self, y: Shape, x: Shape, a: Shape, b: Shape, tiles: Shape) -> Shapes:
        require(y[1] == b[1] == sum(self.widths), "B must have a row for each output")
        require(a[1:] == (len(self.widths) * b[2], x[1]), "A must have the rank's rows for each module")
        require(tiles[1] == 2 + TILE_ROWS, "a tile must be a slot, a count and its rows")
        return (y,)

    def reference(self, y: Tensor, x: Tensor, a: Tensor, b: Tensor, tiles: Tensor) -> Tensors:
        y = y.clone()
        for slot, count, *rows in tiles.tolist():
            if slot != NO_ADAPTER:
                shrunk = (x[rows[:count]] @ a[slot].T).tensor_split(len(self.widths), 1)
                parts = zip(shrunk, b[slot].split(list(self.widths)), strict=True)
                y[rows[:count]] += torch.cat([part @ factors.T for part, factors in parts], 1)
        return (y,)


@dataclass(frozen=True)
class AdaptedLinear(Composite):
    """A linear with its update, and perhaps a gated linear unit after both. Its last inputs are A, B and the tiles."""

    linear: Linear
    update: LowRankUpdate
    glu: GLU | None = None

    @property
    def label(self) -> str:
        return f"Adapted{self.linear.label.removesuffix('Linear')}{self.glu.label if self.glu else 'Linear'}"

    @property
    def rounds_activations(self) -> bool:
        return self.linear.rounds_activations

    def compose(self, apply: Any, *inputs: Any, **named: Any) -> Any:
        updated = apply(self.update, *apply(self.linear, *inputs[:-3]), inputs[0], *inputs[-3:])
        return apply(self.glu, *updated) if self.glu else updated

    def shard_for(self, inputs: Shapes, degree: int, wanted: Columns | None) -> list[ShardedOp] | None:
        return self._following(self.linear.shard_for(inputs[:-3], degree, wanted), len(inputs))

    def shard_from(self, inputs: Shapes, degree: int, given: Columns | None) -> list[ShardedOp] | None:
        return self._following(self.linear.shard_from(inputs[:-3], degree, given), len(inputs))

    def shard_limit(self, inputs: Shapes) -> tuple[int, str]:
        return self.linear.shard_limit(inputs)

    def _following(self, shards: list[ShardedOp] | None, inputs: int) -> list[ShardedOp] | None:
        """B is split as the linear's outputs are, and A as its inputs. So the update needs no collective of its own."""
        modules = list(itertools.pairwise([0, *itertools.accumulate(self.update.widths)]))

        def adapted(shard: ShardedOp) -> ShardedOp:
            assert isinstance(shard.op, Linear)
            if shard.columns is None:
                update, cut = self.update, {inputs - 3: Slice(2, shard.inputs[0].spans)}
            else:
                widths = tuple(length_of(spans_within(shard.columns, *module)) for module in modules)
                update, cut = LowRankUpdate(widths), {inputs - 2: Slice(1, shard.columns)}
            return replace(shard, op=AdaptedLinear(shard.op, update), inputs={**shard.inputs, **cut})

        return shards and list(map(adapted, shards))
