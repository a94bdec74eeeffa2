"""Typed access to the values of `config.json`."""

import json
import math
from collections.abc import Mapping
from typing import Any

from lmkiln.artifacts.plans import DTYPES
from lmkiln.errors import UsageError


class Fields:
    """One JSON object, whose getters name the file and key when they fail.

    A null counts as absent, as in transformers.
    """

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self.file = file
        self.values = {key: value for key, value in values.items() if value is not None}

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < least:
            raise self._invalid(key, "a positive integer" if least == 1 else f"an integer from {least} up")
        return value

    def side(self, key: str, default: int | None = None) -> int:
        """Of a square, which may be given as its height and its width."""
        match self.values.get(key):
            case [height, width] if height == width:
                return Fields({key: height}, self.file).count(key)
            case list():
                raise self.unimplemented(key)
        return self.count(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self._invalid(key, "true or false")
        return value

    def strings(self, key: str) -> list[str]:
        value = self.values.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self._invalid(key, "a list of strings")
        return value

    def indices(self, key: str) -> list[int]:
        value = self.values.get(key, [])
        if not isinstance(value, list) or not all(type(item) is int and item >= 0 for item in value):
            raise self._invalid(key, "a list of integers from 0 up")
        return value

    def numbers(self, key: str, length: int, least: float = 0) -> list[float]:
        value: Any = self.values.get(key)
        fits = isinstance(value, list) and len(value) == length
        if not fits or not all(type(x) in (int, float) and least <= x < math.inf for x in value):
            raise self._invalid(key, f"a list of {length} numbers from {least:g} up")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, "an object")
        return Fields(value).values

    def within(self, key: str) -> "Fields":
        return Fields(self.section(key), self.file)

    def require_default(self, key: str, *implemented: Any) -> None:
        """Refuses a value that would change the maths."""
        if key in self.values and self.values[key] not in implemented:
            raise self.unimplemented(key)

    def unimplemented(self, key: str) -> UsageError:
        return UsageError(f"{self.file} sets {key} to {self._show(key)}, which lmkiln does not implement.")

    def _invalid(self, key: str, expected: str) -> UsageError:
        if key not in self.values:
            return UsageError(f"{self.file} lacks {key}.")
        return UsageError(f"{self.file} sets {key} to {self._show(key)}, but it must be {expected}.")

    def _show(self, key: str) -> str:
        return f"{json.dumps(self.values[key]):.80}"


def checkpoint_dtype(config: Fields) -> str:
    dtype = str(config.values.get("dtype", config.values.get("torch_dtype")))
    return dtype if dtype in DTYPES else "float32"
