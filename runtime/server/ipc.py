"""The messages between the engine's process and the HTTP process, and the channel that carries them."""

import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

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
    cached_tokens: int
    prompt_scores: list[TokenScore] | None  # with a choice's first token


@dataclass(frozen=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    pages: int = 0
    pages_used: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # since the start, under the names of their metrics
    seconds: dict[str, float] = field(default_factory=dict)  # by phase


class Report(NamedTuple):
    """From the engine, after each step: one message, however many requests there are."""

    tokens: list[Token]
    stats: EngineStats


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


class Channel:
    """Threads do the reading and the writing, so that no caller waits for the other process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def start(self, receive: Callable[[Any], object]) -> None:
        """`receive` is given each message, and None when the other process has gone."""
        threading.Thread(target=self._read, args=[receive], name="link reader", daemon=True).start()
        threading.Thread(target=self._write, name="link writer", daemon=True).start()

    def send(self, message: Any) -> None:
        """Safe in a signal handler too."""
        self._outbox.put(message)

    def _read(self, receive: Callable[[Any], object]) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    receive(self._connection.recv())
        finally:
            receive(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports it
            while True:
                self._connection.send(self._outbox.get())
