"""Replies that are a list of choices, as chat's and completions' are. A choice is written alike, streamed or not."""

import time
import uuid
from abc import abstractmethod

from lmkiln.runtime.core.prompts import Prompt
from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.server.answers import Answer
from lmkiln.runtime.server.engine_client import Piece
from lmkiln.runtime.server.errors import ApiError, to_json
from lmkiln.runtime.server.options import Served
from lmkiln.runtime.server.protocol import ChoicesBody, Object, StreamOptions
from lmkiln.runtime.text.tokenizer import Tokenizer


class ChoicesAnswer(Answer):
    """OpenAI's envelope around the choices."""

    def __init__(
        self, served: Served, body: ChoicesBody, prompts: list[Prompt], sampling: SamplingParams, prefix: str, kind: str
    ) -> None:
        super().__init__(served, body, prompts, sampling)
        if sampling.logprobs is not None:
            served.prompter.require_tokenizer()
        options = body.stream_options or StreamOptions()
        self._ends_with_usage = options.include_usage
        self._always_has_usage = options.include_usage and options.continuous_usage_stats
        self._returns_ids = bool(body.return_token_ids)
        name, now = self.model_name, int(time.time())
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": now, "model": name}
        self._event_start = f'data: {to_json(self._head)[:-1]},"choices":['  # the same for every token

    @abstractmethod
    def choice(self, piece: Piece) -> Object | None:
        """None if there is nothing to send yet."""

    def whole(self, pieces: list[Piece]) -> Object:
        return {**self._head, "choices": [self.choice(piece) for piece in pieces], "usage": self.usage()}

    def events(self, pieces: list[Piece]) -> str:
        events, usage = "", to_json(self.usage()) if self._always_has_usage else "null"
        for piece in pieces:
            if choice := self.choice(piece):
                events += f'{self._event_start}{to_json(choice)}],"usage":{usage}}}\n\n'
        return events

    def last_events(self, error: ApiError | None) -> str:
        if error is None and not self._ends_with_usage:
            return "data: [DONE]\n\n"
        last = error.openai_body() if error else self.whole([])
        return f"data: {to_json(last)}\n\ndata: [DONE]\n\n"

    def usage(self) -> Object:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._served.prompter.require_tokenizer()


def token_name(content: bytes) -> str:
    """OpenAI's spelling of a token, which may be part of a character."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
