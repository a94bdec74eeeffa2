"""A request: one prompt, its sampling parameters and the tokens generated so far."""

import contextlib
import functools
import hashlib
import random
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lmkiln.artifacts.plans import NO_ADAPTER
from lmkiln.errors import Error, UsageError
from lmkiln.runtime.core.detokenizer import Detokenizer
from lmkiln.runtime.core.prompts import Prompt, Prompter
from lmkiln.runtime.core.scheduler import SequenceState
from lmkiln.runtime.multimodal.inputs import PlacedImage, grids_of
from lmkiln.runtime.sampling.base import Row
from lmkiln.runtime.sampling.grammar import GrammarCompiler, GrammarMatcher
from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.sampling.penalties import Penalties
from lmkiln.runtime.sampling.scores import TokenScore


class Request(SequenceState):
    """One sequence to generate: the scheduler's state, with its tokens, text and sampling state."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: SamplingParams,
        context: int,
        end_ids: Collection[int],
        text: Detokenizer | None,
        matcher: GrammarMatcher | None = None,
        images: Sequence[PlacedImage] = (),
        page_size: int | None = None,  # given, it shares pages with other requests
        bad_words: Sequence[Sequence[int]] = (),
        adapter: int = NO_ADAPTER,  # its slot
    ) -> None:
        super().__init__(length=len(prompt), max_length=min(context, len(prompt) + (sampling.max_tokens or context)))
        self.token_ids = list(prompt)  # grows as sampled tokens reach the host
        self.prompt_length = len(prompt)
        self.images, self.grids = images, grids_of(images)
        self.sampling = sampling
        self.adapter = adapter
        self.drafted_tokens = self.accepted_tokens = 0
        self._random = random.Random(None if sampling.seed is None else int(sampling.seed) % 2**64)
        self._draws: list[float] = []  # for its next tokens in turn, however often each position is sampled
        self.text = text
        self.matcher = matcher
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []  # from its second token on
        self.scoring = sampling.echo and sampling.logprobs is not None
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Error | None = None
        self._end_ids = {*(() if sampling.ignore_eos else end_ids), *sampling.stop_token_ids}
        adjusted = sampling.penalised or sampling.logit_bias or sampling.min_new_tokens or bad_words
        self.penalties = Penalties(sampling, prompt, self._end_ids, bad_words) if adjusted else None
        self._page_size = page_size
        if page_size:
            for end in range(page_size, len(prompt) + 1, page_size):
                self._name_page(end - page_size, end)

    @property
    def samples_ahead(self) -> bool:
        """Whether the way that it chooses a token is known before the tokens in front of that are."""
        return self.penalties is None and self.matcher is None

    def next_row(self, ahead: int = 0) -> Row:
        """How to choose its next token, or the one that far beyond."""
        if self.slot is None:  # it ended while the step ran, and the token will be dropped
            return Row(self.sampling, 0.0)
        while len(self._draws) <= ahead:
            self._draws.append(self._random.random())
        mask = self.matcher.mask() if self.matcher else None
        return Row(self.sampling, self._draws[ahead], self.penalties, self.slot, mask)

    def accept(self, token: int) -> None:
        self.token_ids.append(token)
        del self._draws[:1]
        length, is_end = len(self.token_ids), token in self._end_ids
        if self._page_size and length % self._page_size == 0:
            self._name_page(length - self._page_size, length)
        if self.penalties is not None:
            self.penalties.count(token)
        ended = is_end if self.matcher is None else self.matcher.completed_by(token, is_end)
        full = length == self.max_length
        if self.text is not None:
            may_stop = length - self.prompt_length >= self.sampling.min_new_tokens
            self.text.push([] if is_end else [token], last=ended or full, may_stop=may_stop)
            ended = ended or self.text.stopped
        if ended or full:
            self.finish_reason = "stop" if ended else "length"

    def _name_page(self, start: int, end: int) -> None:
        """A page's prefix-cache key. The hash is cryptographic and chained, so equal keys mean equal prefixes."""
        before = self.page_keys[-1] if self.page_keys else self.adapter.to_bytes(32, signed=True)
        key = hashlib.blake2b(before, digest_size=32)
        key.update(array("i", self.token_ids[start:end]))
        for image in self.images:  # the ids of an image's tokens say nothing of its content
            if image.start < end and start < image.end:
                key.update(image.digest)
        self.page_keys.append(key.digest())


@dataclass(frozen=True)
class RequestMaker:
    """Gives requests what they need of one model. Any thread may call it."""

    prompter: Prompter
    end_ids: tuple[int, ...]
    page_size: int | None  # None turns prefix caching off
    adapters: tuple[str, ...] = ()  # their names, by slot

    def make(self, prompt: Prompt, sampling: SamplingParams) -> list[Request]:
        """The requests for one prompt: one for each of `sampling.n`."""
        ids, prompter = prompt.token_ids, self.prompter
        sampling.require_within(prompter.vocabulary)
        ends = [token for token in self.end_ids if token < prompter.vocabulary]
        matcher = self._grammars.start(sampling.grammar) if sampling.grammar else None
        bad_words = self._spellings(sampling.bad_words) if sampling.bad_words else ()
        requests, adapter = [], self.slot_of(prompt.adapter)
        for choice in sampling.choices():
            has_text = prompter.tokenizer is not None or choice.stop
            text = (
                Detokenizer(prompter.require_tokenizer(), ids if prompt.continued else [], choice) if has_text else None
            )
            own_matcher = matcher.copy() if matcher else None
            requests.append(
                Request(
                    ids,
                    choice,
                    prompter.context,
                    ends,
                    text,
                    own_matcher,
                    prompt.images,
                    self.page_size,
                    bad_words,
                    adapter,
                )
            )
        return requests

    def slot_of(self, adapter: str | None) -> int:
        if adapter is None:
            return NO_ADAPTER
        if adapter not in self.adapters:
            known = f"It has: {', '.join(self.adapters)}." if self.adapters else "Name some in `load`'s `adapters`."
            raise UsageError(f"This model has no adapter {adapter!r:.60}. {known}")
        return self.adapters.index(adapter)

    def _spellings(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's tokens, at the start of a text and after a space."""
        tokenizer = self.prompter.require_tokenizer()
        forms = {form for word in words for form in (word, word.lstrip(), f" {word.lstrip()}") if form.strip()}
        spelled = (tokenizer.encode(form, add_special_tokens=False) for form in {*words, *forms})
        return [ids for ids in spelled if ids and max(ids) < self.prompter.vocabulary]

    def warm_up(self) -> None:
        """Does now what would otherwise hold up the loop at the first `response_format`."""
        with contextlib.suppress(UsageError):  # that request will hear of it
            _ = self._grammars

    @functools.cached_property
    def _grammars(self) -> GrammarCompiler:
        if not self.end_ids:
            raise UsageError("This model names no end token, which response_format needs.")
        return GrammarCompiler(self.prompter.require_tokenizer(), self.prompter.vocabulary, self.end_ids)
