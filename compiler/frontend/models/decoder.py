"""Builds the IR of any family's decoder, from its specs and its checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.folds import FOLDS, OUTPUT_ORDER
from lmkiln.compiler.frontend.checkpoint.linears import LazyLinear, stacked
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.config import ModelConfig
from lmkiln.compiler.frontend.models.families import FAMILIES
from lmkiln.compiler.frontend.models.specs import DecoderSpec, LayerSpec, MLPSpec, Names
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import GraphBuilder

log = logging.getLogger(__name__)


def build_decoder(config: ModelConfig, checkpoint: Checkpoint) -> ir.Graph:
    graph = _DecoderBuilder(config.family, config.decoder, FAMILIES[config.family].names, checkpoint).build()
    checkpoint.require_all_taken()
    return graph


class _DecoderBuilder(GraphBuilder):
    def __init__(self, name: str, spec: DecoderSpec, names: Names, checkpoint: Checkpoint) -> None:
        super().__init__(name)
        self.spec, self.names, self.checkpoint = spec, names, checkpoint
        self.layer: int | None = None
        self.token_ids = self.input(plans.TOKEN_IDS, ("tokens",))
        self.paging = (
            self.input(plans.POSITIONS, ("tokens",)),
            self.input(plans.QUERY_STARTS, ("sequences_plus_one",)),
            self.input(plans.PAGE_TABLE, ("sequences", "table_width")),
        )
        self.logit_rows = self.input(plans.LOGIT_ROWS, ("outputs",))

    def build(self) -> ir.Graph:
        spec = self.spec
        embedding = self.weight("embedding.weight", *self.stored_weight("embedding", spec.vocabulary, spec.hidden))
        x = self.apply("embedding", ops.Gather(), embedding, self.token_ids)
        if spec.embedding_scale != 1:
            x = self.apply("embedding_scale", ops.Scale(spec.embedding_scale), x)
        for index, layer in enumerate(spec.layers):
            self.layer, self.scope = index, f"layers.{index}."
            x = self.residual("attention", layer, self.attention(layer.attention, self.norm("attention_norm", x)), x)
            x = self.residual("mlp", layer, self.mlp(layer.mlp, self.norm("mlp_norm", x)), x)
        self.layer, self.scope = None, ""
        # The head is linear and has no bias, so scaling its input scales the logits.
        x = self.apply("wanted", ops.Gather(), self.norm("norm", x, spec.logit_scale), self.logit_rows)
        self.graph.outputs.append(self.head(x, embedding))
        return self.graph

    def residual(self, branch: str, layer: LayerSpec, output: ir.Value, stream: ir.Value) -> ir.Value:
        if layer.sandwich_norms:
            output = self.norm(f"{branch}_output_norm", output)
        return self.apply(f"{branch}_sum", ops.Add(layer.residual_scale), output, stream)

    def attention(self, spec: AttentionSpec, x: ir.Value) -> ir.Value:
        columns = _rotary_order(spec, self.spec.interleaved_rotary)
        parts = self.stored_linears("qkv", spec.widths, self.spec.hidden)
        qkv = self.linear("qkv", x, self.reordered("qkv", parts, _qkv_order(spec, columns, self.spec.qkv_by_kv_head)))
        normalised = () if spec.norm_epsilon is None else ("q_norm", "k_norm")
        gains = [self.weight(f"{name}.weight", *self.gain(name, spec.head_dim).rows(columns)) for name in normalised]
        cache = self.input("cache", ("pages", 2, spec.kv_heads, "page_size", spec.head_dim), ir.DataType.FLOAT)
        attended = self.apply("attention", ops.Attention(spec), qkv, cache, *self.paging, *gains)
        return self.linear("o", attended, self.stored_linears("o", [self.spec.hidden], spec.widths[0]))

    def mlp(self, spec: MLPSpec, x: ir.Value) -> ir.Value:
        gate_up = self.stored_linears("gate_up", [spec.width] * 2, self.spec.hidden)
        [down] = self.stored_linears("down", [self.spec.hidden], spec.width)
        if down.order is not None:  # act-order: gate and up can as well make their outputs in the order that it wants
            gate_up = self.reordered("gate_up", gate_up, torch.cat([down.order, down.order + spec.width]))
            down = replace(down, order=None)
        return self.linear(
            "down", self.apply("glu", ops.GLU(spec.function), self.linear("gate_up", x, gate_up)), [down]
        )

    def head(self, x: ir.Value, embedding: ir.Value) -> ir.Value:
        [head], [table] = self.modules("head"), self.modules("embedding")
        if self.spec.tied and not self.checkpoint.is_quantised(head):
            if not self.checkpoint.holds_other_than(f"{head}.weight", f"{table}.weight"):
                return self.apply(plans.LOGITS, ops.Linear(), x, embedding)
            log.warning("config.json ties %s to %s, but they differ. Using both, as transformers does.", head, table)
        [stored] = self.stored_linears("head", [self.spec.vocabulary], self.spec.hidden)
        return self.apply(plans.LOGITS, stored.op, *self.operands("head", x, stored))

    def norm(self, name: str, x: ir.Value, scale: float = 1.0) -> ir.Value:
        gain = self.weight(f"{name}.weight", *self.gain(name, self.spec.hidden, scale))
        return self.apply(name, ops.RMSNorm(self.spec.epsilon), x, gain)

    def gain(self, name: str, width: int, scale: float = 1.0) -> Lazy:
        stored, offset = self.stored_weight(name, width), self.spec.gain_offset
        if (offset, scale) == (0, 1):
            return stored
        return stored.then(lambda gain: (gain.float() + offset) * scale, stored.shape, torch.float32)

    def linear(self, name: str, x: ir.Value, parts: Sequence[LazyLinear]) -> ir.Value:
        parts = stacked(parts)
        if len(parts) == 1:
            return self.apply(name, parts[0].op, *self.operands(name, x, parts[0]))
        return self.apply(name, ops.Concat(), *(self.linear(f"{name}.{i}", x, [part]) for i, part in enumerate(parts)))

    def operands(self, name: str, x: ir.Value, linear: LazyLinear) -> list[ir.Value]:
        if (order := linear.order) is not None:
            columns = self.weight(f"{name}.order", order.shape, torch.int32, order.int)
            x = self.apply(f"{name}.permuted", ops.Permute(), x, columns)
        return [x, *(self.weight(f"{name}.{part}", *operand) for part, operand in linear.operands.items())]

    def reordered(self, name: str, parts: Sequence[LazyLinear], order: Tensor) -> Sequence[LazyLinear]:
        """Output i of the parts, end to end, becomes their output order[i], which must lie in the same part."""
        if torch.equal(order, torch.arange(len(order))):
            return parts
        self.graph.meta.setdefault(FOLDS, {})[f"{self.scope}{name}.{OUTPUT_ORDER}"] = order.int()
        pieces = order.split([part.outputs for part in parts])
        return [part.with_outputs(piece - piece.min()) for part, piece in zip(parts, pieces, strict=True)]

    def stored_linears(self, name: str, widths: Sequence[int], inputs: int) -> Sequence[LazyLinear]:
        """One for each width, or one for them all where the checkpoint has fused them."""
        linears, modules = [], self.modules(name)
        for module, outputs in zip(modules, [sum(widths)] if len(modules) == 1 else widths, strict=True):
            linear = self.checkpoint.linear(module, outputs, inputs)
            if name in self.spec.biased:
                linear = linear.with_bias(self.checkpoint.take(f"{module}.bias", (outputs,)))
            linears.append(linear)
        return linears

    def stored_weight(self, name: str, *shape: int) -> Lazy:
        [module] = self.modules(name)
        return self.checkpoint.take(f"{module}.weight", shape)

    def modules(self, name: str) -> list[str]:
        return [pattern.format(self.layer) for pattern in self.names[name]]


def _rotary_order(spec: AttentionSpec, interleaved: bool) -> Tensor:
    """The order of a head's columns that puts each rotating pair half a head apart, as `AttentionSpec` has them.

    Reordering queries and keys alike leaves their products as they were.
    """
    pairs, columns = len(spec.frequencies), torch.arange(spec.head_dim)
    rotating = columns[: 2 * pairs].view(pairs, 2).T if interleaved else columns[: 2 * pairs].view(2, pairs)
    return torch.cat([rotating, columns[2 * pairs :].view(2, spec.head_dim // 2 - pairs)], dim=1).flatten()


def _qkv_order(spec: AttentionSpec, columns: Tensor, by_kv_head: bool) -> Tensor:
    """The stored rows that give all queries, then keys, then values. Queries and keys take that order of columns."""
    rows = torch.arange(sum(spec.widths)).view(-1, spec.head_dim)
    if by_kv_head:
        groups = rows.unflatten(0, (spec.kv_heads, -1))
        rows = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
    return torch.cat([rows[: -spec.kv_heads, columns], rows[-spec.kv_heads :]]).flatten()
