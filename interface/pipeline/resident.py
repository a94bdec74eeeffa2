"""Keeps an artifact's weights on the GPU while a compile checks them."""

from pathlib import Path

import torch
from torch import Tensor

from lmkiln.compiler.ir.weights import read_tensor

_SHARE = 1 / 4  # of the memory that is free at the first read


class ResidentWeights:
    """The comparison, the perplexity and the probes each read every weight, and copying is most of their time.

    It keeps the first that fit in its share of the card, until it is closed. On a CPU it keeps none.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._room: float | None = None if device.type == "cuda" else 0
        self._kept: dict[tuple[Path, str], Tensor] = {}

    def read(self, path: Path, name: str) -> Tensor:
        if (path, name) in self._kept:
            return self._kept[path, name]
        if self._room is None:
            self._room = _SHARE * torch.cuda.mem_get_info(self._device)[0]
        tensor = read_tensor(path, name)
        if tensor.nbytes < self._room:
            self._room -= tensor.nbytes
            tensor = self._kept[path, name] = tensor.to(self._device)
        return tensor

    def close(self) -> None:
        self._room, self._kept = 0, {}
