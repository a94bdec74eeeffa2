"""The checkpoint's own `tokenizer.json`, loaded as written, and its chat template."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from lmkiln.artifacts.text import TextConfig
from lmkiln.errors import PromptTooLongError, UsageError
from lmkiln.runtime.text.chat_template import ChatTemplate, Markup, Messages, plain_messages
from lmkiln.runtime.text.control_tokens import ControlTokens, encode
from lmkiln.runtime.text.history import FittedTemplate, Message, Tools
from lmkiln.runtime.text.template_probes import fit

_CHARACTERS_PER_TOKEN = 32  # real text has about 4, and encoding takes some 100 bytes of memory for each token
_LIKELY_TOO_LONG = 5  # characters for each token of the limit, beyond which a text is first counted in pieces
_PIECE = 1 << 16  # characters
_SEAM = 16  # tokens, at most, that cutting a text adds
_CUT = secrets.token_hex(16)  # marks the end of a message that is to be continued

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
        self._templates: dict[tuple[str, str | None], FittedTemplate] = {}  # by source and tool parser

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

    def vocabulary(self) -> dict[str, int]:
        """Every token's id, but for the added ones, of which one family's models may have more or fewer."""
        vocabulary: dict[str, int] = self._tokenizer.get_vocab(with_added_tokens=False)
        return vocabulary

    def token_to_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def added_token_id(self, token: str) -> int | None:
        return self._added_ids.get(token)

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
        *,
        tools: Tools = (),
        tool_parser: str | None = None,
        continues: bool = False,
    ) -> list[int]:
        """The token ids of a conversation. With `continues`, they end within its last message.

        Only the template and `Markup` can write control tokens, the start token too.
        """
        fitted, controls = self.template_for(messages, tools, tool_parser), self._controls
        if limit is not None:  # escaping can make a text ten times as long, so this comes first
            _check_chat_size(messages, [tools, variables], limit, controls)
        try:
            plain = plain_messages(messages, controls.escape)
            escaped_tools, escaped = controls.escape([tools, variables or {}])
            if continues:
                _mark_end(plain[-1])
            rendered = fitted.render(plain, escaped_tools, {"add_generation_prompt": open_reply, **escaped})
        except RecursionError as error:
            raise UsageError("The conversation is nested too deeply.") from error
        except TypeError as error:
            raise UsageError(f"The conversation is not JSON: {error}.") from error
        rendered = _cut_at_mark(rendered) if continues else rendered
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

    def template_for(self, messages: Any, tools: Tools, tool_parser: str | None = None) -> FittedTemplate:
        """As in transformers, the template named tool_use takes a chat with tools; and here, one with calls too."""
        source = self.config.chat_template
        if (named := self.config.named_templates.get("tool_use")) and (tools or source is None or _has_calls(messages)):
            source = named
        if source is None:
            raise UsageError(
                "This model has no chat template. Give it plain text (`run --raw`, `generate`, /v1/completions), "
                "or give `serve` a --chat-template."
            )
        if (key := (source, tool_parser)) not in self._templates:
            template = ChatTemplate(source, self.config.special_tokens)
            self._templates[key] = fit(template, self._added_ids.__contains__, tool_parser)
        return self._templates[key]

    @functools.cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._tokenizer.get_added_tokens_decoder().items()}

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._tokenizer)

    def _check(self, text: str, limit: int | None) -> None:
        if limit is not None and len(text) > limit * _CHARACTERS_PER_TOKEN:
            raise _too_long(len(text), "characters", len(text) // _CHARACTERS_PER_TOKEN, limit)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"The text is not valid Unicode at character {error.start}.") from error
        if limit is not None and len(text) > max(limit * _LIKELY_TOO_LONG, _PIECE):
            tokens = 0
            for start in range(0, len(text), _PIECE):
                tokens += len(encode(self._tokenizer, text[start : start + _PIECE], add_special_tokens=False)) - _SEAM
                if tokens > limit:
                    raise _too_long(tokens, "tokens", tokens, limit)


def _check_chat_size(messages: Any, others: list[Any], limit: int, controls: ControlTokens) -> None:
    """Refuses a chat that is far too long. It copies no text, and stops counting once it knows."""
    if isinstance(messages, list | tuple) and len(messages) > limit:
        raise _too_long(len(messages), "messages", len(messages), limit)
    characters, spelled, pending = 0, 0, [messages, others]
    while pending:
        value = pending.pop()
        characters += len(value) if isinstance(value, str) else len(value.text) if isinstance(value, Markup) else 1
        if characters > limit * _CHARACTERS_PER_TOKEN:
            raise _too_long(characters, "characters", characters // _CHARACTERS_PER_TOKEN, limit)
        if isinstance(value, str):
            spelled += controls.count(value, most=limit + 1)  # as text, each takes a token or more
            if spelled > limit:
                raise _too_long(spelled, "tokens", spelled, limit)
        elif isinstance(value, Mapping):
            pending += [part for item in value.items() if item[1] is not None for part in item]
        elif isinstance(value, list | tuple):
            pending += value


def _too_long(count: int, unit: str, tokens: int, limit: int) -> PromptTooLongError:
    message = f"The prompt has at least {count} {unit}, but the context holds {limit} tokens."
    return PromptTooLongError(message, max(tokens, limit + 1), limit, at_least=True)


def _has_calls(messages: Any) -> bool:
    given = messages if isinstance(messages, list | tuple) else ()
    return any(isinstance(message, Mapping) and message.get("tool_calls") for message in given)


def _mark_end(message: Message) -> None:
    if "tool_calls" in message:
        raise UsageError("continue_final_message cannot continue a message that has tool calls.")
    message["content"] += f"{_CUT} "


def _cut_at_mark(rendered: str) -> str:
    """A template that trims the space after the mark would have trimmed the message's own."""
    before, found, after = rendered.rpartition(_CUT)
    if not found:
        raise UsageError("continue_final_message cannot be met: the chat template leaves the last message out.")
    return before if after.startswith(" ") else before.rstrip()
