"""Errors in OpenAI's shape, and the JSON that every reply is written in."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lmkiln.errors import UsageError
from lmkiln.runtime.sampling.params import KEYWORD_TYPES, explain_invalid

# One line of ASCII: LMDeploy's client parses line by line, and some readers also end a line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, media_type="application/json")


class ApiError(Exception):
    """A failure with an HTTP status, and OpenAI's error body."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": param, "code": code}
        self.body: dict[str, Any] = {"error": error}
        if status == 401:
            self.body["detail"] = {"error": error}  # where LMDeploy puts it
        self.status = status
        self._headers = headers

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


HANDLED = (ApiError, UsageError, RequestValidationError, HTTPException, Exception)


async def respond_to(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case UsageError():
            return ApiError(400, str(error)).response()
        case RequestValidationError():
            return _invalid_body(error).response()
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers).response()
    return ApiError(500, "The server failed. Its log says why.").response()


def _invalid_body(error: RequestValidationError) -> ApiError:
    problem = max(error.errors(), key=lambda problem: len(problem["loc"]))  # of a union's forms, the nearest miss
    if problem["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON, at character {problem['loc'][-1]}.")
    # pydantic also lists the form of a union that it tried, such as `str` or `list[int]`.
    steps = [str(step) for step in problem["loc"][1:] if step not in ("str", "int", "bool") and "[" not in str(step)]
    if not steps:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    if steps[0] in KEYWORD_TYPES:
        return ApiError(400, explain_invalid(steps[0], error.body[steps[0]]), param=steps[0])
    return ApiError(400, f"{'.'.join(steps)}: {problem['msg']}.", param=steps[0])
