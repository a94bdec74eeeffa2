"""A step as a message to the other ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lmkiln.runtime.executors.base import SeqSlice


def encode_slices(seqs: Sequence[SeqSlice]) -> tuple[list[Any], dict[str, Tensor]]:
    rows = [
        [list(seq.token_ids), seq.start, list(seq.pages), seq.outputs, [offset for offset, _ in seq.images]]
        for seq in seqs
    ]
    # Copies, since safetensors refuses views of one tensor.
    images = {
        f"{index}.{offset}": features.to("cpu", copy=True).contiguous()
        for index, seq in enumerate(seqs)
        for offset, features in seq.images
    }
    return rows, images


def decode_slices(rows: Sequence[Any], images: Mapping[str, Tensor]) -> list[SeqSlice]:
    return [
        SeqSlice(token_ids, start, pages, outputs, [(offset, images[f"{index}.{offset}"]) for offset in offsets])
        for index, (token_ids, start, pages, outputs, offsets) in enumerate(rows)
    ]
