"""`/v1/responses`, with no state: each request brings its whole conversation."""

import itertools
import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, StrictInt

from lmkiln.errors import UsageError
from lmkiln.runtime.server.blocks import Block, BlockAnswer, History, function_tool, text_part
from lmkiln.runtime.server.chat_core import ChatRequest
from lmkiln.runtime.server.errors import ApiError
from lmkiln.runtime.server.options import Served
from lmkiln.runtime.server.protocol import ByType, List, Object, format_constraints
from lmkiln.runtime.text.answer_parser import Arguments, Reasoning, Text


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def for_chat(self) -> Object:
        return text_part(self.text)


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def for_chat(self) -> Object:
        return text_part(self.refusal)


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None

    def for_chat(self) -> Object:
        return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}


Content = str | List[ByType[TextPart | RefusalPart | ImagePart]] | None


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: List[TextPart] | None = None
    summary: List[TextPart] | None = None


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content = None


def _typed(item: Any) -> Any:
    """A message may leave its type out."""
    return {"type": "message", **item} if isinstance(item, dict) else item


InputItem = Annotated[ByType[MessageItem | ReasoningItem | CallItem | ResultItem], BeforeValidator(_typed)]


class NamedFunction(BaseModel):
    type: Literal["function"]
    name: str


class FunctionTool(NamedFunction):
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: List[NamedFunction]


class ReasoningSettings(BaseModel):
    effort: str | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto"] | None = None  # the template decides which turns keep their reasoning


class TextSettings(BaseModel):
    format: Object | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(ChatRequest):
    input: str | List[InputItem]
    instructions: str | None = None
    max_output_tokens: StrictInt | None = None
    tools: List[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ByType[NamedFunction | AllowedTools] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None
    include: List[str] | None = None

    def history(self) -> list[Object]:
        history = History()
        if self.instructions:
            history.add("system", self.instructions)
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case MessageItem():
                    history.add(item.role, _for_chat(item.content))
                case ReasoningItem():
                    history.add_reasoning("\n".join(part.text for part in item.content or item.summary or []))
                case CallItem():
                    history.add_call(item.call_id, item.name, item.arguments)
                case ResultItem():
                    history.add("tool", _for_chat(item.output), tool_call_id=item.call_id)
        return history.messages

    def own_options(self) -> dict[str, Any]:
        choice: Any = self.tool_choice
        if isinstance(choice, NamedFunction):
            choice = function_tool(choice.name)
        elif isinstance(choice, AllowedTools):
            allowed = {"mode": choice.mode, "tools": [function_tool(tool.name) for tool in choice.tools]}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return {
            "tools": [function_tool(**tool.model_dump(exclude={"type"})) for tool in self.tools or []] or None,
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }

    def token_limits(self) -> list[int | None]:
        return [*super().token_limits(), self.max_output_tokens]

    def constraints(self) -> list[Object]:
        form = self.text.format if self.text else None
        if form and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": {key: form[key] for key in form if key != "type"}}
        return super().constraints() + format_constraints(form)


def _for_chat(content: Content) -> str | list[Object] | None:
    return [part.for_chat() for part in content] if isinstance(content, list) else content


# By a block's kind: how its id and the names of its events begin.
_ID_PREFIXES = {Text: "msg", Reasoning: "rs", Arguments: "fc"}
_EVENTS = {
    Text: "response.output_text",
    Reasoning: "response.reasoning_text",
    Arguments: "response.function_call_arguments",
}


class ResponsesAnswer(BlockAnswer):
    """A response, whose output has an item for each block."""

    def __init__(self, served: Served, body: ResponsesBody) -> None:
        if "message.output_text.logprobs" in (body.include or []):  # the rest is of built-in tools, or is always sent
            raise UsageError("include cannot have logprobs here. /v1/chat/completions gives them.")
        super().__init__(served, body)
        self._numbers = itertools.count()
        given = body.model_dump(include={"instructions", "tools", "tool_choice", "reasoning", "text", "metadata"})
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            **given,
            "tools": given["tools"] or [],
            "tool_choice": given["tool_choice"] or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "max_output_tokens": body.max_output_tokens,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "store": False,
            "truncation": "disabled",
            "error": None,
        }

    def reply(self) -> Object:
        status = "in_progress" if self.finish is None else self._status(is_last=True)
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.core.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return {
            **self._head,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": usage if self.finish else None,
        }

    def began(self) -> list[Object]:
        return [{"type": f"response.{step}", "response": self.reply()} for step in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Object]:
        item: Object = {**self._item(block), "status": "in_progress", **({} if block.call else {"content": []})}
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        return [added] if block.call else [added, _about(block, "response.content_part.added", part=_part(block))]

    def grew(self, block: Block, text: str) -> Object:
        return _of_content(block, "delta", delta=text)

    def closed(self, block: Block) -> list[Object]:
        done = {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}
        if block.call:
            return [_of_content(block, "done", name=block.call.name, arguments=block.text), done]
        part_done = _about(block, "response.content_part.done", part=_part(block))
        return [_of_content(block, "done", text=block.text), part_done, done]

    def ended(self, error: ApiError | None) -> list[Object]:
        reply = self.reply()
        if error is not None:
            reply |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return [{"type": f"response.{reply['status']}", "response": reply}]

    def framed(self, event: Object) -> str:
        return super().framed(event | {"sequence_number": next(self._numbers)})

    def _status(self, is_last: bool) -> str:
        return "incomplete" if is_last and self.finish and self.finish.reason == "length" else "completed"

    def _item(self, block: Block) -> Object:
        item = {"id": _id_of(block), "status": self._status(is_last=block is self.blocks[-1])}
        if call := block.call:
            return {"type": "function_call", **item, "call_id": call.id, "name": call.name, "arguments": block.text}
        if block.kind is Reasoning:
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _id_of(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Object:
    if block.kind is Reasoning:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _about(block: Block, kind: str, **fields: Any) -> Object:
    part = {} if block.call else {"content_index": 0}
    return {"type": kind, "item_id": _id_of(block), "output_index": block.index, **part, **fields}


def _of_content(block: Block, step: str, **fields: Any) -> Object:
    return _about(block, f"{_EVENTS[block.kind]}.{step}", **fields, **({"logprobs": []} if block.kind is Text else {}))
