"""Times the real engine loop: scheduling, paging and sampling included."""

import random
import statistics
import time
from dataclasses import dataclass

import torch

from lmkiln.errors import UsageError
from lmkiln.runtime.loading import LoadedModel
from lmkiln.runtime.request import Request
from lmkiln.runtime.sampling import Sampling

_TIMED_STEPS = 32
_WARM_STEPS = 4
_PREFILL_RUNS = 5


@dataclass(frozen=True)
class DecodeTiming:
    batch: int
    context: int
    step_ms: float
    tokens_per_s: float


@dataclass(frozen=True)
class PrefillTiming:
    tokens: int
    first_token_ms: float
    tokens_per_s: float


def largest_batch(model: LoadedModel, context: int) -> int:
    executor = model.executor
    pages_each = (context + _TIMED_STEPS) // executor.plan.page_size + 2
    return min(executor.plan.max_sequences, executor.page_count // pages_each)


def time_decode(model: LoadedModel, batch: int, context: int) -> DecodeTiming:
    """Steady decoding, with every sequence about `context` tokens long half-way through."""
    executor, loop = model.executor, model.new_loop()
    _require_room(model, context + _TIMED_STEPS)
    requests = []
    for later in reversed(range(batch)):
        head_start = later * context // executor.plan.max_tokens  # it decodes while later prompts are prefilled
        requests.append(_request(model, max(1, context - head_start - _WARM_STEPS - _TIMED_STEPS // 2), None))
        loop.add(requests[-1])
    while len(requests[-1].token_ids) < requests[-1].prompt_length + _WARM_STEPS:
        loop.step()

    start, before = _now(model), sum(request.length for request in requests)
    for _ in range(_TIMED_STEPS):
        loop.step()
    seconds, tokens = _now(model) - start, sum(request.length for request in requests) - before
    return DecodeTiming(batch, context, 1e3 * seconds / _TIMED_STEPS, tokens / seconds)


def time_prefill(model: LoadedModel, tokens: int) -> PrefillTiming:
    """From a prompt's arrival until its first token is on the host. The median, after one run to warm up."""
    _require_room(model, tokens + 1)
    loop, times = model.new_loop(), []
    for _ in range(1 + _PREFILL_RUNS):
        request = _request(model, tokens, max_tokens=1)
        start = _now(model)
        loop.add(request)
        while request.finish_reason is None:
            loop.step()
        times.append(_now(model) - start)
    seconds = statistics.median(times[1:])
    return PrefillTiming(tokens, 1e3 * seconds, tokens / seconds)


def _require_room(model: LoadedModel, tokens: int) -> None:
    if tokens > model.executor.context:
        raise UsageError(
            f"This timing needs a context of {tokens} tokens, and the model holds {model.executor.context}."
        )


def _request(model: LoadedModel, length: int, max_tokens: int | None) -> Request:
    prompt = random.Random(length).choices(range(model.executor.artifact.manifest.dimensions.vocabulary), k=length)
    return Request(prompt, Sampling(max_tokens=max_tokens), model.executor.context, end_ids=(), text=None)


def _now(model: LoadedModel) -> float:
    if model.executor.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
