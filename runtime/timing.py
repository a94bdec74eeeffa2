"""Times the real engine loop: scheduling, paging and sampling included."""

import gc
import random
import statistics
from dataclasses import dataclass

from lmkiln.errors import UsageError
from lmkiln.runtime.bandwidth import now, step_bytes
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.loader import LoadedModel
from lmkiln.runtime.sampling.params import SamplingParams

_TIMED_STEPS = 32
_WARM_STEPS = 4
_PREFILL_RUNS = 5
_PROMPTS = random.Random(0)  # no two are alike, so none is served from the prefix cache


@dataclass(frozen=True)
class DecodeTiming:
    batch: int
    context: int
    step_ms: float
    tokens_per_s: float
    read_gb_per_s: float  # of the weights and the cache, each counted once


@dataclass(frozen=True)
class PrefillTiming:
    tokens: int
    first_token_ms: float
    tokens_per_s: float


def largest_batch(model: LoadedModel, context: int) -> int:
    executor = model.executor
    pages_each = (context + _TIMED_STEPS) // executor.plan.page_size + 2
    return min(executor.max_sequences, executor.page_count // pages_each)


def time_decode(model: LoadedModel, batch: int, context: int) -> DecodeTiming:
    """Steady decoding, with every sequence about `context` tokens long half-way through."""
    executor, loop = model.executor, model.new_loop()
    _require_room(model, context + _TIMED_STEPS)
    requests = []
    for later in reversed(range(batch)):
        head_start = later * context // executor.plan.max_tokens  # it decodes while later prompts are prefilled
        requests.append(_request(model, max(1, context - head_start - _WARM_STEPS - _TIMED_STEPS // 2), None))
        loop.add(requests[-1])
    gc.collect()  # a full collection takes as long as dozens of steps, so none may fall among those that are timed
    while len(requests[-1].token_ids) < requests[-1].prompt_length + _WARM_STEPS:
        loop.step()

    start, before = now(model.executor.device), sum(request.length for request in requests)
    for _ in range(_TIMED_STEPS):
        loop.step()
    seconds, tokens = now(model.executor.device) - start, sum(request.length for request in requests) - before
    step = seconds / _TIMED_STEPS
    return DecodeTiming(
        batch, context, 1e3 * step, tokens / seconds, step_bytes(executor, batch * context) / step / 1e9
    )


def time_prefill(model: LoadedModel, tokens: int) -> PrefillTiming:
    """From a prompt's arrival until its first token is on the host. The median, after one run to warm up."""
    _require_room(model, tokens + 1)
    loop, times = model.new_loop(), []
    for _ in range(1 + _PREFILL_RUNS):
        request = _request(model, tokens, max_tokens=1)
        start = now(model.executor.device)
        loop.add(request)
        while request.finish_reason is None:
            loop.step()
        times.append(now(model.executor.device) - start)
    seconds = statistics.median(times[1:])
    return PrefillTiming(tokens, 1e3 * seconds, tokens / seconds)


def _require_room(model: LoadedModel, tokens: int) -> None:
    if tokens > model.executor.context:
        raise UsageError(
            f"This timing needs a context of {tokens} tokens, and the model holds {model.executor.context}."
        )


def _request(model: LoadedModel, length: int, max_tokens: int | None) -> Request:
    prompt = _PROMPTS.choices(range(model.executor.artifact.manifest.dimensions.vocabulary), k=length)
    return Request(prompt, SamplingParams(max_tokens=max_tokens), model.executor.context, end_ids=(), text=None)
