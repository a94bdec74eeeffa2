"""Reads and writes JSON files as dataclasses."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from lmkiln.errors import CheckError, UsageError

Record = TypeVar("Record")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any of the encodings that JSON allows, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content


def encode(record: Any, indent: int | None = None) -> bytes:
    return json.dumps(dataclasses.asdict(record), indent=indent, allow_nan=False).encode() + b"\n"


# What validates and dumps a dataclass, by its annotations.
adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def decode(kind: type[Record], content: bytes, origin: str) -> Record:
    """The dataclass `kind`, checked against its annotations. A field with a default may be absent."""
    try:
        record: Record = adapter(kind).validate_json(content, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, [kind.__name__, *first["loc"]]))
        raise CheckError(f"{origin} is damaged: {place}: {first['msg']}.") from error
    return record
