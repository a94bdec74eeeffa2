"""Times a loaded model through the real engine loop, and measures the memory bandwidth that bounds its decoding."""

import gc
import itertools
import math
import random
import statistics
import time
from dataclasses import dataclass

import torch

from lmkiln.artifacts.plans import NO_ADAPTER
from lmkiln.errors import UsageError
from lmkiln.plugins.cuda.timing import Stopwatch, time_runs
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.loader import LoadedModel
from lmkiln.runtime.multimodal.encoder import Encoder
from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.traffic import Percentiles, mixed_requests

_TIMED_STEPS = 32
_WARM_STEPS = 4
_PREFILL_RUNS = 5
_PROMPTS = random.Random(0)  # no two are alike, so none is served from the prefix cache
_VISION_RUNS = 5
_SWEPT_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far more than any cache holds
_SWEEPS = 5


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


@dataclass(frozen=True)
class TrafficTiming:
    clients: int
    scale: float  # of the lengths; below 1 where the context is too short for the longest request
    tokens_per_s: float  # of the answers
    first_token_ms: Percentiles
    gap_ms: Percentiles  # between two tokens of one answer


@dataclass(frozen=True)
class VisionTiming:
    tiles: int
    encode_ms: float
    tokens_per_s: float


def largest_batch(model: LoadedModel, context: int) -> int:
    executor = model.executor
    pages_each = (context + _TIMED_STEPS) // executor.plan.page_size + 2
    most = min(executor.max_sequences, executor.page_count // pages_each)
    if executor.plan.window:
        most = min(most, executor.window_count // min(pages_each, executor.spare_windows))
    return most


def time_decode(model: LoadedModel, batch: int, context: int, adapters: int = 0) -> DecodeTiming:
    """Steady decoding, with every sequence about `context` tokens long half-way through.

    The sequences take the model's first `adapters` in turn.
    """
    executor, loop = model.executor, model.new_loop()
    _require_room(model, context + _TIMED_STEPS)
    requests = []
    for later in reversed(range(batch)):
        head_start = later * context // loop.scheduler.max_prefill_tokens  # it decodes while later ones prefill
        length = max(1, context - head_start - _WARM_STEPS - _TIMED_STEPS // 2)
        requests.append(_request(model, length, None, later % adapters if adapters else NO_ADAPTER))
        loop.add(requests[-1])
    gc.collect()  # a full collection takes as long as dozens of steps, so none may fall among those that are timed
    while len(requests[-1].token_ids) < requests[-1].prompt_length + _WARM_STEPS:
        loop.step()

    stopwatch, before = Stopwatch(executor.device), sum(request.length for request in requests)
    for _ in range(_TIMED_STEPS):
        loop.step()
    seconds, tokens = stopwatch.stop().seconds(), sum(request.length for request in requests) - before
    step = seconds / _TIMED_STEPS
    return DecodeTiming(batch, context, 1e3 * step, tokens / seconds, step_bytes(executor, batch, context) / step / 1e9)


def time_prefill(model: LoadedModel, tokens: int, adapters: int = 0) -> PrefillTiming:
    """From a prompt's arrival until its first token is on the host. The median, after one run to warm up."""
    _require_room(model, tokens + 1)
    loop, times = model.new_loop(), []
    for _ in range(1 + _PREFILL_RUNS):
        request = _request(model, tokens, 1, 0 if adapters else NO_ADAPTER)
        stopwatch = Stopwatch(model.executor.device)
        loop.add(request)
        while request.finish_reason is None:
            loop.step()
        times.append(stopwatch.stop().seconds())
    seconds = statistics.median(times[1:])
    return PrefillTiming(tokens, 1e3 * seconds, tokens / seconds)


def time_traffic(model: LoadedModel, clients: int, context: int) -> TrafficTiming:
    """Mixed traffic, as its clients would see it. All lengths shrink by one factor until they fit `context`."""
    lengths = mixed_requests(clients)
    scale = min(1.0, (min(context, model.executor.context) - 2) / max(map(sum, lengths)))  # 2: the shortest answer
    lengths = [each.scaled(scale) for each in lengths]
    _require_room(model, max(map(sum, lengths)))
    loop, unsent = model.new_loop(), iter([_request(model, *each) for each in lengths])
    last_heard: dict[Request, float] = {}
    firsts: list[float] = []
    gaps: list[float] = []

    def send(count: int) -> None:
        for request in itertools.islice(unsent, count):
            last_heard[request] = time.perf_counter()
            loop.add(request)

    gc.collect()
    start = time.perf_counter()
    send(clients)
    while loop.busy:
        advanced, now = loop.step(), time.perf_counter()
        for request in advanced:
            if request.error is not None:
                raise request.error
            is_first = len(request.token_ids) == request.prompt_length + 1
            (firsts if is_first else gaps).append(now - last_heard[request])
            last_heard[request] = now
        send(sum(request.finish_reason is not None for request in advanced))
    speed = (len(firsts) + len(gaps)) / (time.perf_counter() - start)
    return TrafficTiming(clients, scale, speed, Percentiles.of(firsts), Percentiles.of(gaps))


def time_vision(encoder: Encoder, tiles: int) -> VisionTiming:
    """From tiles on the host to their features on the device. The median, after one run to warm up."""
    tiling, count = encoder.config.tiling, tiles
    size = tiling.size
    if tiling.is_native:  # one image, with as many tokens as tiles of the usual 256
        count, size = 1, size * math.isqrt(min(256 * tiles, tiling.max_pixels // size**2))
    pixels = list(torch.randint(256, (count, size, size, 3), dtype=torch.uint8).numpy())
    seconds = statistics.median(time_runs(lambda: encoder.encode(pixels), encoder.device, 1 + _VISION_RUNS)[1:])
    return VisionTiming(tiles, 1e3 * seconds, sum(map(encoder.tokens_of, pixels)) / seconds)


def measure_bandwidth(device: torch.device) -> float:
    """Bytes a second, in the fastest of a few sums over a large tensor."""
    swept = torch.ones(_SWEPT_BYTES[device.type] // 4, device=device)
    return _SWEEPS * swept.nbytes / min(time_runs(lambda: [swept.sum() for _ in range(_SWEEPS)], device, _SWEEPS))


def step_bytes(executor: Executor, batch: int, context: int) -> int:
    """This rank's weights, its cache, and its state both ways. An embedding counts only where it is also the head."""
    plan = executor.plan
    modules = {name: binding.sources[0].split(".")[0] for name, binding in plan.weights.items()}
    unread = "embedding" if {"head", "logits"} & set(modules.values()) else None
    weights = sum(size for name, size in executor.session.weight_bytes.items() if modules[name] != unread)
    whole, windowed = (plan.page_bytes(executor.key, each) // plan.page_size for each in (False, True))
    cache = context * whole + min(context, plan.window) * windowed
    return weights + batch * (cache + 2 * plan.state_bytes(executor.key))


def _require_room(model: LoadedModel, tokens: int) -> None:
    if tokens > model.executor.context:
        raise UsageError(
            f"This timing needs a context of {tokens} tokens, and the model holds {model.executor.context}."
        )


def _request(model: LoadedModel, length: int, max_tokens: int | None, adapter: int = NO_ADAPTER) -> Request:
    prompt = _PROMPTS.choices(range(model.executor.artifact.manifest.dimensions.vocabulary), k=length)
    return Request(prompt, SamplingParams(max_tokens=max_tokens), model.executor.context, (), None, adapter=adapter)
