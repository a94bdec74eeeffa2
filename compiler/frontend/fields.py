"""Typed access to the values of `config.json`."""

import json
import math
from collections.abc import Mapping
from typing import Any

from lmkiln.errors import UsageError


class Fields:
    """A null counts as absent, as it does for transformers."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self._invalid(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.values.get(key, False)
        if not isinstance(value, bool):
            raise self._invalid(key, "true or false")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, "an object")
        return Fields(value).values

    def require_default(self, key: str, *implemented: Any) -> None:
        """Refuses a value that would change the maths."""
        if key in self.values and self.values[key] not in implemented:
            raise self.unimplemented(key)

    def unimplemented(self, key: str) -> UsageError:
        return UsageError(f"config.json sets {key} to {self._show(key)}, which lmkiln does not implement.")

    def _invalid(self, key: str, expected: str) -> UsageError:
        if key not in self.values:
            return UsageError(f"config.json lacks {key}.")
        return UsageError(f"config.json sets {key} to {self._show(key)}, but it must be {expected}.")

    def _show(self, key: str) -> str:
        return f"{json.dumps(self.values[key]):.80}"
