"""A plan's weights. They are inputs of its graphs, so graphs are built from shapes alone and share one copy of each."""

import onnx_ir as ir
import torch

from lmkiln.artifacts.plans import DTYPES, Binding
from lmkiln.artifacts.programs.ascend import piece_name
from lmkiln.compiler.backends.ascend.air import Tensor
from lmkiln.compiler.backends.ascend.builder import Builder
from lmkiln.compiler.ir.graph import name_of, shape_of, weight_of
from lmkiln.compiler.ir.ops import Shape
from lmkiln.plugins.layouts import LAYOUTS


class Weights:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.bindings: dict[str, Binding] = {}
        self.stacked: set[str] = set()

    def whole(self, graph: Builder, source: ir.Value, layout: str = "dense") -> Tensor:
        return graph.input(name_of(source), *self._bind(source, layout))

    def pieces(self, graph: Builder, source: ir.Value, layout: str) -> list[Tensor]:
        """For a layout that is a stack. Its bytes are pairs of 4-bit codes."""
        name, (dtype, (count, *shape)) = name_of(source), self._bind(source, layout)
        self.stacked.add(name)
        if dtype == "uint8":
            dtype, shape = "int4", [*shape[:-1], 2 * shape[-1]]
        return [graph.input(piece_name(name, index), dtype, tuple(shape)) for index in range(count)]

    def _bind(self, source: ir.Value, layout: str) -> tuple[str, Shape]:
        name = name_of(source)
        self.bindings[name] = Binding(layout, (name,))
        blank = torch.empty(shape_of(source), dtype=weight_of(source).torch_dtype, device="meta")
        laid_out = LAYOUTS[layout](DTYPES[self.dtype], blank)
        return str(laid_out.dtype).removeprefix("torch."), tuple(laid_out.shape)
