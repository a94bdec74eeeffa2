"""Probes: token sequences with the logits that they must give, which every load replays on the real device."""

from dataclasses import dataclass
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

PROBES_FILE = "probes.safetensors"
TOWER_PROBES_FILE = "vision/probes.safetensors"
SKETCH_WIDTH = 509  # prime, so that no tile size lines up with it


@dataclass(frozen=True)
class Probe:
    token_ids: list[int]
    expected: Tensor  # float32 [tokens, SKETCH_WIDTH]


@dataclass(frozen=True)
class Deviation:
    """How far rows of logits lie, or may lie, from the expected ones.

    The worst row shows a fault in a few places. The median varies less, so it shows a slight fault in all of them.
    """

    worst: float
    median: float

    @classmethod
    def of(cls, errors: Tensor) -> "Deviation":
        return cls(float(errors.max()), float(errors.median()))

    def __str__(self) -> str:
        return f"{self.worst:.2g} at worst and {self.median:.2g} in the median"


@dataclass(frozen=True)
class MixtureDeviation:
    """How far the two halves of any one mixture of experts lie, or may lie, from what is expected of them."""

    router: float  # the relative error of any one weight
    expert: float  # that of any one expert's output


def sketch(logits: Tensor, width: int = SKETCH_WIDTH) -> Tensor:
    """Folds each row into a few sums. Every logit counts; a row's mean, which softmax ignores, does not."""
    logits = logits.float()
    centred = F.pad(logits - logits.mean(-1, keepdim=True), (0, -logits.shape[-1] % width))
    return centred.unflatten(-1, (-1, width)).sum(-2).cpu()


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Relative distance per row, which sees a wrong size as well as a wrong direction. NaN counts as infinite."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def encode_probes(by_kv_bits: dict[int, list[Probe]]) -> bytes:
    """The probes of each KV precision as a safetensors file. All precisions have the same sequences."""
    tensors = {}
    for kv_bits, probes in by_kv_bits.items():
        for index, probe in enumerate(probes):
            tensors[f"{index}.token_ids"] = torch.tensor(probe.token_ids, dtype=torch.int32)
            tensors[f"{index}.kv{kv_bits}"] = probe.expected.contiguous()
    return safetensors.torch.save(tensors)


def decode_probes(content: bytes, kv_bits: int) -> list[Probe]:
    tensors = safetensors.torch.load(content)
    count = sum(name.endswith(".token_ids") for name in tensors)
    return [Probe(tensors[f"{index}.token_ids"].tolist(), tensors[f"{index}.kv{kv_bits}"]) for index in range(count)]


class TowerProbes(NamedTuple):
    pixels: Tensor  # uint8 [tiles, height, width, 3], for `probe_tiles`
    expected: Tensor  # float32 [..., SKETCH_WIDTH], a row for each of their tokens
    # Given to the decoder as features, these embeddings must have the effect of these tokens.
    token_ids: Tensor
    embeddings: Tensor
