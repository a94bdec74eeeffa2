"""Builds the IR of any family's decoder, from its specs and its checkpoint."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.recurrent import DeltaNetSpec
from lmkiln.compiler.frontend.checkpoint.experts import LazyExpert, stacked_experts
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.builder import CheckpointBuilder
from lmkiln.compiler.frontend.models.config import ModelConfig
from lmkiln.compiler.frontend.models.families import FAMILIES
from lmkiln.compiler.frontend.models.specs import (
    LAYER_MODULE,
    DecoderSpec,
    ExpertNames,
    LayerInputsSpec,
    LayerSpec,
    MixtureSpec,
    MLPSpec,
    Names,
)
from lmkiln.compiler.ir import ops

log = logging.getLogger(__name__)


def build_decoder(config: ModelConfig, checkpoint: Checkpoint) -> ir.Graph:
    graph = DecoderBuilder(config.family, config.decoder, FAMILIES[config.family].names, checkpoint).build()
    for module in config.decoder.unused_modules:
        checkpoint.discard(module)
    checkpoint.require_all_taken()
    return graph


class DecoderBuilder(CheckpointBuilder):
    layer_module = LAYER_MODULE

    def __init__(self, name: str, spec: DecoderSpec, names: Names, checkpoint: Checkpoint) -> None:
        super().__init__(name, spec, names, checkpoint)
        self.token_ids = self.input(plans.TOKEN_IDS, ("tokens",))
        self.paging = (
            self.input(plans.POSITIONS, ("tokens",)),
            self.input(plans.QUERY_STARTS, ("sequences_plus_one",)),
            self.input(plans.PAGE_TABLE, ("sequences", "table_width")),
        )
        self.logit_rows = self.input(plans.LOGIT_ROWS, ("outputs",))

    @functools.cached_property
    def state_slots(self) -> ir.Value:
        self.graph.inputs.append(slots := ir.val(plans.STATE_SLOTS, ir.DataType.INT32, ("sequences", 2)))
        return slots

    def build(self) -> ir.Graph:
        spec = self.spec
        embedding = self.weight("embedding.weight", *self.stored_weight("embedding", spec.vocabulary, spec.hidden))
        x = self.apply("embedding", ops.Gather(), embedding, self.token_ids)
        layer_inputs = self.layer_inputs(spec.layer_inputs, x) if spec.layer_inputs else None
        if spec.embedding_scale != 1:
            x = self.apply("embedding_scale", ops.Scale(spec.embedding_scale), x)
        for index, layer in enumerate(spec.layers):
            self.layer, self.scope = index, f"layers.{index}."
            x = self.decoder_layer(layer, x, layer_inputs)
        self.layer, self.scope = None, ""
        # The head is linear and has no bias, so scaling its input scales the logits.
        x = self.apply("wanted", ops.Gather(), self.norm("norm", x, spec.logit_scale), self.logit_rows)
        self.graph.outputs.append(self.head(x, embedding))
        return self.graph

    def decoder_layer(self, layer: LayerSpec, x: ir.Value, layer_inputs: ir.Value | None) -> ir.Value:
        x = self.residual("attention", layer, self.mixer(layer, self.norm("attention_norm", x)), x)
        output = self.feed_forward(layer.mlp, self.norm("mlp_norm", x))
        if layer.side_mixture:
            output = self.with_side_mixture(layer.side_mixture, output, x)
        x = self.residual("mlp", layer, output, x)
        if layer_inputs is not None:
            x = self.residual("layer_input", layer, self.layer_input(layer_inputs, x), x)
        if layer.learnt_scale:
            x = self.apply("scaled", ops.LearntScale(), x, self.weight("scale", *self.stored_tensor("scale", 1)))
        return x

    def residual(self, branch: str, layer: LayerSpec, output: ir.Value, stream: ir.Value) -> ir.Value:
        if layer.sandwich_norms:
            output = self.norm(f"{branch}_output_norm", output)
        return self.apply(f"{branch}_sum", ops.Add(layer.residual_scale), output, stream)

    def layer_inputs(self, spec: LayerInputsSpec, embedded: ir.Value) -> ir.Value:
        """Every layer's, side by side: a projection of the embedding, and a row of a second table."""
        width, scale = spec.width * len(self.spec.layers), self.spec.embedding_scale * self.spec.hidden**-0.5
        projected = self.projection("layer_inputs", embedded, width)
        scaled = self.apply("layer_inputs.scaled", ops.Scale(scale), projected)
        normalised = self.norm("layer_inputs.norm", scaled, stored=self.stored_weight("layer_inputs.norm", spec.width))
        stored = self.stored_weight("layer_inputs.table", spec.vocabulary, width)
        table = self.weight("layer_inputs.table.weight", *stored)
        rows = self.apply("layer_inputs.table", ops.Gather(), table, self.token_ids)
        total = self.apply("layer_inputs.sum", ops.Add(spec.scale), rows, normalised)
        return self.apply("layer_inputs.mean", ops.Scale(0.5**0.5), total)

    def layer_input(self, layer_inputs: ir.Value, x: ir.Value) -> ir.Value:
        spec, index = self.spec.layer_inputs, self.layer
        assert spec is not None
        assert index is not None
        gate = self.projection("layer_input_gate", x, spec.width)
        own = self.apply("layer_input", ops.LayerInput(index * spec.width, (index + 1) * spec.width), layer_inputs)
        gated = self.apply("layer_input_gated", ops.Gate(spec.function), own, gate)
        return self.projection("layer_input_out", gated, self.spec.hidden)

    def mixer(self, layer: LayerSpec, x: ir.Value) -> ir.Value:
        if isinstance(spec := layer.attention, DeltaNetSpec):
            return self.delta_net(spec, x)
        if layer.kv_source is None:
            cache = self.input("cache", ("pages", 2, spec.kv_heads, "page_size", spec.head_dim), ir.DataType.FLOAT)
        else:
            [cache] = (pool for pool in self.graph.inputs if pool.name == f"layers.{layer.kv_source}.cache")
        return self.attention(spec, x, cache)

    def attention(self, spec: AttentionSpec, x: ir.Value, cache: ir.Value) -> ir.Value:
        columns = _rotary_order(spec, self.spec.interleaved_rotary)
        widths = {part: len(spec.columns(part)) for part in spec.projected}
        widths["q"] += widths.pop("gate", 0)  # they are one module
        parts = self.stored_linears("qkv", [*widths.values()], self.spec.hidden)
        qkv = self.linear("qkv", x, self.reordered("qkv", parts, _qkv_order(spec, columns, self.spec.qkv_by_kv_head)))
        normalised = [f"{part}_norm" for part in "qk" if part in widths and spec.norm_epsilon is not None]
        weights = [
            self.weight(f"{name}.weight", *self.gain(self.stored_weight(name, spec.head_dim)).rows(columns))
            for name in normalised
        ]
        if spec.sinks:
            weights.append(self.weight("sinks", *self.stored_tensor("sinks", spec.heads)))
        attended = self.apply("attention", ops.Attention(spec), qkv, cache, *self.paging, *weights)
        return self.projection("o", attended, self.spec.hidden)

    def delta_net(self, spec: DeltaNetSpec, x: ir.Value) -> ir.Value:
        hidden, heads, (key_width, _, width) = self.spec.hidden, spec.value_heads, spec.widths
        channels = sum(spec.widths)
        qkvz = self.stored_linears("qkvz", [channels, width], hidden)
        ba = self.stored_linears("ba", [heads, heads], hidden)
        if self.spec.delta_by_key_head:
            qkvz = self.reordered("qkvz", qkvz, _ungrouped(spec.key_heads, [key_width, key_width, width, width]))
            ba = self.reordered("ba", ba, _ungrouped(spec.key_heads, [heads, heads]))
        pools = [
            self.input(name, (plans.SLOTS, *state.shape), ir.DataType.FLOAT)
            for name, state in (("conv_state", spec.conv_state), ("delta_state", spec.delta_state))
        ]
        taps = self.stored_weight("conv", channels, 1, spec.taps)
        mixed = self.apply(
            "delta_net",
            ops.DeltaNet(spec),
            x,
            self.weight("ba.weight", *Lazy.stack([part.dequantised(hidden) for part in ba])),
            self.linear("qkvz", x, qkvz),
            *pools,
            *self.paging[:2],
            self.state_slots,
            self.weight("conv.weight", *taps.then(lambda taps: taps[:, 0], (channels, spec.taps), taps.dtype)),
            *(self.weight(name, *self.stored_tensor(name, heads)) for name in ("log_rates", "step_biases")),
            self.weight("delta_norm.weight", *self.stored_weight("delta_norm", spec.value_dim)),  # never less one
        )
        return self.projection("delta_out", mixed, hidden)

    def feed_forward(self, spec: MLPSpec | MixtureSpec, x: ir.Value) -> ir.Value:
        if isinstance(spec, MLPSpec):
            return self.mlp(spec, x)
        routed = self.mixture(spec, x, x)
        return self.apply("mixture", ops.Add(), routed, self.shared_expert(spec, x)) if spec.shared_width else routed

    def with_side_mixture(self, spec: MixtureSpec, dense: ir.Value, stream: ir.Value) -> ir.Value:
        hidden, dense = self.spec.hidden, self.norm("dense_output_norm", dense)
        router_x = self.norm("route_norm", stream, hidden**-0.5, self.stored_tensor("route_norm", hidden))
        routed = self.mixture(spec, router_x, self.norm("experts_norm", stream))
        return self.apply("mixture", ops.Add(), self.norm("experts_output_norm", routed), dense)

    def mixture(self, spec: MixtureSpec, router_x: ir.Value, x: ir.Value) -> ir.Value:
        router, experts = self.stored_mixture(spec)
        return self.experts(
            "experts", spec.expert, x, self.route("route", spec.route, router, spec.count, router_x), experts
        )

    def mlp(self, spec: MLPSpec, x: ir.Value, prefix: str = "") -> ir.Value:
        gate_up = self.stored_linears(f"{prefix}gate_up", [spec.width] * 2, self.spec.hidden)
        [down] = self.stored_linears(f"{prefix}down", [self.spec.hidden], spec.width)
        if down.order is not None:  # act-order: gate and up can as well make their outputs in the order that it wants
            gate_up = self.reordered(f"{prefix}gate_up", gate_up, torch.cat([down.order, down.order + spec.width]))
            down = replace(down, order=None)
        hidden = self.apply(f"{prefix}glu", spec.glu, self.linear(f"{prefix}gate_up", x, gate_up))
        return self.linear(f"{prefix}down", hidden, [down])

    def shared_expert(self, spec: MixtureSpec, x: ir.Value) -> ir.Value:
        """With a gate, it is a mixture of one, whose router gives that expert's weight."""
        mlp = replace(spec.expert, width=spec.shared_width)
        if not spec.shared_gate:
            return self.mlp(mlp, x, "shared.")
        [router], [down] = self.modules("shared.route"), self.modules("shared.down")
        routing = self.route("shared.route", ops.Route(1, "sigmoid", normalise=False), router, 1, x)
        return self.experts("shared", mlp, x, routing, [self.stored_expert(mlp, self.modules("shared.gate_up"), down)])

    def route(self, name: str, op: ops.Route, module: str, count: int, x: ir.Value) -> Sequence[ir.Value]:
        operands = {"weight": self.checkpoint.linear(module, count, self.spec.hidden).dequantised(self.spec.hidden)}
        if op.biased:
            operands["bias"] = self.checkpoint.take(f"{module}.bias", (count,))
        if op.corrected:
            operands["correction"] = self.checkpoint.take(f"{module}.e_score_correction_bias", (count,))
        if op.rescaled:
            operands["scales"] = self.stored_tensor("expert_scales", count)
        return self.node(name, op, x, *self.weights(name, operands))

    def experts(
        self, name: str, spec: MLPSpec, x: ir.Value, routing: Sequence[ir.Value], experts: Sequence[LazyExpert]
    ) -> ir.Value:
        gate_up, down, orders, output_order = stacked_experts(experts, f"layer {self.layer}", self.spec.hidden)
        operands = self.weights(f"{name}.gate_up", gate_up.operands)
        if orders is not None:
            operands.append(self.weight(f"{name}.gate_up.order", orders.shape, torch.int32, orders.int))
        if output_order is not None:
            self.record_order(f"{name}.gate_up", output_order)
        op = ops.Experts(len(experts), gate_up.op, down.op, spec.glu, "bias" in down.operands, orders is not None)
        return self.apply(name, op, x, *routing, *operands, *self.weights(f"{name}.down", down.operands))

    def head(self, x: ir.Value, embedding: ir.Value) -> ir.Value:
        [head], [table] = self.modules("head"), self.modules("embedding")
        if self.spec.tied and not self.checkpoint.is_quantised(head):
            if not self.checkpoint.holds_other_than(f"{head}.weight", f"{table}.weight"):
                return self.apply(plans.LOGITS, self.capped(ops.Linear()), x, embedding)
            log.warning("config.json ties %s to %s, but they differ. Using both, as transformers does.", head, table)
        [stored] = self.stored_linears("head", [self.spec.vocabulary], self.spec.hidden)
        return self.apply(plans.LOGITS, self.capped(stored.op), *self.operands("head", x, stored))

    def capped(self, head: ops.Linear) -> ops.Op:
        return ops.CappedLinear(ops.SoftCap(self.spec.logit_cap), head) if self.spec.logit_cap else head

    def stored_mixture(self, spec: MixtureSpec) -> tuple[str, list[LazyExpert]]:
        """The router's module and the experts, in whichever of the family's ways this checkpoint stores them."""
        layer, ways = f"{self.layer_module.format(self.layer)}.", self.spec.expert_names

        def is_used(way: ExpertNames) -> bool:
            found = self.checkpoint.is_quantised if way.only_quantised else self.checkpoint.holds
            return found(layer + way.down.format(0))

        names = next(filter(is_used, ways), ways[0])
        modules = [layer + module for module in (*names.gate_up, names.down)]
        if names.fused:
            # Qwen3-VL's makers store theirs transposed, under the names that transformers has for the other way round.
            hidden, width = self.spec.hidden, spec.expert.width
            shapes = [self.checkpoint.shape_of(module) for module in modules]
            transposed = names.transposed or shapes == [(spec.count, hidden, 2 * width), (spec.count, width, hidden)]
            modules = [self.checkpoint.unfuse(module, spec.count, transposed) for module in modules]
        by_expert = ([module.format(index) for module in modules] for index in range(spec.count))
        experts = [self.stored_expert(spec.expert, gate_up, down, names.interleaved) for *gate_up, down in by_expert]
        return layer + names.router, experts

    def stored_expert(self, spec: MLPSpec, gate_up: Sequence[str], down: str, interleaved: bool = False) -> LazyExpert:
        hidden, width = self.spec.hidden, spec.width
        if len(gate_up) == 1:
            both = self.stored_linear("experts", gate_up[0], 2 * width, hidden)
            rows = torch.arange(2 * width)
            gate, up = map(both.with_outputs, rows.view(width, 2).T if interleaved else rows.view(2, width))
        else:
            gate, up = (self.stored_linear("experts", module, width, hidden) for module in gate_up)
        return LazyExpert(gate, up, self.stored_linear("experts", down, hidden, width))


