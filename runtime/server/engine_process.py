"""The engine's side of the server: it steps the loop, and between steps takes requests in and sends tokens out."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from lmkiln.errors import Error, UsageError
from lmkiln.runtime.core.request import Request, RequestMaker
from lmkiln.runtime.loader import LoadedModel
from lmkiln.runtime.server.channel import EngineChannel
from lmkiln.runtime.server.ipc import EngineStats, Listening, Refusal, Release, Report, Submit, Token

log = logging.getLogger(__name__)

_IDLE_CHECK = 1.0  # seconds
_MANY_TOKENS = 1 << 16  # of prompts, over all choices; copying and hashing them takes several steps' time


class EngineProcess:
    """Runs the engine loop for the HTTP process."""

    def __init__(
        self, model: LoadedModel, maker: RequestMaker, channel: EngineChannel, on_ready: Callable[[], None]
    ) -> None:
        self._model = model
        self._loop = model.new_loop()
        self._loop.on_token = lambda request: self._tokens.append(self._newest_token(request))
        self._tokens: list[Token] = []  # of the step under way
        self._maker = maker
        self._channel = channel
        self._on_ready = on_ready
        self._slow_maker = ThreadPoolExecutor(1, "requests")  # a grammar can take a second, and the loop must not wait
        self._made: deque[tuple[int, list[Request]]] = deque()  # with their tickets, and not yet in the loop
        self._wanted: set[int] = set()  # tickets
        self._requests: dict[int, list[Request]] = {}  # by ticket
        self._addresses: dict[Request, tuple[int, int]] = {}  # ticket and choice
        self._queued: dict[int, Request] = {}  # by ticket, its first choice until that is admitted
        self._artifact, self._plan = model.executor.artifact.digest[:12], str(model.executor.key)
        self._counts = Counter(prompt_tokens=0, cached_prompt_tokens=0, generated_tokens=0)

    def run(self) -> None:
        """Returns when the HTTP process has gone, and raises if the executor fails."""
        try:
            self._report([], time.monotonic())
            while self._take_orders():
                began = time.monotonic()
                self._report(self._loop.step(), began)
        finally:
            self._slow_maker.shutdown(wait=False, cancel_futures=True)

    def _take_orders(self) -> bool:
        """Says whether to go on. With nothing to run, it waits for an order."""
        if idle := not self._loop.busy:
            self._model.executor.confirm()
        try:
            for order in self._channel.receive(_IDLE_CHECK if idle else 0):
                self._obey(order)
        except EOFError:
            return False
        while self._made:
            self._add(*self._made.popleft())
        return True

    def _obey(self, order: Submit | Release | Listening) -> None:
        match order:
            case Submit():
                self._wanted.add(order.ticket)
                tokens = order.sampling.n * sum(len(prompt.token_ids) for prompt in order.prompts)
                if order.sampling.grammar or order.sampling.bad_words or tokens > _MANY_TOKENS:
                    self._slow_maker.submit(self._make, order).add_done_callback(lambda _: self._channel.wake())
                else:
                    self._make(order)
            case Release():
                self._release(order.ticket)
            case Listening():
                self._on_ready()

    def _make(self, order: Submit) -> None:
        try:
            requests = [request for prompt in order.prompts for request in self._maker.make(prompt, order.sampling)]
        except Exception as error:  # otherwise its client would wait for ever
            self._refuse(order.ticket, error)
        else:
            self._made.append((order.ticket, requests))

    def _add(self, ticket: int, requests: list[Request]) -> None:
        if ticket in self._wanted:
            self._requests[ticket], self._queued[ticket] = requests, requests[0]
            for choice, request in enumerate(requests):
                self._addresses[request] = ticket, choice
            self._loop.add(*requests)

    def _release(self, ticket: int) -> None:
        self._wanted.discard(ticket)
        self._queued.pop(ticket, None)
        for request in self._requests.pop(ticket, []):
            self._loop.cancel(request)
            del self._addresses[request]

    def _refuse(self, ticket: int, error: Exception) -> None:
        users_fault = isinstance(error, UsageError)
        if not users_fault:
            log.error("A request failed: %s", error, exc_info=None if isinstance(error, Error) else error)
        if isinstance(error, Error):
            log.debug("A request was refused.", exc_info=error)
        self._channel.send(Refusal(ticket, str(error), users_fault))

    def _report(self, advanced: list[Request], step_began: float) -> None:
        tokens, self._tokens = self._tokens, []
        for request in advanced:
            if request.error is not None:
                self._refuse(self._addresses[request][0], request.error)
        self._counts["generated_tokens"] += len(tokens)
        admitted = {ticket: step_began for ticket, first in self._queued.items() if first.reused is not None}
        for ticket in admitted:
            del self._queued[ticket]
        self._channel.send(Report(tokens, self._stats(), admitted))

    def _newest_token(self, request: Request) -> Token:
        is_first, cached = len(request.token_ids) == request.prompt_length + 1, request.reused or 0
        if is_first:
            self._counts.update(prompt_tokens=request.prompt_length, cached_prompt_tokens=cached)
        return Token(
            *self._addresses[request],
            request.token_ids[-1],
            request.text.take() if request.text else "",
            request.scores.pop() if request.scores else None,
            request.finish_reason,
            request.text.stop if request.text else None,
            cached,
            request.prompt_scores if is_first else None,
        )

    def _stats(self) -> EngineStats:
        scheduler = self._loop.scheduler
        tiles = {"vision_tiles": self._model.vision.features.tiles_encoded} if self._model.vision else {}
        drafts = {"drafted_tokens": self._loop.drafted_tokens, "accepted_tokens": self._loop.accepted_tokens}
        return EngineStats(
            artifact=self._artifact,
            plan=self._plan,
            cache_tokens=self._model.executor.cache_tokens,
            queued=len(self._queued),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pools={name: (pool.count, pool.count - pool.free) for name, pool in scheduler.pools.items()},
            counts={**self._counts, "preemptions": scheduler.preemptions, **drafts, **tiles},
            seconds=dict(self._loop.seconds),
        )
