"""JSON files, and typed records read from them."""

import dataclasses
import functools
import json
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from lmkiln.errors import CheckError, UsageError

Record = TypeVar("Record")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any of the encodings that JSON allows, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content


def encode(record: Any, indent: int | None = None) -> bytes:
    return json.dumps(dataclasses.asdict(record), indent=indent, allow_nan=False).encode() + b"\n"


def decode(kind: type[Record], content: bytes, origin: str) -> Record:
    """The dataclass `kind`, checked against its annotations. A field with a default may be absent."""
    try:
        return typing.cast(Record, _convert(kind, json.loads(content), kind.__name__))
    except (TypeError, ValueError) as error:
        raise CheckError(f"{origin} is damaged: {error}.") from None


_field_types = functools.cache(typing.get_type_hints)


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # only `X | None`
        return None if value is None else _convert(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(arguments[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = _field_types(kind)
        return kind(**{key: _convert(fields[key], value[key], f"{where}.{key}") for key in fields if key in value})
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    raise TypeError(f"{where} cannot be {value!r:.40}")
