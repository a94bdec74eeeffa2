"""The images of a step's chunks, as the arrays that a vision-language model's decoder takes."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from lmkiln.artifacts.vision import IMAGE_FEATURES, IMAGE_MASK


class _Chunk(Protocol):
    @property
    def token_ids(self) -> Sequence[int]: ...

    @property
    def images(self) -> Sequence[tuple[int, Tensor]]: ...


def image_inputs(seqs: Sequence[_Chunk], width: int, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    if not width:
        return {}
    tokens = sum(len(seq.token_ids) for seq in seqs)
    features = torch.zeros(tokens, width, dtype=dtype, device=device)
    mask = torch.zeros(tokens, dtype=torch.int32, device=device)
    first = 0
    for seq in seqs:
        for offset, rows in seq.images:
            span = slice(first + offset, first + offset + len(rows))
            features[span] = rows
            mask[span].fill_(1)
        first += len(seq.token_ids)
    return {IMAGE_FEATURES: features, IMAGE_MASK: mask}
