"""`/metrics`."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from lmkiln.runtime.server.ipc import EngineStats
from lmkiln.runtime.server.options import ServerOptions
from lmkiln.runtime.server.records import OUTCOMES, Summary

_BUCKETS = tuple(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5))  # seconds
_FINISH_REASONS = ("stop", "length", "tool_calls")
_TOKEN_KINDS = ("prompt", "cached", "completion")

Engines = Callable[[], Mapping[str, EngineStats]]  # by replica. A single server's one engine has the name ""


class Metrics(Collector):
    """The server's Prometheus metrics. A released series never gains a label, so only later ones have `model`."""

    def __init__(self, options: ServerOptions, engines: Engines) -> None:
        self._options, self._engines = options, engines
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        model = options.model_name

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"lmkiln_{name}_seconds", meaning, labels, buckets=_BUCKETS, registry=registry)

        def counters(name: str, meaning: str, label: str, values: tuple[str, ...]) -> dict[str, Counter]:
            """Each starts at zero, or `rate` would miss its first event."""
            family = Counter(f"lmkiln_{name}", meaning, ["model", label], registry=registry)
            return {value: family.labels(model, value) for value in values}

        self.open_requests = Gauge("lmkiln_open_requests", "HTTP requests, running or waiting.", registry=registry)
        self.awaiting_turn = 0  # requests
        queued = Gauge("lmkiln_queued_requests", "Requests that have yet to start.", ["model"], registry=registry)
        queued.labels(model).set_function(lambda: self.awaiting_turn + sum(e.queued for e in engines().values()))
        self._responses = Counter("lmkiln_responses", "Responses of the API's routes.", ["status"], registry=registry)
        self._outcomes = counters("requests", "Requests that have ended.", "outcome", OUTCOMES)
        self._finishes = counters("finished_choices", "Answers that have ended.", "finish_reason", _FINISH_REASONS)
        self._tokens = counters("request_tokens", "Tokens of requests that have ended.", "kind", _TOKEN_KINDS)
        self._queue = histogram("queue_time", "Until a request started or was abandoned.", "model").labels(model)
        self._first_token = histogram("time_to_first_token", "From a request's arrival until its first token.")
        self._per_token = histogram("time_per_output_token", "Each finished request's mean, after its first token.")
        self._duration = histogram("request_duration", "From a request's arrival until its last token.")

    def count(self, request: Summary) -> None:
        self._outcomes[request.outcome].inc()
        if request.status is not None:
            self._responses.labels(request.status).inc()
        if request.queue_seconds is not None and (request.work or request.outcome == "abandoned"):
            self._queue.observe(request.queue_seconds)
        if (work := request.work) is None:
            return
        for reason in work.finish_reasons:
            self._finishes[reason].inc()
        for kind, counter in self._tokens.items():
            counter.inc(getattr(work, f"{kind}_tokens"))
        if request.first_token_seconds is not None:
            self._first_token.observe(request.first_token_seconds)
        if work.seconds_per_token is not None:
            self._per_token.observe(work.seconds_per_token)
        if request.outcome == "completed":
            self._duration.observe(request.seconds)

    def collect(self) -> Iterator[Metric]:
        """Each engine's figures, as of its last step."""
        families: dict[str, Metric] = {}
        for replica, stats in self._engines().items():
            for kind, name, meaning, value, labels in self._samples(stats):
                family = families.setdefault(name, Metric(f"lmkiln_{name}", meaning, kind))
                where = {"replica": replica} if replica else {}
                family.add_sample(family.name + ("_total" if kind == "counter" else ""), labels | where, value)
        return iter(families.values())

    def _samples(self, stats: EngineStats) -> Iterator[tuple[str, str, str, float, dict[str, str]]]:
        model = {"model": self._options.model_name}
        build = {**model, "version": self._options.version, "artifact": stats.artifact, "plan": stats.plan}
        yield "gauge", "build_info", "What is being served, in its labels.", 1, build
        yield "gauge", "sequences_running", "Sequences that hold pages.", stats.running, {}
        yield "gauge", "sequences_waiting", "Sequences that wait for room.", stats.waiting, {}
        for name, (size, used) in stats.pools.items():
            yield "gauge", name, f"{name.replace('_', ' ').capitalize()} in all.", size, {}
            yield "gauge", f"{name}_used", "Those that sequences hold.", used, {}
        yield "gauge", "cache_tokens", "Tokens that the KV cache can hold.", stats.cache_tokens, model
        for name, count in stats.counts.items():
            yield "counter", name, f"{name.replace('_', ' ').capitalize()}.", count, {}
        for phase, spent in stats.seconds.items():
            yield "counter", "step_seconds", "The engine's time in each phase.", spent, {"phase": phase}
