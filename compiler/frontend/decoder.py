"""The decoder, for every family."""

import functools
import logging
from collections.abc import Sequence

import onnx_ir as ir
import torch

from lmkiln.artifacts import plans
from lmkiln.compiler.frontend.checkpoint import Checkpoint
from lmkiln.compiler.frontend.config import DecoderConfig
from lmkiln.compiler.frontend.families import FAMILIES
from lmkiln.compiler.ir.graph import DOMAIN, add_weight, make_node, shape_of
from lmkiln.compiler.ir.ops import Add, Gather, Linear, Op, PagedAttention, RMSNorm, Rotary, Split, SwiGLU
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
        embedding = self.weight("embedding", [self.config.vocabulary], self.config.hidden)
        x = self.apply("embedding", Gather(), embedding, self.token_ids)
        for layer in range(self.config.layers):
            self.layer = layer
            x = self.apply("attention_sum", Add(), self.attention(self.norm("attention_norm", x)), x)
            x = self.apply("mlp_sum", Add(), self.mlp(self.norm("mlp_norm", x)), x)
        self.layer = None
        x = self.apply("wanted", Gather(), self.norm("norm", x), self.logit_rows)
        self.graph.outputs.append(self.apply(plans.LOGITS, Linear(), x, self.head(embedding)))
        return self.graph

    def attention(self, x: ir.Value) -> ir.Value:
        config = self.config
        widths = tuple(heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads))
        split = make_node(Split(widths), [self.linear("qkv", x, widths)], self.scoped("split"))
        self.graph.append(split)
        q, k, v = split.outputs
        if self.family.qk_norm:
            q, k = self.norm("q_norm", q, config.head_dim), self.norm("k_norm", k, config.head_dim)
        q = self.apply("q_rotary", Rotary(config.frequencies), q, self.positions)
        k = self.apply("k_rotary", Rotary(config.frequencies), k, self.positions)
        pool = ["pages", 2, config.kv_heads, "page_size", config.head_dim]
        cache = self.input(self.scoped("cache"), pool, ir.DataType.FLOAT)
        paging = (cache, self.positions, self.query_starts, self.page_table)
        return self.linear("o", self.apply("attention", PagedAttention(), q, k, v, *paging), [config.hidden])

    def mlp(self, x: ir.Value) -> ir.Value:
        gate_up = self.linear("gate_up", x, [self.config.intermediate] * 2)
        return self.linear("down", self.apply("swiglu", SwiGLU(), gate_up), [self.config.hidden])

    def head(self, embedding: ir.Value) -> ir.Value:
        if self.config.tied:
            [head], [table] = self.stored_names("head", "weight"), self.stored_names("embedding", "weight")
            if not self.checkpoint.holds_other_than(head, table):
                return embedding
            log.warning("config.json ties %s to %s, but they differ. Using both, as transformers does.", head, table)
        return self.weight("head", [self.config.vocabulary], self.config.hidden)

    def norm(self, name: str, x: ir.Value, width: int | None = None) -> ir.Value:
        return self.apply(name, RMSNorm(self.config.epsilon), x, self.weight(name, [width or self.config.hidden]))

    def linear(self, name: str, x: ir.Value, widths: Sequence[int]) -> ir.Value:
        weight = self.weight(name, widths, shape_of(x)[1])
        bias = [self.weight(name, widths, kind="bias")] if name in self.config.biased else []
        return self.apply(name, Linear(), x, weight, *bias)

    def weight(self, name: str, rows: Sequence[int], *columns: int, kind: str = "weight") -> ir.Value:
        """The checkpoint's tensors for `name`, stacked, each with its number of `rows`."""
        parts = zip(self.stored_names(name, kind), rows, strict=True)
        dtypes, loaders = zip(*(self.checkpoint.take(stored, (n, *columns)) for stored, n in parts), strict=True)
        load = loaders[0] if len(loaders) == 1 else lambda: torch.cat([loader() for loader in loaders])
        dtype = functools.reduce(torch.promote_types, dtypes)
        return add_weight(self.graph, Weight(f"{self.scoped(name)}.{kind}", (sum(rows), *columns), dtype, load))

    def stored_names(self, name: str, kind: str) -> list[str]:
        return [f"{pattern.format(self.layer)}.{kind}" for pattern in self.family.names[name]]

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
