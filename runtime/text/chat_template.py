"""Renders a checkpoint's Jinja chat template, in a sandbox, with the helpers that such templates expect."""

import contextlib
import datetime
import functools
import itertools
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from lmkiln.errors import UsageError

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Markup:
    """A part of a message's content whose control tokens count. No request can hold one: only code can."""

    text: str


IMAGE_PART = Markup(secrets.token_hex(16))  # reaches the template as {"type": "image"}, for it to write


class ChatTemplate:
    """A compiled chat template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The model's chat template is invalid at line {error.lineno}: {error.message}") from error

    def names(self, word: str) -> bool:
        """Whether its code has this word as a string, as it would a role or a level of effort that it knows."""
        return f'"{word}"' in self.source or f"'{word}'" in self.source

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        given = [_with_parts(each) if self._needs_parts or _has_image(each) else each for each in messages]
        try:
            return self._template.render({"tools": None, "documents": None, **variables, "messages": given})
        except Exception as error:  # a template is a program, and odd messages can make it fail in any way
            raise UsageError(f"The model's chat template refused the conversation: {error}") from error

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether it drops content that is a string, as those of some vision models do."""
        if not self.names("image"):
            return False
        with contextlib.suppress(Exception):
            return "kiln" not in self._template.render({"messages": [{"role": "user", "content": "kiln"}]})
        return False


def _has_image(message: Mapping[str, Any]) -> bool:
    return isinstance(content := message.get("content"), str) and IMAGE_PART.text in content


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    texts = (message.get("content") or "").split(IMAGE_PART.text)
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return {**message, "content": [part for part in parts if part.get("text") != ""] or parts}


def plain_messages(messages: Any, escape: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """OpenAI's messages as templates expect them, with `escape` applied to all that is not `Markup`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError('A conversation is a non-empty list of messages, like {"role": "user", "content": "Hi"}.')
    return [_plain_message(message, escape) for message in messages]


def _plain_message(message: Any, escape: Callable[[Any], Any]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"A message needs a role and content, but got {message!r:.80}.")
    fields = {name: value for name, value in message.items() if value is not None}  # templates test for a key
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = _plain_calls(calls)
    for name in ("reasoning", "reasoning_content"):
        if not isinstance(fields.get(name, ""), str):
            raise UsageError(f"A message's {name} must be text, not {fields[name]!r:.80}.")
    role = fields.pop("role")
    content = fields.pop("content", None if role in ("system", "developer", "user") else "")
    if role == "developer":  # OpenAI's newer name for it
        role = "system"
    return {"role": escape(role), "content": _plain_content(content, escape), **escape(fields)}


def _plain_content(content: Any, escape: Callable[[str], str]) -> str:
    if isinstance(content, str):
        return escape(content)
    if not isinstance(content, list):
        raise UsageError(f"A message's content must be text or a list of text parts, not {content!r:.80}.")
    pieces: list[str] = []
    for is_markup, run in itertools.groupby(content, lambda part: isinstance(part, Markup)):
        parts = list(run)
        pieces += [part.text for part in parts] if is_markup else [escape("\n".join(map(_text_of, parts)))]
    return "".join(pieces)


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type") == "image_url":
        raise UsageError("This model takes no images.")
    if isinstance(part, Mapping) and part.get("type") in ("video", "video_url"):
        raise UsageError("lmkiln takes no video. A vision model can take some of its frames as images.")
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise UsageError(f"A message's content must be text or a list of text parts, but one part is {part!r:.80}.")
    return part["text"]


def _plain_calls(calls: Any) -> list[dict[str, Any]]:
    plain = []
    for call in calls if isinstance(calls, list | tuple) else [{}]:
        match call:
            case {"function": {"name": str(name)} as function}:
                given = {key: value for key, value in call.items() if value is not None}
                function = {"name": name, "arguments": _arguments(function.get("arguments") or {})}
                plain.append({**given, "type": "function", "function": function})
            case _:
                raise UsageError("Each of tool_calls needs a function, with a name and with arguments in JSON.")
    return plain


def _arguments(given: Any) -> Mapping[str, Any]:
    """Templates expect an object, where OpenAI sends its JSON. A call that was cut short must be taken back too."""
    value = parsed_json(given) if isinstance(given, str) else given
    return value if isinstance(value, Mapping) else {"invalid_json": given}


def parsed_json(text: str) -> Any:
    """None unless it is JSON that can be written out again."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own attribute

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(layout: str) -> str:
    return datetime.datetime.now().strftime(layout)