def _rotary_order(spec: AttentionSpec, interleaved: bool) -> Tensor:
    """The order of a head's columns that puts each rotating pair half a head apart, as `AttentionSpec` has them.

    Reordering queries and keys alike leaves their products as they were.
    """
    pairs, columns = len(spec.frequencies), torch.arange(spec.head_dim)
    rotating = columns[: 2 * pairs].view(pairs, 2).T if interleaved else columns[: 2 * pairs].view(2, pairs)
    return torch.cat([rotating, columns[2 * pairs :].view(2, spec.head_dim // 2 - pairs)], dim=1).flatten()


def _qkv_order(spec: AttentionSpec, columns: Tensor, by_kv_head: bool) -> Tensor:
    """The stored rows that give the parts in the spec's order. Queries and keys take that order of columns."""
    total = spec.head_dim * sum(spec.projected.values())
    rows = _ungrouped(spec.kv_heads, spec.widths) if by_kv_head else torch.arange(total)
    if spec.gated:  # a head's gate is stored after its query
        queries, gates = _ungrouped(spec.heads, [spec.widths[0]] * 2).chunk(2)
        rows = torch.cat([gates, queries, rows[2 * len(queries) :]])
    heads = dict(zip(spec.projected, rows.view(-1, spec.head_dim).split([*spec.projected.values()]), strict=True))
    return torch.cat([each[:, columns] if part in ("q", "k") else each for part, each in heads.items()]).flatten()


def _ungrouped(groups: int, widths: Sequence[int]) -> Tensor:
    """The order that gives each part whole, from rows that give one group's share of every part, then the next's."""
    rows = torch.arange(sum(widths)).view(groups, -1)
    return torch.cat([part.flatten() for part in rows.split([width // groups for width in widths], 1)])
