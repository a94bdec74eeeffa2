"""Builds the IR of any family's vision tower and projector, from its specs and its checkpoint."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts import plans
from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.vision.specs import Norm, ProjectorSpec, VisionModel
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import GraphBuilder, shape_of
from lmkiln.compiler.ir.ops.base import Shape

_VECTOR = 8  # columns, of which the kernel of a GLU takes a whole number


def build_tower(model: VisionModel, checkpoint: Checkpoint) -> ir.Graph:
    return _TowerBuilder(model, checkpoint).build()


class _TowerBuilder(GraphBuilder):
    def __init__(self, model: VisionModel, checkpoint: Checkpoint) -> None:
        super().__init__("vision")
        self.spec, self.side, self.packing, self.checkpoint = model.tower, model.side, model.config.packing, checkpoint
        self.number: int | None = None  # of the layer or the tap, for the names of its weights
        size = model.config.tiling.size
        self.pixels = self.input(plans.PIXELS, ("tiles", size, size, 3), ir.DataType.UINT8)
        self.scope = "vision."

    def build(self) -> ir.Graph:
        spec, states, tapped = self.spec, [self.embed()], list[ir.Value]()
        for layer in range(spec.layers):
            self.number, self.scope = layer, f"vision.layers.{layer}."
            x = self.add(
                "attention_sum", self.attention(self.norm("attention_norm", states[-1], spec.norm)), states[-1]
            )
            states.append(self.add("mlp_sum", self.mlp(self.norm("mlp_norm", x, spec.norm)), x))
            if layer in spec.tapped_layers:
                self.number = len(tapped)
                projector = replace(spec.projector, norm_before=None, epsilon_after=spec.epsilon)
                tapped.append(self.project("tap", projector, states[-1]))
        self.number, self.scope = None, "vision."

        features = self.project("projector", spec.projector, states[spec.used_layers])
        if tapped:
            features = self.apply("features", ops.JoinFeatures(len(tapped)), features, *tapped)
        features.name = plans.FEATURES
        self.graph.outputs.append(features)
        self.drop_unused_layers()
        return self.graph

    def embed(self) -> ir.Value:
        """The convolution's stride is its size, so it is a linear over patches."""
        spec, hidden, patch = self.spec, self.spec.hidden, self.spec.patch
        x = self.apply("pixels", ops.Patches(patch, spec.mean, spec.deviation), self.pixels)
        kernel = self.take("patches", ".weight", hidden, 3, *[spec.frames] * bool(spec.frames), patch, patch)
        if spec.frames:
            kernel = kernel.then(lambda w: w.float().sum(2), (hidden, 3, patch, patch), torch.float32)
        weight = kernel.then(lambda w: w.permute(0, 2, 3, 1).flatten(1), (hidden, shape_of(x)[1]), kernel.dtype)
        bias = [self.stored("patches", ".bias", hidden)] if spec.patch_bias else []
        x = self.apply("patches", ops.Linear(), x, self.weight("patches.weight", *weight), *bias)
        if not spec.table_side:
            return x
        table = self.weight("positions.table", *self.position_table())
        if not self.packing:
            return self.apply("positions", ops.AddPositions(spec.class_token), x, table)
        taps = self.given(plans.POSITION_TAPS, ("patches", 4))
        shares = self.given(plans.POSITION_SHARES, ("patches", 4), ir.DataType.FLOAT)
        return self.apply("positions", ops.AddInterpolated(), x, table, taps, shares)

    def position_table(self) -> Lazy:
        hidden, trained, side = self.spec.hidden, self.spec.table_side, self.side
        if not self.spec.class_token:
            table = self.take("positions", ".weight", trained**2, hidden)
            return table if self.packing else table.rows(_buckets(side))
        first, table = self.take("class_token", "", 1, 1, hidden), self.take("positions", "", 1, trained**2 + 1, hidden)
        return table.then(lambda rows: _resized(first.load(), rows, side), (side**2 + 1, hidden), torch.float32)

    def attention(self, x: ir.Value) -> ir.Value:
        spec, hidden = self.spec, self.spec.hidden
        qkv = self.linear("qkv", x, 3 * hidden, biased=spec.qkv_bias)
        if spec.rope_theta:
            qk, v = self.node("split", ops.Split((2 * hidden, hidden)), qkv)
            qk = self.apply("rotary", self.rotary, qk, self.given(plans.AXIS_POSITIONS, ("patches", 3)))
            q, k = self.node("rotated", ops.Split((hidden, hidden)), qk)
        else:
            q, k, v = self.node("split", ops.Split((hidden,) * 3), qkv)
        if spec.qk_epsilon is not None:
            q, k = self.norm("q_norm", q, "rms", spec.qk_epsilon), self.norm("k_norm", k, "rms", spec.qk_epsilon)
        if self.packing:
            attended = self.apply("attention", ops.GroupAttention(spec.heads), q, k, v, *self.groups())
        else:
            attended = self.apply("attention", ops.TileAttention(spec.heads, self.side**2 + spec.class_token), q, k, v)
        return self.linear("o", attended, hidden)

    @functools.cached_property
    def rotary(self) -> ops.Rotary:
        """Half of a head's frequencies take the patch's row, and the same again its column."""
        heads, count = self.spec.heads, self.spec.hidden // self.spec.heads // 4
        frequencies = tuple((1 / self.spec.rope_theta ** (torch.arange(count) / count)).tolist())
        axes = (1,) * count + (2,) * count
        return ops.Rotary(AttentionSpec(heads, heads, 4 * count, 1.0, frequencies=2 * frequencies, rotary_axes=axes))

    def groups(self) -> Sequence[ir.Value]:
        assert self.packing is not None
        if self.number in self.spec.windowed_layers:
            members, places = plans.WINDOW_GROUPS
            shape: Shape = ("windows", (self.packing.window * self.side) ** 2)
        else:
            (members, places), shape = plans.IMAGE_GROUPS, ("images", "image_patches")
        return self.given(members, shape), self.given(places, ("patches",))

    def mlp(self, x: ir.Value) -> ir.Value:
        hidden, width, activation = self.spec.hidden, self.spec.intermediate, self.spec.activation
        if activation != "swiglu":
            gelu = ops.GELU("tanh" if activation == "gelu_tanh" else "none")
            return self.linear("down", self.apply("gelu", gelu, self.linear("up", x, width)), hidden)
        up = (self.padded("up", *part, axis=0) for part in ((".weight", 2 * width, hidden), (".bias", 2 * width)))
        gated = self.apply("glu", ops.GLU("silu"), self.apply("up", ops.Linear(), x, *up))
        down = self.padded("down", ".weight", hidden, width, axis=1), self.stored("down", ".bias", hidden)
        return self.apply("down", ops.Linear(), gated, *down)

    def project(self, name: str, spec: ProjectorSpec, x: ir.Value) -> ir.Value:
        if spec.norm_before:
            x = self.norm("final_norm", x, spec.norm_before)
        x = self.apply("shuffle", ops.PixelShuffle(self.side, spec.merge, spec.by_columns, self.spec.class_token), x)
        if spec.epsilon_after:
            x = self.norm(f"{name}_norm", x, "layer", spec.epsilon_after)
        if spec.hidden:
            x = self.apply(f"{name}_gelu", ops.GELU(), self.linear(f"{name}_in", x, spec.hidden))
        return self.linear(f"{name}_out", x, spec.width, biased=bool(spec.hidden))

    def drop_unused_layers(self) -> None:
        """They were built so that the checkpoint's weights for them are accounted for."""
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)
        for name in [name for name, value in self.graph.initializers.items() if not value.uses()]:
            del self.graph.initializers[name]

    def given(self, name: str, shape: Shape, dtype: ir.DataType = ir.DataType.INT32) -> ir.Value:
        """An input, which is declared when it is first used."""
        if all(value.name != name for value in self.graph.inputs):
            self.graph.inputs.append(ir.val(name, dtype, shape))
        return next(value for value in self.graph.inputs if value.name == name)

    def add(self, name: str, x: ir.Value, residual: ir.Value) -> ir.Value:
        if not self.spec.layer_scale:
            return self.apply(name, ops.Add(), x, residual)
        return self.apply(name, ops.ScaledAdd(), x, self.stored(name, "", self.spec.hidden), residual)

    def norm(self, name: str, x: ir.Value, kind: Norm, epsilon: float | None = None) -> ir.Value:
        op, suffixes = (ops.RMSNorm, [".weight"]) if kind == "rms" else (ops.LayerNorm, [".weight", ".bias"])
        weights = [self.stored(name, suffix, shape_of(x)[1]) for suffix in suffixes]
        return self.apply(name, op(epsilon or self.spec.epsilon), x, *weights)

    def linear(self, name: str, x: ir.Value, outputs: int, biased: bool = True) -> ir.Value:
        bias = [self.stored(name, ".bias", outputs)] if biased else []
        return self.apply(name, ops.Linear(), x, self.stored(name, ".weight", outputs, shape_of(x)[1]), *bias)

    def padded(self, name: str, suffix: str, *shape: int, axis: int) -> ir.Value:
        """A weight of a gated MLP, with zeros after each run of the MLP's width along that axis."""
        stored, width = self.take(name, suffix, *shape), self.spec.intermediate
        extra, sizes = -width % _VECTOR, list(shape)
        sizes[axis] += sizes[axis] // width * extra

        def pad(weight: Tensor) -> Tensor:
            runs = weight.movedim(axis, -1).unflatten(-1, (-1, width))
            return F.pad(runs, (0, extra)).flatten(-2).movedim(-1, axis).contiguous()

        return self.weight(name + suffix, *stored.then(pad, sizes, stored.dtype))

    def stored(self, name: str, suffix: str, *shape: int) -> ir.Value:
        return self.weight(name + (suffix or ".scale"), *self.take(name, suffix, *shape))

    def take(self, name: str, suffix: str, rows: int, *others: int) -> Lazy:
        stored = [pattern.format(self.number) + suffix for pattern in self.spec.names[name]]
        return Lazy.stack([self.checkpoint.take(part, (rows // len(stored), *others)) for part in stored])


def _buckets(side: int) -> Tensor:
    """The table's row for each of a tile's patches. Idefics3 compares floats, so a few take their neighbour's."""
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()


def _resized(class_token: Tensor, positions: Tensor, side: int) -> Tensor:
    """The table for tiles of side x side patches, with the class token added to its own position."""
    first, grid = positions[0, :1].float(), positions[0, 1:].float()
    if (trained := round(len(grid) ** 0.5)) != side:
        grid = F.interpolate(grid.T.reshape(1, -1, trained, trained), (side, side), mode="bicubic")[0].flatten(1).T
    return torch.cat([first + class_token[0], grid])
