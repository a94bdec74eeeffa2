"""The bodies of requests. Unknown fields are ignored, and null means absent."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, create_model

from lmkiln.runtime.sampling.params import KEYWORD_TYPES

Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]  # a long list of wrong items makes one error, not one for each
Object = dict[str, Any]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


# Every sampling setting is a field, but for those that the bodies below treat in their own way.
_SAMPLING_FIELDS: dict[str, Any] = {
    name: (kind, None) for name, kind in KEYWORD_TYPES.items() if name not in ("max_tokens", "stop", "echo")
}
_SamplingBody: Any = create_model("SamplingBody", **_SAMPLING_FIELDS)


class GenerationBody(_SamplingBody):  # type: ignore[misc]
    """The fields that chat and completion requests share."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    max_tokens: StrictInt | None = None  # 0 with `echo` only scores the prompt
    max_completion_tokens: StrictInt | None = None
    stop: str | List[str] | None = None  # some clients send empty strings, which are dropped

    def keywords(self) -> dict[str, Any]:
        """As `SamplingParams.resolve` takes them."""
        keywords = {name: getattr(self, name, None) for name in KEYWORD_TYPES}
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit is not None]
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return keywords | {"max_tokens": min(limits, default=None), "stop": [stop for stop in stops if stop]}


class CompletionBody(GenerationBody):
    prompt: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    echo: bool | None = None
    suffix: str | None = None


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    # Some templates build a control token from the role, so it cannot be just any text.
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython", "environment"]
    content: str | List[Object] | None = None
    tool_calls: List[Object] | None = None


class ChatBody(GenerationBody):
    messages: Annotated[List[Message], Field(min_length=1)] | str  # LMDeploy takes a string as a finished prompt
    tools: List[Object] | None = None  # as given, since templates print them key by key
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Object | None = None
    enable_thinking: bool | None = None


class EncodeBody(BaseModel):
    input: str | List[str]
    do_preprocess: bool | None = None
    add_bos: bool | None = None
