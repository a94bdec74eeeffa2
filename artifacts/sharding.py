"""The shard plan: which part of each stored tensor a rank holds. It gives a plan its shapes, and a load its slices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Span = tuple[int, int]  # [start, end)


@dataclass(frozen=True)
class Slice:
    """Spans of one axis, joined in order."""

    axis: int
    spans: tuple[Span, ...]
    repeat: int = 1  # each entry first becomes this many, as a group's scale does when the group is subdivided
    times: int = 1  # the spans are taken this often, as from each expert of a stack
    stride: int = 0  # from one time to the next

    @classmethod
    def of_columns(cls, start: int, end: int) -> "Slice":
        return cls(1, ((start, end),))

    @property
    def all_spans(self) -> list[Span]:
        shifts = (time * self.stride for time in range(self.times))
        return [(start + shift, end + shift) for shift in shifts for start, end in self.spans]

    @property
    def stored_spans(self) -> list[Span]:
        return [(start // self.repeat, -(-end // self.repeat)) for start, end in self.all_spans]

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (*whole[: self.axis], self.times * length_of(self.spans), *whole[self.axis + 1 :])

    def apply(self, whole: Tensor) -> Tensor:
        """Takes the slice. It reads only `stored_spans`, so the rest of a mapped tensor stays on the disk."""
        pieces = []
        for (start, end), (first, last) in zip(self.all_spans, self.stored_spans, strict=True):
            piece = whole.narrow(self.axis, first, last - first)
            if self.repeat > 1:
                piece = piece.repeat_interleave(self.repeat, self.axis)
            pieces.append(piece.narrow(self.axis, start % self.repeat, end - start))
        return torch.cat(pieces, self.axis)


@dataclass(frozen=True)
class RankShard:
    """One rank's weights. It holds the whole of any that is not named here."""

    cuts: dict[str, Slice] = field(default_factory=dict)
    zeroed: tuple[str, ...] = ()  # biases of a sum over ranks, which only the first rank adds
    offsets: dict[str, int] = field(
        default_factory=dict
    )  # int32 [1] weights: where its rows of a table, or its experts, begin

    def tensor(self, name: str, read: Callable[[str, Slice | None], Tensor]) -> Tensor:
        """This rank's part of a weight. `read` gives a stored tensor, or a slice of one."""
        if name in self.offsets:
            return torch.tensor([self.offsets[name]], dtype=torch.int32)
        part = read(name, self.cuts.get(name))
        return torch.zeros_like(part) if name in self.zeroed else part


@dataclass(frozen=True)
class ShardPlan:
    """Every rank's shard, for one tensor-parallel degree. All plans of that degree share it."""

    ranks: tuple[RankShard, ...]


def shard_plan_file(degree: int, draft: bool = False) -> str:
    return f"shards/{'draft/' * draft}tp{degree}.json"


def length_of(spans: Sequence[Span]) -> int:
    return sum(end - start for start, end in spans)
