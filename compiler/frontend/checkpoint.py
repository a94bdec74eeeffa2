"""Where the decoder's weights come from: safetensors files, or a seeded generator."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lmkiln.artifacts.records import read_json
from lmkiln.errors import UsageError

Loader = Callable[[], Tensor]

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")  # old checkpoints saved these


class Checkpoint(Protocol):
    def take(self, name: str, shape: tuple[int, ...]) -> tuple[torch.dtype, Loader]:
        """Claims a tensor without reading it."""

    def holds_other_than(self, name: str, original: str) -> bool:
        """Whether `name` is stored and differs from `original`. A mere copy counts as claimed."""

    def require_all_taken(self) -> None: ...


class SafetensorsCheckpoint:
    def __init__(self, folder: Path) -> None:
        self._file_of: dict[str, Any] = {}
        for path in _shard_paths(folder):
            file = _open(path)
            self._file_of |= dict.fromkeys(file.keys(), file)
        self._unused = {name for name in self._file_of if not name.endswith(_BUFFERS)}

    def take(self, name: str, shape: tuple[int, ...]) -> tuple[torch.dtype, Loader]:
        if name not in self._file_of:
            raise UsageError(f"The checkpoint lacks the weight {name}, which config.json calls for.")
        stored = self._file_of[name].get_slice(name)
        if stored.get_dtype() not in _FLOAT_TYPES:
            raise UsageError(f"The weight {name} is stored as {stored.get_dtype()}; lmkiln reads F32, F16 and BF16.")
        if tuple(stored.get_shape()) != shape:
            raise UsageError(f"The weight {name} is {stored.get_shape()}, but config.json calls for {list(shape)}.")
        self._unused.discard(name)
        return _FLOAT_TYPES[stored.get_dtype()], functools.partial(self._read, name)

    def holds_other_than(self, name: str, original: str) -> bool:
        self._unused.discard(name)
        return name in self._file_of and not torch.equal(self._read(name), self._read(original))

    def require_all_taken(self) -> None:
        if self._unused:
            first, *others = sorted(self._unused)
            raise UsageError(
                f"The checkpoint holds the weight {first}{f' and {len(others)} more' if others else ''}, which "
                "config.json has no place for. Leaving weights out would change the model's answers."
            )

    def _read(self, name: str) -> Tensor:
        tensor: Tensor = self._file_of[name].get_tensor(name)
        return tensor


class RandomCheckpoint:
    """Weights for any config, scaled so that activations stay near one."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device

    def take(self, name: str, shape: tuple[int, ...]) -> tuple[torch.dtype, Loader]:
        return self._dtype, functools.partial(self._generate, name, shape)

    def holds_other_than(self, name: str, original: str) -> bool:
        return False

    def require_all_taken(self) -> None:
        """It holds only what is taken."""

    def _generate(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean, deviation = (0.0, shape[1] ** -0.5) if len(shape) == 2 else (float(name.endswith("weight")), 0.1)
        return torch.empty(shape, device=self._device).normal_(mean, deviation, generator=generator).to(self._dtype)


def _shard_paths(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise UsageError(f"{folder} has neither {single.name} nor {index.name}. lmkiln reads safetensors weights.")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UsageError(f"{index} has no weight_map.")
    paths = [folder / name for name in sorted(set(map(str, weight_map.values())))]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise UsageError(f"{folder} lacks the shard {', '.join(missing)}, which {index.name} lists.")
    return paths


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise UsageError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from None
        raise UsageError(f"{path} is cut short or damaged ({error}). Download it again.") from None
