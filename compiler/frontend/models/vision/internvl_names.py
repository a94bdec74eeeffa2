"""InternVL's tower's weight names, in the makers' layout and in transformers'."""

from lmkiln.compiler.frontend.models.specs import Names

_LAYER = "vision_model.encoder.layers.{}"
MAKERS: Names = {
    "patches": ("vision_model.embeddings.patch_embedding",),
    "class_token": ("vision_model.embeddings.class_embedding",),
    "positions": ("vision_model.embeddings.position_embedding",),
    "attention_norm": (f"{_LAYER}.norm1",),
    "qkv": (f"{_LAYER}.attn.qkv",),
    "q_norm": (f"{_LAYER}.attn.q_norm",),
    "k_norm": (f"{_LAYER}.attn.k_norm",),
    "o": (f"{_LAYER}.attn.proj",),
    "attention_sum": (f"{_LAYER}.ls1",),
    "mlp_norm": (f"{_LAYER}.norm2",),
    "up": (f"{_LAYER}.mlp.fc1",),
    "down": (f"{_LAYER}.mlp.fc2",),
    "mlp_sum": (f"{_LAYER}.ls2",),
    "projector_norm": ("mlp1.0",),
    "projector_in": ("mlp1.1",),
    "projector_out": ("mlp1.3",),
}

_LAYER = "vision_tower.encoder.layer.{}"
TRANSFORMERS: Names = {
    "patches": ("vision_tower.embeddings.patch_embeddings.projection",),
    "class_token": ("vision_tower.embeddings.cls_token",),
    "positions": ("vision_tower.embeddings.position_embeddings",),
    "attention_norm": (f"{_LAYER}.layernorm_before",),
    "qkv": tuple(f"{_LAYER}.attention.{part}_proj" for part in "qkv"),
    "q_norm": (f"{_LAYER}.attention.q_norm",),
    "k_norm": (f"{_LAYER}.attention.k_norm",),
    "o": (f"{_LAYER}.attention.projection_layer",),
    "attention_sum": (f"{_LAYER}.lambda_1",),
    "mlp_norm": (f"{_LAYER}.layernorm_after",),
    "up": (f"{_LAYER}.mlp.fc1",),
    "down": (f"{_LAYER}.mlp.fc2",),
    "mlp_sum": (f"{_LAYER}.lambda_2",),
    "final_norm": ("vision_tower.layernorm",),
    "projector_norm": ("multi_modal_projector.layer_norm",),
    "projector_in": ("multi_modal_projector.linear_1",),
    "projector_out": ("multi_modal_projector.linear_2",),
}
