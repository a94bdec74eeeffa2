"""A checkpoint's vision tower as transformers runs it, and how far ours is from that."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.compiler.frontend.models.vision.specs import VisionModel
from lmkiln.compiler.ir.evaluator import Evaluator
from lmkiln.compiler.ir.feeds import tile_feed
from lmkiln.compiler.probes import made_up_tiles
from lmkiln.source import SourceModel
from lmkiln.verify.hf_model import in_transformers, layers_of, layerwise_model, parse_config
from lmkiln.verify.hf_reference import MAKERS_INTERNVL, LayerErrors, errors_by_layer, layer_states
from lmkiln.verify.hf_weights import float_weights, from_makers_layout, tower_weights


def tower_errors(source: SourceModel, tower: ir.Graph, device: torch.device) -> LayerErrors:
    """On one made-up tile. It is one window wide at most, since transformers keeps patches in the windows' order."""
    vision, values = source.vision, source.config_json
    assert vision is not None
    weights = tower_weights(float_weights(source.stored_checkpoint(), device))
    if values["model_type"] == MAKERS_INTERNVL:
        values, weights = _as_transformers_has_it(vision), from_makers_layout(weights, vision.tower.layers)
    model, packing = layerwise_model(parse_config(values), weights, device), vision.config.packing
    tile = made_up_tiles(vision.config.tiling, 6, packing.window if packing and packing.window else 3)[0]
    pixels = (tile / 255 - torch.tensor(vision.tower.mean)) / torch.tensor(vision.tower.deviation)

    @torch.no_grad()
    def features() -> Tensor:
        with in_transformers("run this tower"):
            return _features(model, vision, pixels.permute(2, 0, 1).to(device))

    in_decoder = layers_of(model.get_decoder())
    layers = [layer for layer in layers_of(model) if layer not in in_decoder][: vision.tower.used_layers]
    evaluator = Evaluator([tile_feed([tile.numpy()], vision.config)], device)
    return errors_by_layer(tower, evaluator, layer_states(layers, features), "the tower's embedding", "the projector")


def _features(model: Any, vision: VisionModel, pixels: Tensor) -> Tensor:
    """[rows, width], from pixels [3, height, width]."""
    spec, merge = vision.tower, vision.tower.projector.merge
    if not vision.config.packing:
        batch = pixels[None, None] if model.config.model_type == "idefics3" else pixels[None]
        rows = model.get_image_features(batch).pooler_output[0]
        return rows.unflatten(0, (vision.side // merge, -1)).transpose(0, 1) if spec.projector.by_columns else rows
    squares = pixels.unflatten(2, (-1, merge, spec.patch)).unflatten(1, (-1, merge, spec.patch))
    patches = squares.permute(1, 4, 2, 5, 0, 3, 6).flatten(0, 3)[:, :, None].expand(-1, -1, spec.frames, -1, -1)
    grid = torch.tensor([[1, *(side // spec.patch for side in pixels.shape[1:])]], device=pixels.device)
    output = model.model.visual(patches.flatten(1), grid_thw=grid, return_dict=True)
    return torch.cat([output.pooler_output, *(output.deepstack_features if spec.tapped_layers else ())], dim=1)


def _as_transformers_has_it(vision: VisionModel) -> dict[str, Any]:
    """The config of InternVL in the makers' layout. Its decoder never runs, and gives only the projector's width."""
    spec = vision.tower
    return {
        "model_type": "internvl",
        "text_config": {"model_type": "qwen2", "hidden_size": vision.config.width, "num_hidden_layers": 1},
        "downsample_ratio": 1 / spec.projector.merge,
        "vision_feature_layer": spec.used_layers,
        "vision_config": {
            "num_hidden_layers": spec.layers,
            "hidden_size": spec.hidden,
            "intermediate_size": spec.intermediate,
            "num_attention_heads": spec.heads,
            "patch_size": spec.patch,
            "image_size": spec.table_side * spec.patch,
            "norm_type": f"{spec.norm}_norm",
            "layer_norm_eps": spec.epsilon,
            "attention_bias": spec.qkv_bias,
            "use_qk_norm": spec.qk_epsilon is not None,
        },
    }
