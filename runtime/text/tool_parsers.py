"""How each family of models is told of tools, and how it calls them."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmkiln.runtime.text.chat_template import Markup, Messages, tool_calls_of
from lmkiln.runtime.text.tool_calls import BareCalls, CallFinder, TaggedCalls

Tools = Sequence[Mapping[str, Any]]
_ACTION, _PLUGIN, _END_ACTION = "<|action_start|>", "<|plugin|>", "<|action_end|>"


@dataclass(frozen=True)
class ToolParser:
    signs: tuple[str, ...]  # a template that holds one of them speaks this dialect
    markers: tuple[str, ...]  # to keep in the text, even if they are special tokens
    finder: Callable[[Collection[str]], CallFinder]  # from the tools' names
    spell_out: Callable[[Messages, Tools], Messages] | None = None  # for a template that knows nothing of tools


def _llama_function(body: str) -> dict[str, Any]:
    name, _, arguments = body.partition(">")
    return {"name": name, "arguments": json.loads(arguments)}


def _internlm_messages(messages: Messages, tools: Tools) -> Messages:
    spelled = [_internlm_message(message) for message in messages]
    if tools:
        listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        place = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
        spelled.insert(place, {"role": Markup(f"system name={_PLUGIN}"), "content": listing})
    return spelled


def _internlm_message(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content") or []
    if message["role"] == "tool":
        return {"role": Markup(f"environment name={_PLUGIN}"), "content": content}
    if not message.get("tool_calls"):
        return message
    parts: list[Any] = [{"text": content}] if isinstance(content, str) else list(content)
    for call in tool_calls_of(message["tool_calls"]):
        body = {"name": call["function"]["name"], "parameters": call["function"]["arguments"]}
        parts += [Markup(f"{_ACTION}{_PLUGIN}\n"), {"text": json.dumps(body, ensure_ascii=False)}, Markup(_END_ACTION)]
    return {"role": message["role"], "content": parts}


TOOL_PARSERS = {
    "qwen": ToolParser(
        signs=("<tool_call>",),
        markers=("<tool_call>", "</tool_call>"),
        finder=lambda names: TaggedCalls("<tool_call>", "</tool_call>"),
    ),
    "llama3": ToolParser(
        signs=("<|python_tag|>", "ipython"),
        markers=(),
        finder=lambda names: BareCalls(names, TaggedCalls("<function=", "</function>", _llama_function)),
    ),
    "internlm": ToolParser(
        signs=(_ACTION,),
        markers=(_ACTION, _PLUGIN, _END_ACTION),
        finder=lambda names: TaggedCalls(_ACTION, _END_ACTION, lambda body: json.loads(body.replace(_PLUGIN, "", 1))),
        spell_out=_internlm_messages,
    ),
}


def tool_parser_of(template: str) -> ToolParser | None:
    return next((parser for parser in TOOL_PARSERS.values() if any(sign in template for sign in parser.signs)), None)
