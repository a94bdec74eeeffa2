"""How transformers' image processor is set to prepare pixels. What a folder leaves out is as the makers have it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.artifacts.images import ImageTiling
from lmkiln.compiler.frontend.checkpoint.files import read_settings
from lmkiln.errors import UsageError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)

_BICUBIC = 3  # in Pillow's numbering
_FIXED = {"resample": _BICUBIC, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


@dataclass(frozen=True)
class Processor:
    """The settings of `preprocessor_config.json`."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Processor":
        newer, older = folder / "processor_config.json", folder / "preprocessor_config.json"
        if isinstance(section := read_settings(newer).get("image_processor"), dict):
            path, values = newer, section
        else:
            path, values = older, read_settings(older)
        processor = cls(path, {key: value for key, value in values.items() if value is not None})
        for key, implemented in _FIXED.items():
            if processor.values.get(key, implemented) != implemented:
                raise processor._refusal(key, repr(implemented))
        return processor

    def tiling(self, trained_size: int) -> ImageTiling:
        match self.values.get("size", trained_size):
            case int(size) if size > 0:
                pass
            case {"height": int(size), "width": width} if size == width > 0:
                pass
            case _:
                raise self._refusal("size", "a square of whole pixels")
        return ImageTiling(size, self._count("min_patches", 1), self._count("max_patches", 12), thumbnail=True)

    @property
    def mean(self) -> tuple[float, ...]:
        return self._per_channel("image_mean", IMAGENET_MEAN, above=-math.inf)

    @property
    def deviation(self) -> tuple[float, ...]:
        return self._per_channel("image_std", IMAGENET_DEVIATION, above=0)

    def _count(self, key: str, default: int) -> int:
        if type(value := self.values.get(key, default)) is not int or value < 1:
            raise self._refusal(key, "a positive integer")
        return value

    def _per_channel(self, key: str, default: tuple[float, ...], above: float) -> tuple[float, ...]:
        value = self.values.get(key, default)
        numbers = value if isinstance(value, list | tuple) else [value] * 3
        if len(numbers) != 3 or not all(type(x) in (int, float) and above < x < math.inf for x in numbers):
            raise self._refusal(key, "a number for each of red, green and blue")
        return tuple(map(float, numbers))

    def _refusal(self, key: str, expected: str) -> UsageError:
        return UsageError(f"{self.path.name} sets {key} to {self.values[key]!r:.80}, but lmkiln needs {expected}.")
