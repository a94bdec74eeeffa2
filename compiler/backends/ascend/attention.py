"""The decoder's rotation and attention, over pools that stay on the NPU and are written in place."""

import dataclasses

from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.programs import ascend
from lmkiln.compiler.backends.ascend.air import Tensor
from lmkiln.compiler.backends.ascend.operators import Mask, Operators, Paging
from lmkiln.compiler.ir.ops.attention import Rotary


def rotary(op: Operators, kind: Rotary, x: Tensor, positions: Tensor) -> Tensor:
    tokens, head_dim = x.shape[0], kind.spec.head_dim
    places = op.reshape(op.cast(positions, "float32"), 1, tokens, 1, 1)
    angles = op.binary("Mul", places, op.constant(kind.frequencies * 2, "float32"))
    waves = [op.unary(wave, angles) for wave in ("Cos", "Sin")]
    if kind.spec.rotary_scale != 1:
        waves = [op.binary("Mul", wave, op.constant(kind.scales * 2, "float32")) for wave in waves]
    heads = op.reshape(x, 1, tokens, x.shape[1] // head_dim, head_dim)
    return op.reshape(op.rotate(heads, *(op.cast(wave, x.dtype) for wave in waves)), *x.shape)


@dataclasses.dataclass(frozen=True)
class Step:
    """The sequences that one route's attention serves."""

    op: Operators
    route: str
    positions: Tensor
    table: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, name: str, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        op, shape = self.op, (ascend.PAGES, ascend.PAGE_SIZE, spec.kv_heads * spec.head_dim)
        slots = op.input(ascend.SLOTS, "int32", (q.shape[0], 2))
        keys, values = (
            op.store(op.input(pool, q.dtype, shape, written=True), slots, rows)
            for pool, rows in zip(ascend.pool_names(name), (k, v), strict=True)
        )
        paging = Paging(self.table, op.input(ascend.LENGTHS, "int64", self.table.shape[:1]))
        queries, mask = op.reshape(q, *self._batch, q.shape[1]), self._mask(spec.window)
        attended = op.attention(queries, keys, values, spec.head_dim, spec.scale, paging, mask, sinks)
        return op.reshape(attended, *q.shape)

    @property
    def _batch(self) -> tuple[int | str, int | str]:
        """Sequences, and queries in each."""
        [tokens] = self.positions.shape
        return (1, tokens) if self.route == ascend.PREFILL else (tokens, 1)

    def _mask(self, window: int) -> Mask | None:
        if window:
            return Mask(self._outside(window), is_triangle=False)
        if self.route == ascend.DECODE:  # a sequence's length hides all that must be hidden
            return None
        return Mask(self.op.input(ascend.CAUSAL_MASK, "bool", (ascend.MASK_SIZE,) * 2), is_triangle=True)

    def _outside(self, window: int) -> Tensor:
        """The sliding window's mask. CANN has a banded mode, but ignores it for a single query."""
        op, (sequences, queries) = self.op, self._batch
        own = op.reshape(self.positions, sequences, 1, queries, 1)
        keys = op.input(ascend.KEY_POSITIONS, "int32", ("keys",))
        later = op.binary("Greater", keys, own, "bool")
        forgotten = op.binary("LessEqual", keys, op.binary("Sub", own, op.constant(window)), "bool")
        return op.binary("LogicalOr", later, forgotten)
