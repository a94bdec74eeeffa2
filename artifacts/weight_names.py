"""The names that multimodal checkpoints and their adapters give their weights, as a text model would have them."""

import re

_TOWER = re.compile(
    r"(vision_tower|multi_modal_projector|vision_model|connector|mlp1|visual|audio_tower|embed_(vision|audio))\."
)
# transformers saves under the names of its modules, or under older ones.
_PREFIXES = (
    (r"^model\.(language_model\.(model\.)?|text_model\.)", "model."),
    (r"^language_model\.", ""),
    (rf"^model\.(?={_TOWER.pattern})", ""),
)


def plain_name(stored: str) -> str:
    """The name of a decoder's weight as a text model has it, and that of a tower's with no prefix."""
    for prefix, replacement in _PREFIXES:
        stored = re.sub(prefix, replacement, stored)
    return stored


def decoder_name(stored: str) -> str | None:
    """`plain_name`, or None for a weight of the tower."""
    name = plain_name(stored)
    return None if _TOWER.match(name) else name
