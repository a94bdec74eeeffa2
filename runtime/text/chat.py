"""Renders a checkpoint's Jinja chat template, in a sandbox, with the helpers that such templates expect."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from lmkiln.errors import UsageError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The model's chat template is invalid at line {error.lineno}: {error.message}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], open_reply: bool) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise UsageError('A conversation is a non-empty list of messages, like {"role": "user", "content": "Hi"}.')
        plain = [_plain_message(message) for message in messages]
        try:
            return self._template.render(messages=plain, add_generation_prompt=open_reply, tools=None, documents=None)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"The model's chat template refused the conversation: {error}") from None


def _plain_message(message: Any) -> dict[str, Any]:
    """OpenAI's content may be a list of parts, or null; templates expect a string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"A message needs a role and content, but got {message!r:.80}.")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UsageError(f"A message's content must be text or a list of text parts, not {content!r:.80}.")
    return {**message, "content": content}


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
