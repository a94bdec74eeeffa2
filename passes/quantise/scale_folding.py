"""Finds where a per-channel scale on a linear's input can be folded into the weights that make that input."""

from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.compiler.ir.graph import inputs_of, shape_of, sole_producer
from lmkiln.compiler.ir.ops import Gather, Linear, PagedAttention, RMSNorm, Split, SwiGLU


@dataclass(frozen=True)
class ScaleFold:
    """Dividing `rows` of each of `weights` by s divides the linear's input channel c by s[source[c]]."""

    weights: list[ir.Value]
    rows: slice
    source: Tensor  # int64 [input channels]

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
        x = inputs_of(wanted)[0]

    if norm := sole_producer(x, RMSNorm):
        gain = inputs_of(norm)[1]
        [length] = shape_of(gain)
        return _fold([gain], 0, length, channels % length)

    if (swiglu := sole_producer(x, SwiGLU)) and (gate_up := sole_producer(inputs_of(swiglu)[0], Linear)):
        return _fold(inputs_of(gate_up)[1:], width, width, channels)

    if attention := sole_producer(x, PagedAttention):
        v, cache = inputs_of(attention)[2:4]
        if (split := sole_producer(v, Split)) and (qkv := sole_producer(inputs_of(split)[0], Linear)):
            v_width, head_dim = shape_of(v)[1], shape_of(cache)[-1]
            first_row = sum(shape_of(part)[1] for part in split.outputs[: v.index()])
            kv_head = channels // head_dim // (width // v_width)
            return _fold(inputs_of(qkv)[1:], first_row, v_width, kv_head * head_dim + channels % head_dim)
    return None


def _fold(weights: list[ir.Value], first_row: int, rows: int, source: Tensor) -> ScaleFold | None:
    shared = any(len(weight.uses()) > 1 for weight in weights)
    return None if shared else ScaleFold(weights, slice(first_row, first_row + rows), source)
