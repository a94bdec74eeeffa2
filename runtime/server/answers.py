"""Runs a request and sends its reply, whichever API it came by."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from lmkiln.runtime.core.prompts import Prompt
from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.server.engine_client import EngineClient, Generation, Piece
from lmkiln.runtime.server.errors import ApiError, json_response
from lmkiln.runtime.server.options import Served
from lmkiln.runtime.server.protocol import GenerationBody, Object
from lmkiln.runtime.server.records import RECORD_KEY, Record, Work

Written = TypeVar("Written")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
# More of either are written on another thread.
_MANY_SCORES = 64
_MANY_TOKENS = 2048


class Answer(ABC):
    """The reply to one request, in its API's form. Making one validates and tokenises, which can take long."""

    def __init__(self, served: Served, body: GenerationBody, prompts: list[Prompt], sampling: SamplingParams) -> None:
        sampling.require_within(served.prompter.vocabulary)
        adapter = body.model if body.model in served.options.adapter_names else None
        self.model_name = adapter or served.options.model_name
        self.prompts = [replace(prompt, adapter=adapter) for prompt in prompts] if adapter else prompts
        self.sampling = sampling
        self.streamed = bool(body.stream)
        self.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self.cached_tokens = 0  # of the prompts
        self.completion_tokens = 0
        self._served = served

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Object:
        """The body of a reply that is not streamed, from one piece for each choice."""

    @abstractmethod
    def events(self, pieces: list[Piece]) -> str:
        """The server-sent events that these pieces add, if any."""

    @abstractmethod
    def last_events(self, error: ApiError | None) -> str:
        """What ends the stream, once every choice has finished or the request has failed."""

    def finish_reason(self, piece: Piece) -> str | None:
        """In Chat Completions' words, once the piece has been written."""
        return piece.finish_reason

    def count(self, piece: Piece) -> None:
        self.completion_tokens += len(piece.token_ids)
        self.cached_tokens += self.cached_tokens_of(piece)

    def cached_tokens_of(self, piece: Piece) -> int:
        """A prompt counts once, however many choices it has."""
        return piece.cached_tokens if piece.is_first and piece.choice % self.sampling.n == 0 else 0


class Answering(Response):
    """A response that runs its request. Nothing is sent before the first token, so an early failure has its status."""

    def __init__(self, answer: Answer, engine: EngineClient, began: float) -> None:
        super().__init__()
        self._answer, self._engine, self._began = answer, engine, began
        self._first_token: float | None = None
        self._last_token: float | None = None
        self._finish_reasons: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        record: Record = scope[RECORD_KEY]
        with self._engine.generating(answer.prompts, answer.sampling) as generation:
            record.work = lambda: self._work(generation)
            await generation.wait()
            self._first_token = time.monotonic()
            if answer.streamed:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                error = await self._stream(generation, send)
                record.failed = error is not None
                await send({"type": "http.response.body", "body": answer.last_events(error).encode()})
            else:
                await generation.wait_for_end()
                await json_response(await self._write(answer.whole, generation))(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> ApiError | None:
        while True:
            is_last = not generation.unfinished
            if events := await self._write(self._answer.events, generation):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            if is_last:
                return None
            try:
                await generation.wait()
            except ApiError as error:
                return error

    async def _write(self, writer: Callable[[list[Piece]], Written], generation: Generation) -> Written:
        """Writes what has come since the last call."""
        pieces, scores, tokens = generation.take(), 0, 0
        if not generation.unfinished:
            self._last_token = time.monotonic()
        for piece in pieces:
            self._answer.count(piece)
            scores += len(piece.scores) + len(piece.prompt_scores)
            tokens += len(piece.token_ids)
        is_long = scores > _MANY_SCORES or tokens > _MANY_TOKENS
        written = await asyncio.to_thread(writer, pieces) if is_long else writer(pieces)
        self._finish_reasons += filter(None, map(self._answer.finish_reason, pieces))
        return written

    def _work(self, generation: Generation) -> Work:
        """It includes the tokens that a client left without reading."""
        answer, unread, first, last = self._answer, generation.unread, self._first_token, self._last_token
        tokens = answer.completion_tokens + sum(len(piece.token_ids) for piece in unread)
        later_tokens = tokens / (len(answer.prompts) * answer.sampling.n) - 1
        return Work(
            answer.prompt_tokens,
            answer.cached_tokens + sum(map(answer.cached_tokens_of, unread)),
            tokens,
            tuple(self._finish_reasons),
            generation.queue_seconds,
            first - self._began if first else None,
            (last - first) / later_tokens if first and last and later_tokens > 0 else None,
        )
