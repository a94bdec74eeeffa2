"""Renders a checkpoint's Jinja chat template, in a sandbox, with the helpers that such templates expect."""

import datetime
import itertools
import json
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
    """A role, or a part of a message's content, whose control tokens count. No request can hold one: only code can."""

    text: str


class ChatTemplate:
    """A compiled chat template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The model's chat template is invalid at line {error.lineno}: {error.message}") from error

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({"tools": None, "documents": None, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and odd messages can make it fail in any way
            raise UsageError(f"The model's chat template refused the conversation: {error}") from error


def plain_messages(messages: Any, escape: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """OpenAI's messages as templates expect them, with `escape` applied to all that is not `Markup`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError('A conversation is a non-empty list of messages, like {"role": "user", "content": "Hi"}.')
    return [_plain_message(message, escape) for message in messages]


def _plain_message(message: Any, escape: Callable[[Any], Any]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str | Markup):
        raise UsageError(f"A message needs a role and content, but got {message!r:.80}.")
    fields = {name: value for name, value in message.items() if value is not None}  # templates test for a key
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = tool_calls_of(calls)
    role, content = fields.pop("role"), fields.pop("content", "" if message["role"] == "assistant" else None)
    role = role.text if isinstance(role, Markup) else escape(role)
    if role == "developer":  # OpenAI's newer name for it
        role = "system"
    return {"role": role, "content": _plain_content(content, escape), **escape(fields)}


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
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise UsageError(f"A message's content must be text or a list of text parts, but one part is {part!r:.80}.")
    return part["text"]


def tool_calls_of(calls: Any) -> list[dict[str, Any]]:
    """OpenAI sends a call's arguments as a string of JSON, where templates expect the object."""
    try:
        return [{**call, "function": _with_arguments_read(call["function"])} for call in calls]
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError) as error:
        raise UsageError("Each of tool_calls needs a function, with a name and with arguments in JSON.") from error


def _with_arguments_read(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {**function, "name": function["name"], "arguments": arguments}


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
