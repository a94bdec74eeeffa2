"""The checkpoint's own `tokenizer.json`, loaded as written, and its chat template."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from lmkiln.artifacts.text import TextConfig
from lmkiln.errors import UsageError
from lmkiln.runtime.text.chat_template import ChatTemplate, Messages, plain_messages
from lmkiln.runtime.text.control_tokens import ControlTokens, encode

_CHARACTERS_PER_TOKEN = 32  # real text has about 4, and encoding takes some 100 bytes of memory for each token

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """Encodes text and conversations, and decodes tokens."""

    def __init__(self, definition: bytes, config: TextConfig) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"tokenizer.json cannot be read: {error}.") from error
        # Some files keep these from training, where they would cut or pad a prompt without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.config = config

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.to_json().encode(), self.config)  # a compiled template cannot be pickled

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    @functools.cached_property
    def size(self) -> int:
        """One past the largest id."""
        return int(max(self._tokenizer.get_vocab().values())) + 1

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        return {id_: t.content for id_, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}

    def token_to_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """The token ids of a text. One that is far too long for `limit` tokens is refused without being encoded."""
        self._check(text, limit)
        return encode(self._tokenizer, text, add_special_tokens)

    def encode_chat(
        self,
        messages: Messages,
        open_reply: bool = True,
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The token ids of a conversation.

        Only the template and `Markup` can write control tokens, the start token too.
        """
        template, controls = self.template, self._controls
        try:
            plain, escaped = plain_messages(messages, controls.escape), controls.escape(variables or {})
        except RecursionError as error:
            raise UsageError("The conversation is nested too deeply.") from error
        rendered = template.render(plain, {"add_generation_prompt": open_reply, **escaped})
        self._check(controls.unescape(rendered), limit)
        return controls.encode(rendered)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        alone = self.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in alone:
            piece = str(self._tokenizer.id_to_token(token))
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return self.decode([token, token], skip_special_tokens=False)[len(alone) :].encode()  # with its leading space

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if self.config.chat_template is None:
            raise UsageError(
                "This model has no chat template. Give it plain text (`run --raw`, `generate`, /v1/completions), "
                "or give `serve` a --chat-template."
            )
        return ChatTemplate(self.config.chat_template, self.config.special_tokens)

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._tokenizer)

    def _check(self, text: str, limit: int | None) -> None:
        if limit is not None and len(text) > limit * _CHARACTERS_PER_TOKEN:
            raise UsageError(f"The prompt has {len(text)} characters, but the context holds {limit} tokens.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"The text is not valid Unicode at character {error.start}.") from error
