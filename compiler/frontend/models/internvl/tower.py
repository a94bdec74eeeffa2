"""The vision tower, pixel shuffle and projector as one graph, and the decoder's way in for its features."""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.plans import FEATURES, IMAGE_FEATURES, IMAGE_MASK, PIXELS, TOKEN_IDS
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.internvl.config import VisionModel
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import GraphBuilder, make_node, shape_of

_PROJECTOR_EPSILON = 1e-5  # torch's default, which both layouts leave alone


def build_tower(model: VisionModel, checkpoint: Checkpoint) -> ir.Graph:
    return _TowerBuilder(model, checkpoint).build()


def embedding_of(decoder: ir.Graph) -> ir.Node:
    [embedding] = next(value for value in decoder.inputs if value.name == TOKEN_IDS).consumers()
    return embedding


def admit_images(decoder: ir.Graph) -> None:
    """Splices image features into the embeddings, in place."""
    embedding = embedding_of(decoder)
    [x] = embedding.outputs
    readers = x.uses()
    features = ir.val(IMAGE_FEATURES, ir.DataType.FLOAT, x.shape)
    mask = ir.val(IMAGE_MASK, ir.DataType.INT32, shape_of(x)[:1])
    splice = make_node(ops.Splice(), [x, features, mask], "splice")
    decoder.inputs.extend([features, mask])
    decoder.insert_after(embedding, splice)
    for reader, index in readers:
        reader.replace_input_with(index, splice.outputs[0])


class _TowerBuilder(GraphBuilder):
    def __init__(self, model: VisionModel, checkpoint: Checkpoint) -> None:
        super().__init__("vision")
        self.model, self.sizes, self.checkpoint = model, model.sizes, checkpoint
        self.layer: int | None = None
        size = model.tiling.size
        self.input(PIXELS, ("tiles", size, size, 3), ir.DataType.UINT8)
        self.scope = "vision."

    def build(self) -> ir.Graph:
        model = self.model
        states = [self.embed(self.graph.inputs[0])]
        for layer in range(self.sizes.layers):
            self.layer, self.scope = layer, f"vision.layers.{layer}."
            x = self.add("attention_sum", self.attention(self.norm("attention_norm", states[-1])), states[-1])
            states.append(self.add("mlp_sum", self.mlp(self.norm("mlp_norm", x)), x))
        self.layer, self.scope = None, "vision."
        x = states[model.used_layers]
        if model.final_norm:
            x = self.layer_norm("final_norm", x, self.sizes.epsilon)
        x = self.apply("shuffle", ops.PixelShuffle(model.side, model.shuffle, model.by_columns), x)
        x = self.linear("projector_in", self.layer_norm("projector_norm", x, _PROJECTOR_EPSILON), model.config.width)
        features = self.linear("projector_out", self.apply("projector_gelu", ops.GELU(), x), model.config.width)
        features.name = FEATURES
        self.graph.outputs.append(features)
        self.drop_unused_layers()
        return self.graph

    def embed(self, pixels: ir.Value) -> ir.Value:
        """The convolution's stride is its size, so it is a linear over patches."""
        model, hidden, patch = self.model, self.sizes.hidden, self.sizes.patch
        x = self.apply("pixels", ops.Patches(patch, model.mean, model.deviation), pixels)
        kernel = self.take("patches", ".weight", hidden, 3, patch, patch)
        weight = kernel.then(lambda w: w.permute(0, 2, 3, 1).flatten(1), (hidden, shape_of(x)[1]), kernel.dtype)
        bias = self.stored("patches", ".bias", hidden)
        x = self.apply("patches", ops.Linear(), x, self.weight("patches.weight", *weight), bias)

        class_token = self.take("class_token", "", 1, 1, hidden)
        trained = self.take("positions", "", 1, (self.sizes.trained_size // patch) ** 2 + 1, hidden)
        shape = (model.side**2 + 1, hidden)
        table = trained.then(lambda positions: _table(class_token.load(), positions, model.side), shape, torch.float32)
        return self.apply("positions", ops.AddPositions(), x, self.weight("positions.table", *table))

    def attention(self, x: ir.Value) -> ir.Value:
        model, hidden = self.model, self.sizes.hidden
        qkv = self.linear("qkv", x, 3 * hidden, biased=model.qkv_bias)
        q, k, v = self.node("split", ops.Split((hidden,) * 3), qkv)
        if model.qk_epsilon is not None:  # over all the heads together
            q, k = self.rms_norm("q_norm", q, model.qk_epsilon), self.rms_norm("k_norm", k, model.qk_epsilon)
        attended = self.apply("attention", ops.TileAttention(self.sizes.heads, model.side**2 + 1), q, k, v)
        return self.linear("o", attended, hidden)

    def mlp(self, x: ir.Value) -> ir.Value:
        x = self.apply("gelu", ops.GELU(), self.linear("up", x, self.sizes.intermediate))
        return self.linear("down", x, self.sizes.hidden)

    def drop_unused_layers(self) -> None:
        """They were built so that the checkpoint's weights for them are accounted for."""
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)
        for name in [name for name, value in self.graph.initializers.items() if not value.uses()]:
            del self.graph.initializers[name]

    def add(self, name: str, x: ir.Value, residual: ir.Value) -> ir.Value:
        return self.apply(name, ops.ScaledAdd(), x, self.stored(name, "", self.sizes.hidden), residual)

    def norm(self, name: str, x: ir.Value) -> ir.Value:
        return (self.rms_norm if self.sizes.rms_norm else self.layer_norm)(name, x, self.sizes.epsilon)

    def rms_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        return self.apply(name, ops.RMSNorm(epsilon), x, self.stored(name, ".weight", shape_of(x)[1]))

    def layer_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        gain, bias = (self.stored(name, suffix, shape_of(x)[1]) for suffix in (".weight", ".bias"))
        return self.apply(name, ops.LayerNorm(epsilon), x, gain, bias)

    def linear(self, name: str, x: ir.Value, outputs: int, biased: bool = True) -> ir.Value:
        bias = [self.stored(name, ".bias", outputs)] if biased else []
        return self.apply(name, ops.Linear(), x, self.stored(name, ".weight", outputs, shape_of(x)[1]), *bias)

    def stored(self, name: str, suffix: str, *shape: int) -> ir.Value:
        return self.weight(name + (suffix or ".scale"), *self.take(name, suffix, *shape))

    def take(self, name: str, suffix: str, rows: int, *others: int) -> Lazy:
        stored = [pattern.format(self.layer) + suffix for pattern in self.model.names[name]]
        return Lazy.stack([self.checkpoint.take(part, (rows // len(stored), *others)) for part in stored])


def _table(class_token: Tensor, positions: Tensor, side: int) -> Tensor:
    """For tiles of side x side patches, with the class token added to its own position."""
    first, grid = positions[0, :1].float(), positions[0, 1:].float()
    if (trained := round(len(grid) ** 0.5)) != side:
        grid = F.interpolate(grid.T.reshape(1, -1, trained, trained), (side, side), mode="bicubic")[0].flatten(1).T
    return torch.cat([first + class_token[0], grid])
