"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Response
from starlette.types import ASGIApp

from lmkiln.runtime.server import tokens
from lmkiln.runtime.server.answers import Answer, Answering
from lmkiln.runtime.server.chat import ChatAnswer, ChatBody
from lmkiln.runtime.server.completions import CompletionAnswer, CompletionBody
from lmkiln.runtime.server.engine_client import EngineClient
from lmkiln.runtime.server.errors import ApiError, api_with_errors, json_response
from lmkiln.runtime.server.fields import refuse_unhonoured
from lmkiln.runtime.server.front import with_front
from lmkiln.runtime.server.messages import MessagesAnswer, MessagesBody
from lmkiln.runtime.server.options import Served
from lmkiln.runtime.server.protocol import Body, GenerationBody, Object
from lmkiln.runtime.server.responses import ResponsesAnswer, ResponsesBody

_GENERATION_FIELDS = {
    name for body in (ChatBody, CompletionBody, ResponsesBody, MessagesBody) for name in body.model_fields
}
_QUICK_CHARACTERS = 4096  # about a millisecond of encoding


def make_app(served: Served, engine: EngineClient) -> ASGIApp:
    """The whole of a single server."""
    return with_front(make_api(served, engine), served.options, lambda: {"": engine.stats}, engine.require_healthy)


def make_api(served: Served, engine: EngineClient) -> FastAPI:
    """The routes that need the model. They expect a `Record` in the scope."""
    options = served.options
    app = api_with_errors("/openapi.json" if options.docs else None)
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "lmkiln",
        "max_model_len": served.prompter.context,
    }

    def require_served(name: str | None) -> None:
        if name and name not in options.served_names:
            known = ", ".join(map(repr, (options.model_name, *options.adapter_names)))
            message = f"The model {name!r:.80} does not exist. This server has {known}."
            raise ApiError(404, message, "model_not_found", "model")

    async def answering(kind: Callable[[Served, Any], Answer], body: GenerationBody) -> Response:
        arrived = time.monotonic()
        require_served(body.model)
        refuse_unhonoured(body, _GENERATION_FIELDS)
        answer = kind(served, body) if _is_quick(body) else await asyncio.to_thread(kind, served, body)
        return Answering(answer, engine, arrived)

    async def tokenising(route: Callable[[Served, Any], Object], body: Body) -> Response:
        require_served(body.model)
        refuse_unhonoured(body)
        return await asyncio.to_thread(lambda: json_response(route(served, body)))

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return await answering(ChatAnswer, body)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return await answering(CompletionAnswer, body)

    @app.post("/v1/responses")
    async def responses(body: ResponsesBody) -> Response:
        return await answering(ResponsesAnswer, body)

    @app.post("/v1/messages")
    async def messages(body: MessagesBody) -> Response:
        return await answering(MessagesAnswer, body)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesBody) -> Response:
        return await tokenising(tokens.count_tokens, body)

    @app.post("/tokenize")
    async def tokenize(body: tokens.TokenizeBody) -> Response:
        return await tokenising(tokens.tokenize, body)

    @app.post("/detokenize")
    async def detokenize(body: tokens.DetokenizeBody) -> Response:
        return await tokenising(tokens.detokenize, body)

    @app.post("/v1/encode")
    async def encode(body: tokens.EncodeBody) -> Response:
        return await asyncio.to_thread(lambda: json_response(tokens.encode(served, body)))

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": options.version})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [{"id": name, **card} for name in options.served_names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        require_served(name)
        return json_response({"id": name or options.model_name, **card})

    return app


def _is_quick(body: GenerationBody) -> bool:
    """Whether the event loop may prepare this request itself. Templates, images and schemas can hold it up."""
    is_text = isinstance(body, CompletionBody) and isinstance(body.prompt, str)
    return is_text and len(body.prompt) <= _QUICK_CHARACTERS and not body.constraints()
