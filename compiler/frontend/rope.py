"""Rotary frequencies, from any spelling of the config."""

import math

import torch

from lmkiln.compiler.frontend.fields import Fields


def rotary_frequencies(config: Fields, head_dim: int) -> tuple[float, ...]:
    """Radians per position. They are worked out in float32, as the models were trained with."""
    section = config.section("rope_scaling") or config.section("rope_parameters")
    rope = Fields({"rope_type": section.get("type", "default"), **config.values, **section})
    rope.require_default("rope_type", "default", "linear", "llama3")
    rope.require_default("partial_rotary_factor", 1)
    rope.require_default("rope_interleaved", False)

    frequencies = 1 / rope.number("rope_theta", 10_000) ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.values["rope_type"] == "linear":
        frequencies /= rope.number("factor")
    elif rope.values["rope_type"] == "llama3":
        # Slow waves are stretched, fast ones kept, and those between are blended.
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = rope.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope.number("factor"), frequencies, kept)
    return tuple(frequencies.tolist())
