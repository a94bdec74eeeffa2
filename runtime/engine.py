"""The loaded model, as programs see it."""

import asyncio
import contextlib
import numbers
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import numpy.typing as npt
import torch

from lmkiln.artifacts.plans import pages_for
from lmkiln.errors import Error, UsageError
from lmkiln.runtime.core.chat import ChatOptions, prepare_chat
from lmkiln.runtime.core.loop import Loop
from lmkiln.runtime.core.prompts import Prompter
from lmkiln.runtime.core.request import Request, RequestMaker
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.loader import LoadedModel
from lmkiln.runtime.sampling.params import SamplingKeywords, SamplingParams
from lmkiln.runtime.sampling.scores import TokenScore
from lmkiln.runtime.shared_loop import SharedLoop
from lmkiln.runtime.text.answer_parser import AnswerFormat, whole_message
from lmkiln.runtime.text.chat_template import Messages

AnyPrompt = str | Sequence[int] | Messages


class Keywords(SamplingKeywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    adapter: str | None


_CHAT_KEYWORDS = [
    name for name in Keywords.__annotations__ if name not in (*SamplingKeywords.__annotations__, "adapter")
]


@dataclass(frozen=True)
class Completion:
    text: str  # without the end token or the stop string
    token_ids: list[int]  # all that were generated, an end token included
    prompt_token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    logprobs: list[TokenScore] = field(default_factory=list)
    prompt_logprobs: list[TokenScore] = field(default_factory=list)  # from its second token on
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, found in the prefix cache
    message: dict[str, Any] | None = field(default=None, compare=False)  # a chat's `text`, in OpenAI's fields
    drafted_tokens: int = field(default=0, compare=False)  # that speculation guessed
    accepted_tokens: int = field(default=0, compare=False)  # of those, which were right


class _Job(NamedTuple):
    request: Request
    answer: AnswerFormat | None  # for a chat
    prompt: int | None = None  # its place among `generate`'s


class _Parts(NamedTuple):
    model: LoadedModel
    maker: RequestMaker


def request_maker(model: LoadedModel, prefix_caching: bool) -> RequestMaker:
    executor = model.executor
    vocabulary = executor.artifact.manifest.dimensions.vocabulary
    prompter = Prompter(model.tokenizer, executor.context, vocabulary, model.vision.prompter if model.vision else None)
    page_size = executor.plan.page_size if prefix_caching else None
    return RequestMaker(prompter, model.text.end_ids, page_size, model.adapters)


class Engine:
    """A loaded model, made by `lmkiln.load`. Threads and tasks may share it, and are batched together."""

    def __init__(self, model: LoadedModel, prefix_caching: bool = True) -> None:
        self._open: _Parts | None = _Parts(model, request_maker(model, prefix_caching))
        self._device = model.executor.device
        self._shared = SharedLoop(model.new_loop(), self._device)

    def generate(
        self,
        prompts: Sequence[AnyPrompt],
        *,
        per_prompt: Sequence[Keywords | None] | None = None,
        **settings: Unpack[Keywords],
    ) -> list[Completion]:
        """`n` completions for each prompt in turn, be it text, token ids or a conversation.

        `per_prompt` has a dict of keywords for each prompt, which replace the shared ones.
        """
        return self._complete(self._jobs_of_each(prompts, per_prompt, settings))

    def chat(self, messages: Messages, **settings: Unpack[Keywords]) -> Completion:
        """Answers a conversation in OpenAI's message format."""
        return self._complete([self._only_job(messages, True, settings)])[0]

    def stream(self, prompt: AnyPrompt, **settings: Unpack[Keywords]) -> Iterator[str]:
        """The text of a continuation or of an answer, piece by piece. Closing the iterator cancels the request."""
        self._prompter.require_tokenizer()
        return self._pieces(self._only_job(prompt, _is_chat(prompt), settings).request)

    async def agenerate(
        self,
        prompts: Sequence[AnyPrompt],
        *,
        per_prompt: Sequence[Keywords | None] | None = None,
        **settings: Unpack[Keywords],
    ) -> list[Completion]:
        """`generate`, for asyncio. Here and in the next two, cancelling the task cancels its requests."""
        return await self._acomplete(await asyncio.to_thread(self._jobs_of_each, prompts, per_prompt, settings))

    async def achat(self, messages: Messages, **settings: Unpack[Keywords]) -> Completion:
        """`chat`, for asyncio."""
        return (await self._acomplete([await asyncio.to_thread(self._only_job, messages, True, settings)]))[0]

    async def astream(self, prompt: AnyPrompt, **settings: Unpack[Keywords]) -> AsyncGenerator[str, None]:
        """`stream`, for asyncio."""
        self._prompter.require_tokenizer()
        request = (await asyncio.to_thread(self._only_job, prompt, _is_chat(prompt), settings)).request
        if echo := self._echo(request):
            yield echo
        async with contextlib.aclosing(self._shared.run_async([request], streams=True)) as pieces:
            async for piece in pieces:
                yield piece
        _require_answered(request)

    def logits(
        self, token_ids: Sequence[int], prefill: int | None = None, *, adapter: str | None = None
    ) -> npt.NDArray[np.float32]:
        """[tokens, vocabulary]. The first `prefill` tokens (by default, all) are prefilled, the rest decoded singly."""
        ids, slot = self._prompter.checked_ids(token_ids, room=0), self._parts.maker.slot_of(adapter)
        prefill = len(ids) if prefill is None else prefill
        if not isinstance(prefill, numbers.Integral) or prefill < 0:
            raise UsageError(f"prefill must be a number of tokens, not {prefill!r}.")
        prefill = min(prefill, len(ids))
        with self._shared.turn():
            executor, allocator = self._model.executor, self._loop.scheduler.pages
            needed = pages_for(len(ids), executor.plan.page_size)
            while allocator.free < needed:
                self._loop.step()
            pages = allocator.take(needed)
            try:
                starts = [*range(0, prefill, executor.plan.max_tokens), *range(prefill, len(ids))]
                spans = zip(starts, [*starts[1:], len(ids)], strict=True)
                steps = ([SeqSlice(ids[start:end], start, pages, end - start, adapter=slot)] for start, end in spans)
                logits = torch.cat([executor.forward(Batch(step)).float().cpu() for step in steps])
                executor.confirm()
                return logits.numpy()
            finally:
                allocator.release(pages)

    def close(self) -> None:
        """Frees the weights and the cache. In a forked child it does nothing, since they are the parent's."""
        if self._shared.is_forked:
            return
        with self._shared.turn():
            if self._open is None:
                return
            self._model.close()
            self._shared.close()
            self._open = None
            if self._device.type == "cuda":
                torch.cuda.synchronize()
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _parts(self) -> _Parts:
        parts = self._open
        self._shared.require_open()
        assert parts is not None
        return parts

    @property
    def _model(self) -> LoadedModel:
        return self._parts.model

    @property
    def _loop(self) -> Loop:
        return self._shared.loop

    @property
    def _prompter(self) -> Prompter:
        return self._parts.maker.prompter

    def _jobs_of_each(self, prompts: Any, per_prompt: Any, shared: Mapping[str, Any]) -> list[_Job]:
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise UsageError("generate takes a list of prompts. Write generate([prompt]) for one.")
        prompts = list(prompts)
        per_prompt = [None] * len(prompts) if per_prompt is None else per_prompt
        if isinstance(per_prompt, str) or not isinstance(per_prompt, Sequence):
            raise UsageError(f"per_prompt must be a list, with a dict for each prompt, not {per_prompt!r:.60}.")
        if len(per_prompt) != len(prompts):
            raise UsageError(f"There are {len(prompts)} prompts, but per_prompt has {len(per_prompt)} items.")
        self._read_settings(shared)  # a fault in these is no prompt's

        jobs = []
        for index, (prompt, own) in enumerate(zip(prompts, per_prompt, strict=True)):
            with _naming_prompt(index):
                if not isinstance(own, Mapping | None):
                    raise UsageError(f"Its item of per_prompt must be a dict or None, not {own!r:.60}.")
                made = self._jobs(prompt, _is_chat(prompt), {**shared, **(own or {})})
            jobs += [job._replace(prompt=index) for job in made]
        return jobs

    def _only_job(self, given: Any, is_chat: bool, keywords: Mapping[str, Any]) -> _Job:
        job, *others = self._jobs(given, is_chat, keywords)
        if others:
            raise UsageError("chat and stream give one answer. For n of them, write generate([messages], n=...).")
        return job

    def _read_settings(self, keywords: Mapping[str, Any]) -> tuple[SamplingParams, dict[str, Any]]:
        """The sampling, and those of a chat's options that were given."""
        settings = dict(keywords)
        self._parts.maker.slot_of(settings.pop("adapter", None))
        options = {
            name: value for name in _CHAT_KEYWORDS if (value := settings.pop(name, None)) not in (None, (), [], {})
        }
        return SamplingParams.resolve(settings, self._model.text.generation), options

    def _jobs(self, given: Any, is_chat: bool, keywords: Mapping[str, Any]) -> list[_Job]:
        (sampling, options), maker = self._read_settings(keywords), self._parts.maker
        if not is_chat:
            if options:
                raise UsageError(f"{' and '.join(options)} can only go with messages: they need a conversation.")
            prompt = replace(maker.prompter.continuation(given), adapter=keywords.get("adapter"))
            return [_Job(request, None) for request in maker.make(prompt, sampling)]
        # `text` keeps any thinking, so an answer that is held to a format may not begin with some.
        chosen = ChatOptions(**options, splits_reasoning=sampling.grammar is None, needs_calls_read=False)
        chat = prepare_chat(maker.prompter, [] if isinstance(given, str) else given, chosen, sampling)
        prompt = replace(chat.prompt, adapter=keywords.get("adapter"))
        return [_Job(request, chat.answer) for request in maker.make(prompt, chat.sampling)]

    def _complete(self, jobs: list[_Job]) -> list[Completion]:
        for _ in self._shared.run([job.request for job in jobs]):
            pass
        return [self._completion(job) for job in jobs]

    async def _acomplete(self, jobs: list[_Job]) -> list[Completion]:
        async for _ in self._shared.run_async([job.request for job in jobs]):
            pass
        return [self._completion(job) for job in jobs]

    def _completion(self, job: _Job) -> Completion:
        request, answer, prompt = job
        with _naming_prompt(prompt):
            _require_answered(request)
        text = request.text.take() if request.text else ""
        return Completion(
            text=self._echo(request) + text if request.text else "",
            token_ids=request.token_ids[request.prompt_length :],
            prompt_token_ids=request.token_ids[: request.prompt_length],
            finish_reason=str(request.finish_reason),
            logprobs=request.scores,
            prompt_logprobs=request.prompt_scores,
            cached_tokens=request.reused or 0,
            message=whole_message(answer, text) if answer else None,
            drafted_tokens=request.drafted_tokens,
            accepted_tokens=request.accepted_tokens,
        )

    def _pieces(self, request: Request) -> Iterator[str]:
        if echo := self._echo(request):
            yield echo
        yield from self._shared.run([request], streams=True)
        _require_answered(request)

    def _echo(self, request: Request) -> str:
        prompt = request.token_ids[: request.prompt_length] if request.sampling.echo else []
        return self._prompter.require_tokenizer().decode(prompt, request.sampling.skip_special_tokens)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _require_answered(request: Request) -> None:
    if request.error is not None:
        raise request.error
    if request.finish_reason == "cancelled":
        raise Error("The request was cancelled, because a step that it shared with another one failed.")


@contextlib.contextmanager
def _naming_prompt(index: int | None) -> Iterator[None]:
    """Puts a prompt's place before the message of an error, which keeps its type and its cause."""
    try:
        yield
    except Error as error:
        if index is not None:
            error.args = (f"prompts[{index}]: {error}",)
        raise
