"""The rotary embedding, from any spelling of the config."""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lmkiln.compiler.frontend.fields import Fields

log = logging.getLogger(__name__)

FULL, SLIDING = "full_attention", "sliding_attention"  # the layer types
SESSION_LEN = "lmkiln_session_len"  # the key under which a config is given the context that is wanted
_ORIGINAL = "original_max_position_embeddings"


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float  # the attention factor
    context: int  # the longest that it is good for


def read_rope(config: Fields, head_dim: int, layer_type: str = FULL) -> Rope:
    """For a family whose layers all rotate whole heads, and rotate them alike."""
    settings = rope_settings(config)
    settings.require_default("partial_rotary_factor", 1)
    return make_rope(settings, head_dim)


def make_rope(rope: Fields, head_dim: int) -> Rope:
    """From `rope_settings`."""
    rope.require_default("rope_type", "default", "linear", "llama3", "yarn", "dynamic")
    rope.require_default("rope_interleaved", False)
    context = rope.count("max_position_embeddings")
    theta, scale = rope.number("rope_theta", 10_000), 1.0
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)  # float32, as in training
    match rope.values["rope_type"]:
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = rope.count(_ORIGINAL, context) * frequencies / (2 * math.pi)
            frequencies = _blend(frequencies, rope.number("factor"), kept=(turns - low) / (high - low))
        case "yarn":
            if theta <= 1:
                raise rope.unimplemented("rope_theta")
            original = rope.count(_ORIGINAL, context)
            factor = rope.number("factor", context / original)
            frequencies = _blend(frequencies, factor, _kept_by_yarn(rope, theta, head_dim, original))
            scale = _attention_factor(rope, factor)
            context = max(context, int(original * factor))  # Qwen's configs leave the unstretched length in place
        case "dynamic":
            log.warning(
                "Dynamic RoPE scaling starts past max_position_embeddings, where it would outdate the cached keys. "
                "The context is capped there, at %d tokens.",
                context,
            )
    return Rope(tuple(frequencies.tolist()), scale, context)


def rope_settings(config: Fields) -> Fields:
    """The config's keys, under its rope section's. Older ones keep `rope_theta` at the top, and say `rope_scaling`."""
    key = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    section = config.section(key)
    if any(isinstance(value, dict) for value in section.values()):  # a rotation for each layer type
        raise config.unimplemented(key)
    outer_length = {_ORIGINAL: config.values[_ORIGINAL]} if _ORIGINAL in config.values else {}
    return Fields({"rope_type": section.get("type", "default"), **config.values, **section, **outer_length})


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slow waves are stretched, fast ones kept, and those between are blended."""
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))


def _kept_by_yarn(rope: Fields, theta: float, head_dim: int, original: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(original / (2 * math.pi * times), theta)

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - (torch.arange(head_dim // 2) - first) / (last - first or 1e-3)


def _attention_factor(rope: Fields, factor: float) -> float:
    def gain(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return rope.number("attention_factor", gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim")))
    return rope.number("attention_factor", gain(1))
