"""The decoder, for every family."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch

from lmkiln.artifacts import plans
from lmkiln.compiler.frontend.checkpoint.linears import LazyLinear, stacked
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.config import DecoderConfig
from lmkiln.compiler.frontend.models.families import FAMILIES
from lmkiln.compiler.ir.graph import DOMAIN, add_weight, make_node
from lmkiln.compiler.ir.ops import Add, Concat, Gather, Linear, Op, PagedAttention, Permute, RMSNorm, Split, SwiGLU
from lmkiln.compiler.ir.weights import Weight

log = logging.getLogger(__name__)


def build_decoder(config: DecoderConfig, checkpoint: Checkpoint) -> ir.Graph:
    graph = _Decoder(config, checkpoint).build()
    checkpoint.require_all_taken()
    return graph


class _Decoder:
    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint) -> None:
        self.config = config
        self.family = FAMILIES[config.family]
        self.checkpoint = checkpoint
        self.layer: int | None = None
        self.graph = ir.Graph([], [], nodes=[], opset_imports={DOMAIN: 1}, name=config.family)
        self.token_ids = self.input(plans.TOKEN_IDS, ["tokens"])
        self.positions = self.input(plans.POSITIONS, ["tokens"])
        self.query_starts = self.input(plans.QUERY_STARTS, ["sequences_plus_one"])
        self.page_table = self.input(plans.PAGE_TABLE, ["sequences", "table_width"])
        self.logit_rows = self.input(plans.LOGIT_ROWS, ["outputs"])

    def build(self) -> ir.Graph:
        embedding = self.stored_weight("embedding", self.config.vocabulary, self.config.hidden)
        x = self.apply("embedding", Gather(), embedding, self.token_ids)
        for layer, window in enumerate(self.config.windows):
            self.layer = layer
            x = self.apply("attention_sum", Add(), self.attention(self.norm("attention_norm", x), window), x)
            x = self.apply("mlp_sum", Add(), self.mlp(self.norm("mlp_norm", x)), x)
        self.layer = None
        x = self.apply("wanted", Gather(), self.norm("norm", x), self.logit_rows)
        self.graph.outputs.append(self.head(x, embedding))
        return self.graph

    def attention(self, x: ir.Value, window: int) -> ir.Value:
        config = self.config
        widths = tuple(heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads))
        split = make_node(Split(widths), [self.linear("qkv", x, self.stored_qkv(widths))], self.scoped("split"))
        self.graph.append(split)
        q, k, v = split.outputs
        if self.family.qk_norm:
            q, k = self.norm("q_norm", q, config.head_dim), self.norm("k_norm", k, config.head_dim)
        q = self.apply("q_rotary", config.rotary, q, self.positions)
        k = self.apply("k_rotary", config.rotary, k, self.positions)
        pool = ["pages", 2, config.kv_heads, "page_size", config.head_dim]
        cache = self.input(self.scoped("cache"), pool, ir.DataType.FLOAT)
        paging = (cache, self.positions, self.query_starts, self.page_table)
        attended = self.apply("attention", PagedAttention(window), q, k, v, *paging)
        return self.linear("o", attended, self.stored_linears("o", [config.hidden], widths[0]))

    def mlp(self, x: ir.Value) -> ir.Value:
        hidden, intermediate = self.config.hidden, self.config.intermediate
        gate_up = self.stored_linears("gate_up", [intermediate] * 2, hidden)
        [down] = self.stored_linears("down", [hidden], intermediate)
        if down.order is not None:  # gate and up can as well make their outputs in the order that it wants
            gate_up, down = [part.with_outputs(down.order) for part in gate_up], replace(down, order=None)
        return self.linear("down", self.apply("swiglu", SwiGLU(), self.linear("gate_up", x, gate_up)), [down])

    def head(self, x: ir.Value, embedding: ir.Value) -> ir.Value:
        [head], [table] = self.modules("head"), self.modules("embedding")
        if self.config.tied and not self.checkpoint.is_quantised(head):
            if not self.checkpoint.holds_other_than(f"{head}.weight", f"{table}.weight"):
                return self.apply(plans.LOGITS, Linear(), x, embedding)
            log.warning("config.json ties %s to %s, but they differ. Using both, as transformers does.", head, table)
        [stored] = self.stored_linears("head", [self.config.vocabulary], self.config.hidden)
        return self.apply(plans.LOGITS, stored.op, *self.operands("head", x, stored))

    def norm(self, name: str, x: ir.Value, width: int | None = None) -> ir.Value:
        return self.apply(name, RMSNorm(self.config.epsilon), x, self.stored_weight(name, width or self.config.hidden))

    def linear(self, name: str, x: ir.Value, parts: Sequence[LazyLinear]) -> ir.Value:
        parts = stacked(parts)
        if len(parts) == 1:
            return self.apply(name, parts[0].op, *self.operands(name, x, parts[0]))
        return self.apply(name, Concat(), *(self.linear(f"{name}.{i}", x, [part]) for i, part in enumerate(parts)))

    def operands(self, name: str, x: ir.Value, linear: LazyLinear) -> list[ir.Value]:
        if (order := linear.order) is not None:
            columns = self.weight(f"{name}.order", Lazy(tuple(order.shape), torch.int32, order.int))
            x = self.apply(f"{name}.permuted", Permute(), x, columns)
        return [x, *(self.weight(f"{name}.{part}", operand) for part, operand in linear.operands.items())]

    def stored_qkv(self, widths: Sequence[int]) -> list[LazyLinear]:
        if not self.family.qkv_by_kv_head:
            return self.stored_linears("qkv", widths, self.config.hidden)
        [fused] = self.stored_linears("qkv", [sum(widths)], self.config.hidden)
        rows = torch.arange(sum(widths)).view(self.config.kv_heads, -1, self.config.head_dim)
        return [fused.with_outputs(torch.cat([rows[:, :-2].flatten(), rows[:, -2].flatten(), rows[:, -1].flatten()]))]

    def stored_linears(self, name: str, widths: Sequence[int], inputs: int) -> list[LazyLinear]:
        linears = []
        for module, outputs in zip(self.modules(name), widths, strict=True):
            linear = self.checkpoint.linear(module, outputs, inputs)
            if name in self.config.biased:
                linear = linear.with_bias(self.checkpoint.take(f"{module}.bias", (outputs,)))
            linears.append(linear)
        return linears

    def stored_weight(self, name: str, *shape: int) -> ir.Value:
        [module] = self.modules(name)
        return self.weight(f"{name}.weight", self.checkpoint.take(f"{module}.weight", shape))

    def modules(self, name: str) -> list[str]:
        return [pattern.format(self.layer) for pattern in self.family.names[name]]

    def weight(self, name: str, tensor: Lazy) -> ir.Value:
        return add_weight(self.graph, Weight(self.scoped(name), *tensor))

    def apply(self, name: str, op: Op, *inputs: ir.Value) -> ir.Value:
        node = make_node(op, inputs, self.scoped(name))
        self.graph.append(node)
        return node.outputs[0]

    def input(self, name: str, shape: Sequence[object], dtype: ir.DataType = ir.DataType.INT32) -> ir.Value:
        value = ir.val(name, dtype, ir.Shape(shape))  # type: ignore[arg-type]
        self.graph.inputs.append(value)
        return value

    def scoped(self, name: str) -> str:
        return name if self.layer is None else f"layers.{self.layer}.{name}"
