"""A plan's weights. They are inputs of its graphs, so graphs are built from shapes alone and share one copy of each."""

from collections.abc import Sequence

import onnx_ir as ir

from lmkiln.artifacts.plans import Binding
from lmkiln.artifacts.programs.ascend import piece_name
from lmkiln.compiler.backends.ascend.air import Tensor
from lmkiln.compiler.backends.ascend.builder import Builder
from lmkiln.compiler.backends.base import laid_out_blank
from lmkiln.compiler.ir.graph import name_of
from lmkiln.compiler.ir.ops.base import Shape


class Weights:
    """Declares each weight as a graph input, and collects the plan's bindings."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.bindings: dict[str, Binding] = {}
        self.stacked: set[str] = set()

    def whole(self, graph: Builder, sources: Sequence[ir.Value], layout: str = "dense") -> Tensor:
        return graph.input(name_of(sources[0]), *self._bind(sources, layout))

    def pieces(self, graph: Builder, source: ir.Value, layout: str) -> list[Tensor]:
        """For a layout that is a stack. Its bytes are pairs of 4-bit codes."""
        name, (dtype, (count, *shape)) = name_of(source), self._bind([source], layout)
        self.stacked.add(name)
        if dtype == "uint8":
            dtype, shape = "int4", [*shape[:-1], 2 * shape[-1]]
        return [graph.input(piece_name(name, index), dtype, tuple(shape)) for index in range(count)]

    def _bind(self, sources: Sequence[ir.Value], layout: str) -> tuple[str, Shape]:
        self.bindings[name_of(sources[0])] = Binding(layout, tuple(map(name_of, sources)))
        laid_out = laid_out_blank(layout, self.dtype, sources)
        return str(laid_out.dtype).removeprefix("torch."), tuple(laid_out.shape)
