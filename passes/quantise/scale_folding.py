"""Finds where a per-channel scale on a linear's input can be folded into the weights that make that input."""

from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.folds import INPUT_SCALES, OUTPUT_SCALES
from lmkiln.compiler.frontend.models.mtp import HAS_MTP
from lmkiln.compiler.ir.graph import inputs_of, name_of, nodes_of, op_of, shape_of, sole_producer
from lmkiln.compiler.ir.ops.attention import Attention
from lmkiln.compiler.ir.ops.basic import GLU, Gather
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.ops.norm import RMSNorm
from lmkiln.compiler.ir.ops.recurrent import DeltaNet


@dataclass(frozen=True)
class ScaleFold:
    """Dividing `rows` of the producer's weights by s divides the linear's input channel c by s[source[c]]."""

    producer: ir.Node  # a norm, a linear, a mixture's experts or a recurrent layer
    rows: slice
    source: Tensor  # int64 [input channels]
    first_weight: int = 1  # among the producer's inputs. Those from there on take the scales
    # Float weights [outputs, channels] that multiply the same input, and so must make up for the scales.
    other_readers: tuple[ir.Value, ...] = ()

    @property
    def weights(self) -> list[ir.Value]:
        return inputs_of(self.producer)[self.first_weight :]

    def divide(self, weight: Tensor, scales: Tensor) -> None:
        """Folds the scales into one of the producer's weights, in place."""
        weight[self.rows].movedim(0, -1).div_(scales)

    def record(self, linear: ir.Node, scales: Tensor) -> dict[str, Tensor]:
        """What folding these scales does to each weight, as `FOLDS_FILE` keeps it."""
        outputs = scales.new_ones(shape_of(self.weights[0])[0])
        outputs[self.rows] = scales
        readers = [linear.name, *map(_module_of, self.other_readers)]
        return {
            **{f"{reader}.{INPUT_SCALES}": self.by_channel(scales) for reader in readers},
            f"{_module_of(self.weights[0])}.{OUTPUT_SCALES}": outputs,
        }

    def by_row(self, per_channel: Tensor) -> Tensor:
        """[rows, the channels that share each]: under GQA, one row of V feeds several query heads."""
        order = self.source.argsort(stable=True).to(per_channel.device)
        return per_channel[order].view(self.rows.stop - self.rows.start, -1)

    def by_channel(self, per_row: Tensor) -> Tensor:
        return per_row[self.source.to(per_row.device)]


def find_fold(linear: ir.Node) -> ScaleFold | None:
    x = inputs_of(linear)[0]
    width = shape_of(x)[1]
    channels = torch.arange(width)
    if wanted := sole_producer(x, Gather):  # the head sees only some rows of its norm
        if linear.graph is not None and linear.graph.meta.get(HAS_MTP):
            return None
        x = inputs_of(wanted)[0]
    if norm := sole_producer(x, RMSNorm):
        [length] = shape_of(inputs_of(norm)[1])
        return _fold(norm, 0, length, channels % length)
    if recurrent := sole_producer(x, DeltaNet):  # its output is linear in its norm's gain, which all heads share
        [length] = shape_of(inputs_of(recurrent)[-1])
        return ScaleFold(recurrent, slice(0, length), channels % length, first_weight=-1)
    if beside := nodes_of(x.consumers(), DeltaNet):
        norm, [(recurrent, _)] = x.producer(), beside
        assert norm is not None
        return ScaleFold(norm, slice(0, width), channels, other_readers=(inputs_of(recurrent)[1],))
    between = sole_producer(x, GLU) or sole_producer(x, Attention)
    producer = between and sole_producer(inputs_of(between)[0], Linear)
    if not between or not producer or op_of(producer) != Linear():
        return None
    if isinstance(op := op_of(between), Attention):  # its output is linear in V, as a GLU's is in its up half
        if op.spec.value_norm or "v" not in op.spec.projected:
            return None
        values, size = op.spec.columns("v"), op.spec.head_dim
        return _fold(producer, values.start, len(values), channels // size // op.spec.group * size + channels % size)
    return _fold(producer, width, width, channels)


def _fold(producer: ir.Node, first_row: int, rows: int, source: Tensor) -> ScaleFold | None:
    shared = any(len(weight.uses()) > 1 for weight in inputs_of(producer)[1:])
    return None if shared else ScaleFold(producer, slice(first_row, first_row + rows), source)


def _module_of(weight: ir.Value) -> str:
    return name_of(weight).removesuffix(".weight")
