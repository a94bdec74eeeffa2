"""What a deployment allows a loaded model. This module stays light, for the CLI's sake."""

from dataclasses import dataclass

from lmkiln.errors import UsageError

CACHE_SHARE = 0.8
SPECULATIONS = ("auto", "off", "ngram", "draft", "mtp")
_MOST_CACHE_SHARE = 0.95  # where only the device's share is given; CUDA graphs and the sampler need the rest


@dataclass(frozen=True)
class Limits:
    """What a deployment allows of the memory, where that is less than the plan could use."""

    cache_share: float = CACHE_SHARE  # of the memory that the weights and a step's temporaries leave free
    context: int | None = None  # tokens in one sequence
    sequences: int | None = None  # in one step
    prefill_tokens: int | None = None  # of prompts, in one step
    device_share: float | None = None  # of the device's whole memory, for the weights, a step and the cache together
    adapters: int = 0  # that it must have slots for
    drafts: bool = False  # whether the plan's draft is loaded too
    tiles: int | None = None  # in one image's grid
    pixels: int | None = None  # in one image


def checked_speculation(given: str) -> str:
    if given not in SPECULATIONS:
        raise UsageError(f"There is no --speculate {given!r:.60}. Choose from: {', '.join(SPECULATIONS)}.")
    return given


def checked_limits(
    session_len: int | None = None,
    max_batch_size: int | None = None,
    max_prefill_token_num: int | None = None,
    cache_max_entry_count: float | None = None,
    gpu_memory_utilization: float | None = None,
    max_tiles: int | None = None,
    max_pixels: int | None = None,
) -> Limits:
    """From `serve`'s flags, or `load`'s keywords of the same names."""
    for name, count in (
        ("session_len", session_len),
        ("max_batch_size", max_batch_size),
        ("max_prefill_token_num", max_prefill_token_num),
    ):
        if count is not None and (type(count) is not int or count < 1):
            raise UsageError(f"{name} must be a positive integer, not {count!r:.60}.")
    of_free, of_device = cache_max_entry_count, gpu_memory_utilization
    if of_free is not None and not (isinstance(of_free, int | float) and 0 < of_free < 1):
        raise UsageError(f"--cache-max-entry-count is a share, above 0 and below 1, not {of_free!r:.60}.")
    if of_device is not None and not (isinstance(of_device, int | float) and 0 < of_device <= 1):
        raise UsageError(f"--gpu-memory-utilization is a share, above 0 and at most 1, not {of_device!r:.60}.")
    cache_share = of_free or (_MOST_CACHE_SHARE if of_device else CACHE_SHARE)
    return Limits(
        cache_share, session_len, max_batch_size, max_prefill_token_num, of_device, tiles=max_tiles, pixels=max_pixels
    )
