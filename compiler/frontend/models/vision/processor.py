"""How transformers' image processor is set to prepare pixels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.artifacts.images import BICUBIC, BILINEAR, LANCZOS
from lmkiln.compiler.frontend.checkpoint.files import read_settings
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.errors import UsageError

_FIXED = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


@dataclass(frozen=True)
class Processor:
    """The settings of `preprocessor_config.json`."""

    settings: Fields

    @classmethod
    def read(cls, folder: Path, defaults: Mapping[str, Any]) -> "Processor":
        newer, older = folder / "processor_config.json", folder / "preprocessor_config.json"
        if isinstance(section := read_settings(newer).get("image_processor"), dict):
            path, values = newer, section
        else:
            path, values = older, read_settings(older)
        processor = cls(Fields({"resample": BICUBIC, **defaults, **Fields(values).values}, path.name))
        for key, implemented in _FIXED.items():
            processor.require(key, implemented)
        return processor

    @property
    def resample(self) -> int:
        self.settings.require_default("resample", LANCZOS, BILINEAR, BICUBIC)
        return self.settings.count("resample")

    @property
    def colours(self) -> dict[str, Any]:
        """The `mean` and `deviation` of a `TowerSpec`."""
        return {"mean": self._per_channel("image_mean", -math.inf), "deviation": self._per_channel("image_std", 0)}

    def require(self, key: str, implemented: Any) -> None:
        if self.settings.values.get(key, implemented) != implemented:
            raise self.refusal(key, repr(implemented))

    def refusal(self, key: str, expected: str) -> UsageError:
        file, value = self.settings.file, self.settings.values[key]
        return UsageError(f"{file} sets {key} to {value!r:.80}, but lmkiln needs {expected}.")

    def _per_channel(self, key: str, above: float) -> tuple[float, ...]:
        value = self.settings.values[key]
        numbers = value if isinstance(value, list | tuple) else [value] * 3
        if len(numbers) != 3 or not all(type(x) in (int, float) and above < x < math.inf for x in numbers):
            raise self.refusal(key, "a number for each of red, green and blue")
        return tuple(map(float, numbers))
