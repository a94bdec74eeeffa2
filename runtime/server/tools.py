"""A chat request's tools: how the model hears of them, whether it must call one, and how its calls are found."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lmkiln.errors import UsageError
from lmkiln.runtime.server.protocol import ChatBody
from lmkiln.runtime.text.chat_template import Messages
from lmkiln.runtime.text.tool_calls import BareCalls, CallFinder
from lmkiln.runtime.text.tool_parsers import TOOL_PARSERS, tool_parser_of

MAX_TOOLS = 128


class ToolUse:
    """A request's `tools` and `tool_choice`, in the model's own dialect."""

    def __init__(self, body: ChatBody, template: str, parser: str | None) -> None:
        self._dialect = TOOL_PARSERS[parser] if parser else tool_parser_of(template)
        self._template_takes_tools = re.search(r"\btools\b", template) is not None
        self._offered = [] if body.tool_choice == "none" else body.tools or []
        if len(self._offered) > MAX_TOOLS:
            raise UsageError(f"A request may have {MAX_TOOLS} tools.")
        self._functions = {_name_of(tool, "Each of tools"): tool["function"] for tool in self._offered}
        self._forced = self._forced_by(body.tool_choice)
        if self._offered and not self._template_takes_tools and not (self._dialect and self._dialect.spell_out):
            raise UsageError("This chat template has no place for tools. InternLM's needs --tool-call-parser internlm.")
        if self._offered and not self._forced and self._dialect is None:
            raise UsageError("This model's tool calls cannot be read unless the server is given --tool-call-parser.")

    @property
    def markers(self) -> tuple[str, ...]:
        return self._dialect.markers if self._dialect and self._offered else ()

    def conversation(self, messages: Messages) -> tuple[Messages, dict[str, Any]]:
        """The messages, and the variables that go to the template with them."""
        if self._dialect and self._dialect.spell_out and not self._template_takes_tools:
            return self._dialect.spell_out(messages, self._offered), {}
        return messages, {"tools": self._offered or None}

    def response_format(self) -> dict[str, Any] | None:
        """What holds the answer to one call with valid arguments, where a call is required."""
        if not self._forced:
            return None
        calls, parameters = [], {}
        for index, name in enumerate(self._forced):
            place = f"#/$defs/{index}"
            own = self._functions[name].get("parameters") or {"additionalProperties": False}
            if not isinstance(own, Mapping):
                raise UsageError(f"The parameters of the tool {name!r} must be a JSON Schema object.")
            # A schema's references to its own parts must follow it to its new place.
            moved = json.loads(json.dumps(own).replace('"$ref": "#', f'"$ref": "{place}'))
            parameters[str(index)] = {**moved, "type": "object"}
            fields = {"name": {"const": name}, "arguments": {"$ref": place}}
            calls.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
        return {"type": "json_schema", "json_schema": {"schema": {"anyOf": calls, "$defs": parameters}}}

    def finder(self) -> CallFinder | None:
        if self._forced:
            return BareCalls(self._forced)
        return self._dialect.finder(self._functions) if self._dialect and self._offered else None

    def _forced_by(self, choice: str | Mapping[str, Any] | None) -> list[str]:
        if choice == "required" and not self._functions:
            raise UsageError('tool_choice is "required", but there are no tools.')
        if not isinstance(choice, Mapping):
            return list(self._functions) if choice == "required" else []
        if (name := _name_of(choice, "tool_choice")) not in self._functions:
            raise UsageError(f"tool_choice names {name!r:.80}, which is not among the tools.")
        return [name]


def _name_of(tool: Mapping[str, Any], what: str) -> str:
    function = tool.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(f'{what} must be like {{"type": "function", "function": {{"name": ...}}}}.')
    return function["name"]
