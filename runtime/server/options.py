"""The server's options, as the HTTP process gets them when it starts."""

from dataclasses import dataclass, field
from typing import Any

from lmkiln.runtime.core.prompts import Prompter


@dataclass(frozen=True)
class Cors:
    origins: list[str]
    methods: list[str]
    headers: list[str]
    credentials: bool


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]  # replies give the first
    api_keys: tuple[str, ...] = field(repr=False)
    max_concurrent_requests: int | None  # more wait
    max_queued_requests: int  # running or waiting; more are refused
    client_timeout: float  # seconds
    splits_reasoning: bool
    tool_parser: str | None  # None: told from the chat template
    template_stops: tuple[str, ...]
    template_variables: dict[str, Any]  # a request's own replace them
    cors: Cors
    certificate: tuple[str, str] | None  # the files of it and of its key
    docs: bool
    log_level: str
    log_format: str = "text"
    version: str
    adapter_names: tuple[str, ...] = ()  # which requests give as their model

    @property
    def model_name(self) -> str:
        return self.model_names[0]

    @property
    def served_names(self) -> tuple[str, ...]:
        return (*self.model_names, *self.adapter_names)


@dataclass(frozen=True)
class Served:
    options: ServerOptions
    prompter: Prompter
    defaults: dict[str, float]  # the checkpoint's sampling settings
