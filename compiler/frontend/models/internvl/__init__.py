"""InternVL, as its makers save it and as transformers does: the tower, the tiling and the prompt."""
