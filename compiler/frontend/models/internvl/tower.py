"""The vision tower, pixel shuffle and projector as one graph, and the decoder's way in for its features."""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.plans import TOKEN_IDS
from lmkiln.artifacts.vision import FEATURES, IMAGE_FEATURES, IMAGE_MASK, PIXELS
from lmkiln.compiler.frontend.checkpoint.loader import Checkpoint
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy
from lmkiln.compiler.frontend.models.internvl.config import VisionModel
from lmkiln.compiler.ir import vision
from lmkiln.compiler.ir.graph import DOMAIN, add_weight, make_node, shape_of
from lmkiln.compiler.ir.ops import Linear, Op, RMSNorm, Split
from lmkiln.compiler.ir.weights import Weight

_PROJECTOR_EPSILON = 1e-5  # torch's default, which both layouts leave alone


def build_tower(model: VisionModel, checkpoint: Checkpoint) -> ir.Graph:
    return _Tower(model, checkpoint).build()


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
    splice = make_node(vision.Splice(), [x, features, mask], "splice")
    decoder.inputs.extend([features, mask])
    decoder.insert_after(embedding, splice)
    for reader, index in readers:
        reader.replace_input_with(index, splice.outputs[0])


class _Tower:
    def __init__(self, model: VisionModel, checkpoint: Checkpoint) -> None:
        self.model, self.sizes, self.checkpoint = model, model.sizes, checkpoint
        self.layer: int | None = None
        size = model.tiling.size
        pixels = ir.val(PIXELS, ir.DataType.UINT8, ["tiles", size, size, 3])
        self.graph = ir.Graph([pixels], [], nodes=[], opset_imports={DOMAIN: 1}, name="vision")

    def build(self) -> ir.Graph:
        model = self.model
        states = [self.embed(self.graph.inputs[0])]
        for layer in range(self.sizes.layers):
            self.layer = layer
            x = self.add("attention_sum", self.attention(self.norm("attention_norm", states[-1])), states[-1])
            states.append(self.add("mlp_sum", self.mlp(self.norm("mlp_norm", x)), x))
        self.layer = None
        x = states[model.used_layers]
        if model.final_norm:
            x = self.layer_norm("final_norm", x, self.sizes.epsilon)
        x = self.apply("shuffle", vision.PixelShuffle(model.side, model.shuffle, model.by_columns), x)
        x = self.linear("projector_in", self.layer_norm("projector_norm", x, _PROJECTOR_EPSILON), model.config.width)
        features = self.linear("projector_out", self.apply("projector_gelu", vision.GELU(), x), model.config.width)
        features.name = FEATURES
        self.graph.outputs.append(features)
        self.drop_unused_layers()
        return self.graph

    def embed(self, pixels: ir.Value) -> ir.Value:
        """The convolution's stride is its size, so it is a linear over patches."""
        model, hidden, patch = self.model, self.sizes.hidden, self.sizes.patch
        x = self.apply("pixels", vision.Patches(patch, model.mean, model.deviation), pixels)
        kernel = self.take("patches", ".weight", hidden, 3, patch, patch)
        weight = kernel.then(lambda w: w.permute(0, 2, 3, 1).flatten(1), (hidden, shape_of(x)[1]), kernel.dtype)
        bias = self.weight("patches", ".bias", hidden)
        x = self.apply("patches", Linear(), x, self.keep("patches.weight", weight), bias)

        class_token = self.take("class_token", "", 1, 1, hidden)
        trained = self.take("positions", "", 1, (self.sizes.trained_size // patch) ** 2 + 1, hidden)
        shape = (model.side**2 + 1, hidden)
        table = trained.then(lambda positions: _table(class_token.load(), positions, model.side), shape, torch.float32)
        return self.apply("positions", vision.AddPositions(), x, self.keep("positions.table", table))

    def attention(self, x: ir.Value) -> ir.Value:
        model, hidden = self.model, self.sizes.hidden
        qkv = self.linear("qkv", x, 3 * hidden, biased=model.qkv_bias)
        split = make_node(Split((hidden,) * 3), [qkv], self.scoped("split"))
        self.graph.append(split)
        q, k, v = split.outputs
        if model.qk_epsilon is not None:  # over all the heads together
            q, k = self.rms_norm("q_norm", q, model.qk_epsilon), self.rms_norm("k_norm", k, model.qk_epsilon)
        attended = self.apply("attention", vision.TileAttention(self.sizes.heads, model.side**2 + 1), q, k, v)
        return self.linear("o", attended, hidden)

    def mlp(self, x: ir.Value) -> ir.Value:
        x = self.apply("gelu", vision.GELU(), self.linear("up", x, self.sizes.intermediate))
        return self.linear("down", x, self.sizes.hidden)

    def drop_unused_layers(self) -> None:
        """They were built so that the checkpoint's weights for them are accounted for."""
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)
        for name in [name for name, value in self.graph.initializers.items() if not value.uses()]:
            del self.graph.initializers[name]

    def add(self, name: str, x: ir.Value, residual: ir.Value) -> ir.Value:
        return self.apply(name, vision.ScaledAdd(), x, self.weight(name, "", self.sizes.hidden), residual)

    def norm(self, name: str, x: ir.Value) -> ir.Value:
        return (self.rms_norm if self.sizes.rms_norm else self.layer_norm)(name, x, self.sizes.epsilon)

    def rms_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        return self.apply(name, RMSNorm(epsilon), x, self.weight(name, ".weight", shape_of(x)[1]))

    def layer_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        gain, bias = (self.weight(name, suffix, shape_of(x)[1]) for suffix in (".weight", ".bias"))
        return self.apply(name, vision.LayerNorm(epsilon), x, gain, bias)

    def linear(self, name: str, x: ir.Value, outputs: int, biased: bool = True) -> ir.Value:
        bias = [self.weight(name, ".bias", outputs)] if biased else []
        return self.apply(name, Linear(), x, self.weight(name, ".weight", outputs, shape_of(x)[1]), *bias)

    def weight(self, name: str, suffix: str, *shape: int) -> ir.Value:
        return self.keep(name + (suffix or ".scale"), self.take(name, suffix, *shape))

    def take(self, name: str, suffix: str, rows: int, *others: int) -> Lazy:
        stored = [pattern.format(self.layer) + suffix for pattern in self.model.names[name]]
        return Lazy.stack([self.checkpoint.take(part, (rows // len(stored), *others)) for part in stored])

    def keep(self, name: str, tensor: Lazy) -> ir.Value:
        return add_weight(self.graph, Weight(self.scoped(name), *tensor))

    def apply(self, name: str, op: Op, *inputs: ir.Value) -> ir.Value:
        node = make_node(op, inputs, self.scoped(name))
        self.graph.append(node)
        return node.outputs[0]

    def scoped(self, name: str) -> str:
        return f"vision.{name}" if self.layer is None else f"vision.layers.{self.layer}.{name}"


def _table(class_token: Tensor, positions: Tensor, side: int) -> Tensor:
    """For tiles of side x side patches, with the class token added to its own position."""
    first, grid = positions[0, :1].float(), positions[0, 1:].float()
    if (trained := round(len(grid) ** 0.5)) != side:
        grid = F.interpolate(grid.T.reshape(1, -1, trained, trained), (side, side), mode="bicubic")[0].flatten(1).T
    return torch.cat([first + class_token[0], grid])
