"""Our W4A16 linear on its own, with random weights."""

import torch

from lmkiln.artifacts.int4 import Int4Weight
from lmkiln.plugins import driver, layouts
from lmkiln.plugins.dispatch import Dispatcher
from lmkiln.plugins.launches import ROWS
from lmkiln.plugins.routines.tilings import GemmShape


def random_weight(shape: GemmShape) -> Int4Weight:
    groups = (shape.features, shape.depth // shape.group_size)
    return Int4Weight(
        torch.randint(256, (shape.features, shape.depth // 2), dtype=torch.uint8, device="cuda"),
        ((0.5 + torch.rand(groups, device="cuda")) / 6 / shape.depth**0.5).half(),
        torch.randint(6, 10, groups, dtype=torch.uint8, device="cuda"),
    )


def records(shape: GemmShape, weight: Int4Weight) -> torch.Tensor:
    return (layouts.w4_records_gated if shape.gated else layouts.w4_records)(torch.half, *weight)


class Linear:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._workspace = torch.zeros(dispatcher.routine.workspace_bytes, dtype=torch.uint8, device="cuda")

    def __call__(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), self._dispatcher.routine.outputs["out"])
        addresses = [x.data_ptr(), weights.data_ptr(), out.data_ptr()]
        self._dispatcher.run(addresses, {ROWS: len(x)}, self._workspace.data_ptr(), driver.current_stream())
        return out
