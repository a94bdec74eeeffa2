"""Finds where each value of a graph's weights lies in a checkpoint, by running the frontend on numbered tensors.

The frontend alone knows a family's names, and how it stacks, reorders and rescales them. Watching what it does to the
numbers gives the inverse, with no second table to keep in step.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lmkiln.compiler.frontend.checkpoint.linears import LazyLinear
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.config import ModelConfig
from lmkiln.compiler.frontend.models.decoder import build_decoder
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.weights import Weight
from lmkiln.errors import UsageError
from lmkiln.exporting.weights import weights_of


class Piece(NamedTuple):
    """graph_weight[sources] = tensor[places] * scale + offset. Those index a matrix's rows, or else single values."""

    weight: str  # a key of `weights_of`
    sources: Tensor
    places: Tensor
    scale: float
    offset: float


@dataclass
class TracedTensor:
    """One of the checkpoint's tensors, as if it were in float."""

    shape: tuple[int, ...]
    is_linear: bool = False
    pieces: list[Piece] = field(default_factory=list)

    @property
    def by_rows(self) -> bool:
        return len(self.shape) == 2

    @property
    def size(self) -> int:
        """How many rows or values its pieces must fill."""
        return self.shape[0] if self.by_rows else math.prod(self.shape)


class Trace(NamedTuple):
    tensors: dict[str, TracedTensor]  # by name. Expert 3 of a module that holds them all is `module[3]`
    transposed: set[str]  # such modules whose weight is [experts, inputs, outputs]


def trace(config: ModelConfig) -> Trace:
    checkpoint = _NumberedCheckpoint(config)
    for name, stored in weights_of(build_decoder(config, checkpoint)).items():
        for tensor, piece in checkpoint.pieces_of(name, *stored.parts.values()):
            checkpoint.trace.tensors[tensor].pieces.append(piece)
    for name, traced in checkpoint.trace.tensors.items():
        if len({place for piece in traced.pieces for place in piece.places.tolist()}) != traced.size:
            raise _irreversible(config, name)
    return checkpoint.trace


class _NumberedCheckpoint:
    """A `Checkpoint` that holds whatever is asked of it. A matrix loads as one column, so that tracing is cheap."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self.trace = Trace({}, set())
        self._fill: Callable[[Tensor], Tensor] = torch.clone
        self._firsts: dict[str, int] = {}  # the first number of each tensor that the present weight has loaded
        self._count = 0

    def pieces_of(self, name: str, weight: Weight) -> Iterator[tuple[str, Piece]]:
        """Loads the weight from zeros, from ones and from numbers, which give its offset, scale and order."""
        offsets, ones, numbered = (self._load(weight, x) for x in (torch.zeros_like, torch.ones_like, torch.clone))
        offset, scale = float(offsets[0]), float(ones[0] - offsets[0])
        numbers = (numbered - offset) / scale
        if not ((numbers - numbers.round()).abs() < 0.1).all():
            raise _irreversible(self._config, next(iter(self._firsts)))
        numbers, sources = numbers.round().int().sort()
        ends = torch.searchsorted(numbers, torch.tensor([*self._firsts.values(), self._count])).tolist()
        for (tensor, first), start, end in zip(self._firsts.items(), ends, ends[1:], strict=False):
            yield tensor, Piece(name, sources[start:end].int(), numbers[start:end] - first, scale, offset)

    def _load(self, weight: Weight, fill: Callable[[Tensor], Tensor]) -> Tensor:
        self._fill, self._firsts, self._count = fill, {}, 0
        return weight.load().double().flatten()

    def take(self, name: str, shape: tuple[int, ...]) -> Lazy:
        traced = self.trace.tensors.setdefault(name, TracedTensor(shape))

        def load() -> Tensor:
            if name not in self._firsts:
                self._firsts[name], self._count = self._count, self._count + traced.size
            numbers = torch.arange(traced.size, dtype=torch.float64) + self._firsts[name]
            return self._fill(numbers).view((-1, 1) if traced.by_rows else shape)

        return Lazy(shape, torch.float32, load)

    def linear(self, module: str, outputs: int, inputs: int) -> LazyLinear:
        weight = self.take(f"{module}.weight", (outputs, inputs))
        self.trace.tensors[f"{module}.weight"].is_linear = True
        return LazyLinear(Linear(), {"weight": weight})

    def is_quantised(self, module: str) -> bool:
        return False

    def holds(self, module: str) -> bool:
        """Experts are stored one by one wherever the family allows it, as quantisers store them."""
        return not any(module.endswith(way.down) for way in self._config.decoder.expert_names if way.fused)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return None

    def unfuse(self, module: str, count: int, transposed: bool = False) -> str:
        if transposed:
            self.trace.transposed.add(module)
        return f"{module}[{{}}]"

    def discard(self, module: str) -> None:
        """It holds only what is taken."""

    def holds_other_than(self, name: str, original: str) -> bool:
        return False

    def require_all_taken(self) -> None:
        """It holds only what is taken."""


def _irreversible(config: ModelConfig, tensor: str) -> UsageError:
    return UsageError(f"lmkiln cannot export {config.family} models: it does not keep {tensor} as checkpoints have it.")
