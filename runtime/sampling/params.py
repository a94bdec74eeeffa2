"""A request's settings, under the HTTP API's names. The HTTP process checks them too, so no torch is imported here."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from lmkiln.errors import UsageError
from lmkiln.runtime.sampling.grammar import grammar_for

MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 256  # characters
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 4096
_GREEDY_BELOW = 1e-4  # colder than this, sampling is argmax in all but name, and the division could overflow
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_RANGES: dict[str, tuple[type, float, float, str]] = {
    "max_tokens": (numbers.Integral, 1, math.inf, "a positive integer"),
    "min_new_tokens": (numbers.Integral, 0, math.inf, "an integer, 0 or more"),
    "n": (numbers.Integral, 1, MAX_CHOICES, f"an integer from 1 to {MAX_CHOICES}"),
    "temperature": (numbers.Real, 0, 1e6, "a finite number, 0 or more"),
    "top_k": (numbers.Integral, -1, math.inf, "a positive integer, or 0 for no limit"),
    "top_p": (numbers.Real, math.ulp(0), 1, "above 0 and at most 1"),
    "min_p": (numbers.Real, 0, 1, "from 0 to 1"),
    "seed": (numbers.Integral, -math.inf, math.inf, "an integer"),
    "repetition_penalty": (numbers.Real, 0.01, 100, "from 0.01 to 100"),
    "presence_penalty": (numbers.Real, -2, 2, "from -2 to 2"),
    "frequency_penalty": (numbers.Real, -2, 2, "from -2 to 2"),
    "logprobs": (numbers.Integral, 0, MAX_TOP_LOGPROBS, f"an integer from 0 to {MAX_TOP_LOGPROBS}"),
}
_RANGES["top_logprobs"] = _RANGES["logprobs"]


class SamplingKeywords(TypedDict, total=False):
    """None stands for the model's own default."""

    max_tokens: int | None
    min_new_tokens: int | None
    n: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logprobs: bool | int | None
    top_logprobs: int | None
    echo: bool | None
    response_format: Mapping[str, Any] | None


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None  # None: until the context is full
    min_new_tokens: int = 0
    n: int = 1
    temperature: float = 0.0
    top_k: int = 0  # 0 or -1: every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to list beside the chosen one
    echo: bool = False
    grammar: str | None = None  # llguidance's form of `response_format`
    grammar_after: str | None = None  # the answer is free until it has written this
    markers: tuple[str, ...] = ()  # special tokens that stay in the text, for a parser to find

    @classmethod
    def resolve(cls, keywords: Mapping[str, Any], model_defaults: Mapping[str, float]) -> "SamplingParams":
        """Checks what a user gave, and fills in the rest."""
        if unknown := sorted(keywords.keys() - SamplingKeywords.__annotations__.keys()):
            raise UsageError(f"Unknown setting {unknown[0]!r}. Known: {', '.join(SamplingKeywords.__annotations__)}.")
        given = {name: value for name, value in keywords.items() if value is not None}
        if isinstance(given.get("logprobs"), bool) and given.pop("logprobs"):
            given["logprobs"] = 0
        settings = _defaults(model_defaults, sampled=bool(given.keys() & {"top_k", "top_p", "min_p", "seed"})) | given
        for name, value in settings.items():
            if name in _RANGES:
                _require(name, value, *_RANGES[name])
        if alternatives := settings.pop("top_logprobs", 0):
            settings["logprobs"] = alternatives
        for name, read in (("stop", _stops), ("stop_token_ids", _stop_ids), ("logit_bias", _biases)):
            if name in settings:
                settings[name] = read(settings[name])
        grammar = grammar_for(settings.pop("response_format", {"type": "text"}))
        if grammar and (settings.get("min_new_tokens") or settings.get("ignore_eos")):
            raise UsageError("A response_format decides where the answer ends, so drop min_new_tokens and ignore_eos.")
        return cls(**settings, grammar=grammar)

    def choices(self) -> list["SamplingParams"]:
        """One for each of `n`, with draws of its own. The first is the answer that `n=1` gives."""
        seeds = [None if self.seed is None else int(self.seed) + (index << 40) for index in range(self.n)]
        return [dataclasses.replace(self, n=1, seed=seed) for seed in seeds]

    def require_within(self, vocabulary: int) -> None:
        for name in ("logit_bias", "stop_token_ids"):
            if stray := [token for token in getattr(self, name) if not 0 <= token < vocabulary]:
                raise UsageError(f"{name} has the id {stray[0]}, outside the model's vocabulary of {vocabulary}.")

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


def _defaults(model: Mapping[str, float], sampled: bool) -> dict[str, Any]:
    """`sampled`: the user's settings ask for sampling, even of a model that is greedy by default."""
    defaults = {name: model[name] for name in ("temperature", "top_k", "top_p", "min_p", *_PENALTIES) if name in model}
    if "max_new_tokens" in model:
        defaults["max_tokens"] = model["max_new_tokens"]
    if sampled:
        defaults["temperature"] = defaults.get("temperature") or 1.0
    return defaults


def _require(name: str, value: Any, kind: type, low: float, high: float, expected: str) -> None:
    has_kind = isinstance(value, kind) and not isinstance(value, bool)
    if not (has_kind and low <= value <= high):
        raise UsageError(f"{name} must be {expected}, not {value!r:.60}.")


def _stops(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise UsageError(f"stop must be a non-empty string or a list of them, not {given!r:.60}.")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise UsageError(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.")
    return tuple(stops)


def _stop_ids(given: Any) -> tuple[int, ...]:
    is_short_list = isinstance(given, list | tuple) and len(given) <= MAX_STOPS
    if not is_short_list or not all(isinstance(token, numbers.Integral) for token in given):
        raise UsageError(f"stop_token_ids must be a list of at most {MAX_STOPS} token ids, not {given!r:.60}.")
    return tuple(map(int, given))


def _biases(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping) or len(given) > MAX_BIASES:
        raise UsageError(f"logit_bias must map at most {MAX_BIASES} token ids to numbers.")
    for token, bias in given.items():
        if not str(token).isdecimal() or len(str(token)) > 10:  # JSON's keys are strings
            raise UsageError(f"logit_bias is keyed by token ids, not by {token!r:.60}.")
        _require(f"logit_bias[{token}]", bias, numbers.Real, -100, 100, "from -100 to 100")
    return {int(token): float(bias) for token, bias in given.items()}
