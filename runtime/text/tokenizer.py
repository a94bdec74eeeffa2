"""The checkpoint's own `tokenizer.json`, loaded as written, and its chat template."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from lmkiln.artifacts.text import TextConfig
from lmkiln.errors import UsageError
from lmkiln.runtime.text.chat import ChatTemplate


class Tokenizer:
    def __init__(self, definition: bytes, config: TextConfig) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"tokenizer.json cannot be read: {error}.") from None
        # Some files keep these from training, where they would cut or pad a prompt without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.config = config

    @functools.cached_property
    def size(self) -> int:
        """One past the largest id."""
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def token_to_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"The text is not valid Unicode at character {error.start}.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], open_reply: bool = True) -> list[int]:
        # The template writes the start token itself, where the model has one.
        return self.encode(self._template.render(messages, open_reply), add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self.config.chat_template is None:
            raise UsageError("This model has no chat template. Give it plain text: `run --raw`, or `generate`.")
        return ChatTemplate(self.config.chat_template, self.config.special_tokens)
