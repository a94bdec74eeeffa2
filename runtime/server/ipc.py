"""The messages between the engine's process and the HTTP process."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lmkiln.runtime.core.prompts import Prompt
from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.sampling.scores import TokenScore


class Submit(NamedTuple):
    """To the engine. Its choices are numbered prompt by prompt, `sampling.n` for each."""

    ticket: int
    prompts: list[Prompt]
    sampling: SamplingParams


class Release(NamedTuple):
    """To the engine, once for every ticket. Whatever of it still runs is cancelled."""

    ticket: int


class Listening:
    """To the engine: requests are being taken."""


class Token(NamedTuple):
    ticket: int
    choice: int
    token_id: int
    text: str
    score: TokenScore | None
    finish_reason: str | None
    stop: str | None  # the stop string that it completed
    cached_tokens: int
    prompt_scores: list[TokenScore] | None  # with a choice's first token


@dataclass(frozen=True)
class EngineStats:
    artifact: str = ""  # the start of its digest
    plan: str = ""
    cache_tokens: int = 0
    queued: int = 0  # requests of which nothing has run
    running: int = 0  # sequences
    waiting: int = 0
    pools: dict[str, tuple[int, int]] = field(default_factory=dict)  # each one's size and use, as `Scheduler.pools`
    counts: dict[str, int] = field(default_factory=dict)  # since the start, under the names of their metrics
    seconds: dict[str, float] = field(default_factory=dict)  # by phase


class Report(NamedTuple):
    """From the engine, after each step: one message, however many requests there are."""

    tokens: list[Token]
    stats: EngineStats
    admitted: dict[int, float]  # the tickets that first ran in this step, each with `time.monotonic()` at its start


class Refusal(NamedTuple):
    """From the engine: this ticket has failed."""

    ticket: int
    message: str
    users_fault: bool


class Failure(NamedTuple):
    """From the engine: it can run nothing more."""

    message: str


class Drain(NamedTuple):
    """From the engine: take no more requests, and exit when those in hand have ended, or have had this long."""

    seconds: float
