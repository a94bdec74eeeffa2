"""Puts a checkpoint's norms and linears into a graph, under our names for them."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.folds import FOLDS, OUTPUT_ORDER
from lmkiln.compiler.frontend.checkpoint.linears import LazyLinear, stacked
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.specs import DecoderSpec, Names
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import GraphBuilder, shape_of

MODULES = "modules"  # in a graph's metadata: for each linear of a layer, the modules that it stacks and their outputs


class CheckpointBuilder(GraphBuilder):
    """A graph builder that finds each weight by the family's table of names, within the present `layer`."""

    def __init__(self, name: str, spec: DecoderSpec, names: Names, checkpoint: Checkpoint) -> None:
        super().__init__(name)
        self.spec, self.names, self.checkpoint = spec, names, checkpoint
        self.layer: int | None = None

    def norm(self, name: str, x: ir.Value, scale: float = 1.0, stored: Lazy | None = None) -> ir.Value:
        gain = self.gain(stored or self.stored_weight(name, self.spec.hidden), scale)
        return self.apply(name, ops.RMSNorm(self.spec.epsilon), x, self.weight(f"{name}.weight", *gain))

    def gain(self, stored: Lazy, scale: float = 1.0) -> Lazy:
        offset = self.spec.gain_offset
        if (offset, scale) == (0, 1):
            return stored
        return stored.then(lambda gain: (gain.float() + offset) * scale, stored.shape, torch.float32)

    def linear(self, name: str, x: ir.Value, parts: Sequence[LazyLinear]) -> ir.Value:
        parts = stacked(parts)
        if len(parts) == 1:
            return self.apply(name, parts[0].op, *self.operands(name, x, parts[0]))
        return self.apply(name, ops.Concat(), *(self.linear(f"{name}.{i}", x, [part]) for i, part in enumerate(parts)))

    def projection(self, name: str, x: ir.Value, outputs: int) -> ir.Value:
        """A linear that is stored as one module, and taken as it is."""
        return self.linear(name, x, self.stored_linears(name, [outputs], shape_of(x)[1]))

    def operands(self, name: str, x: ir.Value, linear: LazyLinear) -> list[ir.Value]:
        if (order := linear.order) is not None:
            columns = self.weight(f"{name}.order", order.shape, torch.int32, order.int)
            x = self.apply(f"{name}.permuted", ops.Permute(), x, columns)
        return [x, *self.weights(name, linear.operands)]

    def weights(self, name: str, operands: Mapping[str, Lazy]) -> list[ir.Value]:
        return [self.weight(f"{name}.{part}", *operand) for part, operand in operands.items()]

    def reordered(self, name: str, parts: Sequence[LazyLinear], order: Tensor) -> Sequence[LazyLinear]:
        """Output i of the parts, end to end, becomes their output order[i], which must lie in the same part."""
        if torch.equal(order, torch.arange(len(order))):
            return parts
        self.record_order(name, order)
        pieces = order.split([part.outputs for part in parts])
        return [part.with_outputs(piece - piece.min()) for part, piece in zip(parts, pieces, strict=True)]

    def record_order(self, name: str, order: Tensor) -> None:
        self.graph.meta.setdefault(FOLDS, {})[f"{self.scope}{name}.{OUTPUT_ORDER}"] = order.int()

    def stored_linears(self, name: str, widths: Sequence[int], inputs: int) -> Sequence[LazyLinear]:
        """One for each width, or one for them all where the checkpoint has fused them. Further modules are absent."""
        modules = self.modules(name)
        sized = dict(zip(modules, [sum(widths)] if len(modules) == 1 else widths, strict=False))
        if self.layer is not None:
            self.graph.meta.setdefault(MODULES, {})[self.scope + name] = sized
        return [self.stored_linear(name, module, outputs, inputs) for module, outputs in sized.items()]

    def stored_linear(self, name: str, module: str, outputs: int, inputs: int) -> LazyLinear:
        linear = self.checkpoint.linear(module, outputs, inputs)
        if name in self.spec.biased:
            return linear.with_bias(self.checkpoint.take(f"{module}.bias", (outputs,)))
        return linear

    def stored_weight(self, name: str, *shape: int) -> Lazy:
        [module] = self.modules(name)
        return self.checkpoint.take(f"{module}.weight", shape)

    def modules(self, name: str) -> list[str]:
        return [pattern.format(self.layer) for pattern in self.names[name]]

    def stored_tensor(self, name: str, *shape: int) -> Lazy:
        """A parameter or a buffer that is no module's `weight`."""
        [tensor] = self.modules(name)
        return self.checkpoint.take(tensor, shape)
