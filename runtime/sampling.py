"""Sampling settings, and the choice of each row's next token on the logits' own device."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from lmkiln.errors import UsageError

_GREEDY_BELOW = 1e-4  # colder than this, sampling is argmax in all but name, and the division could overflow


class SamplingKeywords(TypedDict, total=False):
    """None stands for the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None  # None: until the context is full
    temperature: float = 0.0
    top_k: int = 0  # 0 or -1: every token
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        def require(name: str, kind: type, low: float, high: float, expected: str) -> None:
            value: Any = getattr(self, name)
            has_kind = isinstance(value, kind) and not isinstance(value, bool)
            if value is not None and not (has_kind and low <= value <= high):
                raise UsageError(f"{name} must be {expected}, not {value!r}.")

        require("max_tokens", numbers.Integral, 1, math.inf, "a positive integer")
        require("temperature", numbers.Real, 0, 1e6, "a finite number, 0 or more")
        require("top_k", numbers.Integral, -1, math.inf, "a positive integer, or 0 for no limit")
        require("top_p", numbers.Real, math.ulp(0), 1, "above 0 and at most 1")
        require("seed", numbers.Integral, -math.inf, math.inf, "an integer")
        if not isinstance(self.stop, tuple) or not all(isinstance(text, str) and text for text in self.stop):
            raise UsageError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")

    @classmethod
    def resolve(cls, keywords: Mapping[str, Any], model_defaults: Mapping[str, float]) -> "Sampling":
        if unknown := sorted(keywords.keys() - SamplingKeywords.__annotations__.keys()):
            raise UsageError(f"Unknown setting {unknown[0]!r}. Known: {', '.join(SamplingKeywords.__annotations__)}.")
        given = {name: value for name, value in keywords.items() if value is not None}
        if isinstance(stop := given.get("stop"), str | list):
            given["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        defaults: dict[str, Any] = {"max_tokens": model_defaults.get("max_new_tokens")}
        defaults |= {name: model_defaults[name] for name in ("temperature", "top_k", "top_p") if name in model_defaults}
        if given.keys() & {
            "top_k",
            "top_p",
            "seed",
        }:  # these ask for sampling, even of a model that is greedy by default
            defaults["temperature"] = defaults.get("temperature") or 1.0
        return cls(**(defaults | given))

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1


def sample(logits: Tensor, settings: Sequence[Sampling], draws: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its largest logit, which shows NaN and overflow. Nothing here waits for the device.

    `draws` are uniform in [0, 1). A token depends on its own row and draw alone, never on the rest of the batch.
    """
    peaks, tokens = logits.max(-1)
    rows = [row for row, setting in enumerate(settings) if not setting.greedy]
    if not rows:
        return tokens, peaks

    vocabulary = logits.shape[1]
    chosen = [settings[row] for row in rows]
    top_ks = [min(setting.top_k, vocabulary) if setting.top_k > 0 else vocabulary for setting in chosen]
    indices, top_k = upload([rows, top_ks], torch.int64, logits.device)
    columns = [[s.temperature for s in chosen], [s.top_p for s in chosen], [draws[row] for row in rows]]
    temperature, top_p, draw = upload(columns, torch.float32, logits.device)[..., None]

    weights = ((logits[indices].float() - peaks[indices, None]) / temperature).exp()
    if limited := [k for k, setting in zip(top_ks, chosen, strict=True) if k < vocabulary or setting.top_p < 1]:
        weights *= weights >= _least_kept(weights, max(limited), top_k[:, None], top_p)
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    target = draw.clamp(max=1 - 2**-24) * cumulative[:, -1:]
    picked = torch.searchsorted(cumulative, target, right=True)[:, 0].clamp(max=vocabulary - 1)
    return tokens.index_copy(0, indices, picked), peaks


def _least_kept(weights: Tensor, depth: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight that passes top-k and then top-p. Ties with it pass too."""
    ranked = weights.topk(depth).values
    ranked *= torch.arange(depth, device=weights.device) < top_k
    cumulative = ranked.cumsum(-1)
    last = (cumulative < top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
    last = torch.where(top_p < 1, last, top_k - 1).clamp(max=depth - 1)
    return ranked.gather(1, last) * ((top_k < weights.shape[1]) | (top_p < 1))


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From pinned memory, since a pageable copy would wait for the step that is running."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)
