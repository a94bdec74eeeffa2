"""Anthropic's `/v1/messages`."""

import contextlib
import json
import uuid
from typing import Any, Literal

import pydantic_core
from pydantic import BaseModel, Field, StrictInt

from lmkiln.runtime.server.blocks import Block, BlockAnswer, History, function_tool, text_part
from lmkiln.runtime.server.chat_core import ChatRequest
from lmkiln.runtime.server.errors import ApiError
from lmkiln.runtime.server.options import Served
from lmkiln.runtime.server.protocol import ByType, List, Object
from lmkiln.runtime.text.answer_parser import Arguments, Reasoning, Text

# Claude Code's first system block. It is for Anthropic's accounts, and would defeat the prefix cache, as it varies.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def for_chat(self) -> Object:
        return text_part(self.text)


class Base64Source(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: ByType[Base64Source | UrlSource]

    def for_chat(self) -> Object:
        return {"type": "image_url", "image_url": {"url": self.source.url}}


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]  # only Anthropic can read the second
    thinking: str = ""


class CallBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[ByType[TextBlock | ImageBlock]] | None = None
    is_error: bool | None = None

    def for_chat(self) -> list[Object]:
        parts = [block.for_chat() for block in _blocks(self.content)]
        return [text_part("Error:"), *parts] if self.is_error else parts  # templates have no place for the flag


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | List[ByType[TextBlock | ImageBlock | ThinkingBlock | CallBlock | ResultBlock]]


class Tool(BaseModel):
    type: Literal["custom"] | None = None  # the others run at Anthropic, or have a schema that only Claude knows
    name: str
    description: str | None = None
    input_schema: Object
    input_examples: List[Object] | None = None
    strict: bool | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: StrictInt | None = None
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: Object = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(ChatRequest):
    messages: List[Turn]
    system: str | List[TextBlock] | None = None
    stop_sequences: List[str] | None = None
    tools: List[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`

    def history(self) -> list[Object]:
        history = History()
        if system := [each.for_chat() for each in _blocks(self.system) if not each.text.startswith(_BILLING_HEADER)]:
            history.add("system", system)
        for turn in self.messages:
            parts = []
            for block in _blocks(turn.content):
                match block:
                    case ThinkingBlock():
                        history.add_reasoning(block.thinking)
                    case CallBlock():
                        history.add_call(block.id, block.name, block.input)
                    case ResultBlock():
                        history.add("tool", block.for_chat(), tool_call_id=block.tool_use_id)
                    case _:
                        parts.append(block.for_chat())
            if parts:
                history.add(turn.role, parts)
        return history.messages

    def own_options(self) -> dict[str, Any]:
        tools = [
            function_tool(
                tool.name,
                description=tool.description,
                parameters=tool.input_schema,
                examples=tool.input_examples,
                strict=tool.strict,
            )
            for tool in self.tools or []
        ]
        choice = self.tool_choice or ToolChoice(type="auto")
        return {
            "tools": tools or None,
            "tool_choice": {"any": "required", "tool": function_tool(choice.name)}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            **({"continue_final_message": True} if self._is_prefilled() else {}),
        }

    def shows_reasoning(self) -> bool:
        return super().shows_reasoning() and not (self.thinking and self.thinking.display == "omitted")

    def stops(self) -> list[str]:
        return [*super().stops(), *filter(None, self.stop_sequences or [])]

    def constraints(self) -> list[Object]:
        forms = filter(None, [self.output_format, self.output_config.format if self.output_config else None])
        return [*super().constraints(), *({"structured_outputs": {"json": form.json_schema}} for form in forms)]

    def _effort(self) -> str | None:
        """A budget is a target at Anthropic too, and a template's only knob is a level."""
        thinking, effort = self.thinking, self.output_config.effort if self.output_config else None
        if thinking is None:
            return effort
        if thinking.type == "disabled":
            return "none"
        budget = thinking.budget_tokens or 4096
        return effort or ("low" if budget < 4096 else "medium" if budget < 16384 else "high")

    def _is_prefilled(self) -> bool:
        """In this API, the answer continues the text of an assistant's turn that comes last."""
        if not self.messages or self.continue_final_message is not None or self.add_generation_prompt is not None:
            return False
        blocks = _blocks(self.messages[-1].content)
        return self.messages[-1].role == "assistant" and bool(blocks) and isinstance(blocks[-1], TextBlock)


def _blocks(content: str | list[Any] | None) -> list[Any]:
    return [TextBlock(type="text", text=content)] if content and isinstance(content, str) else list(content or [])


# By a block's kind: the type of its deltas, and the key of their text.
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    Arguments: ("input_json_delta", "partial_json"),
}


class MessagesAnswer(BlockAnswer):
    """A message, whose content is the blocks."""

    def __init__(self, served: Served, body: MessagesBody) -> None:
        super().__init__(served, body)
        self._id, self._stops = f"msg_{uuid.uuid4().hex}", body.stops()

    def reply(self) -> Object:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [_content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def began(self) -> list[Object]:
        return [{"type": "message_start", "message": self.reply()}]

    def opened(self, block: Block) -> list[Object]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def grew(self, block: Block, text: str) -> Object:
        return _delta(block, *_DELTAS[block.kind], text)

    def closed(self, block: Block) -> list[Object]:
        signed = [_delta(block, "signature_delta", "signature", block.id)] if block.kind is Reasoning else []
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def ended(self, error: ApiError | None) -> list[Object]:
        if error is not None:
            return [error.anthropic_body()]
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def _ending(self) -> Object:
        if self.finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        if self.finish.stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.finish.stop}
        reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}[self.finish.reason]
        if reason == "max_tokens" and self.completion_tokens != self.sampling.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Object:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,  # here the three add up to the prompt
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
        }


def _content(block: Block) -> Object:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind is Reasoning:  # clients drop thinking that has no signature, though nothing checks one here
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.text else ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Object:
    """A call that was cut short has what the SDK makes of its stream. One that the model broke is wrapped as text."""
    with contextlib.suppress(ValueError):
        read: Object = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False, allow_partial=True)
        json.dumps(read, allow_nan=False)  # 1e999 is read as infinity
        return read
    return {"INVALID_JSON": arguments}


def _delta(block: Block, kind: str, key: str, text: str) -> Object:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
