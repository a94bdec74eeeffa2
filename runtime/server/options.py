"""The server's options, as the HTTP process gets them when it starts."""

from dataclasses import dataclass, field

from lmkiln.runtime.core.prompts import Prompter


@dataclass(frozen=True)
class Cors:
    origins: list[str]
    methods: list[str]
    headers: list[str]
    credentials: bool


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_name: str
    api_keys: tuple[str, ...] = field(repr=False)
    max_concurrent_requests: int | None  # more wait
    max_queued_requests: int  # running or waiting; more are refused
    splits_reasoning: bool
    tool_parser: str | None  # None: told from the chat template
    template_stops: tuple[str, ...]
    cors: Cors
    certificate: tuple[str, str] | None  # the files of it and of its key
    docs: bool
    log_level: str


@dataclass(frozen=True)
class Served:
    options: ServerOptions
    prompter: Prompter
    defaults: dict[str, float]  # the checkpoint's sampling settings
