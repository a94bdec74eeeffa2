"""Activation-aware weight quantisation (Lin et al., 2023) to W4A16, one block at a time."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.compiler.ir.evaluator import Block, Evaluator, Progress, split_into_blocks
from lmkiln.compiler.ir.graph import add_weight, inputs_of, name_of, shape_of, weight_of
from lmkiln.compiler.ir.weights import Spill
from lmkiln.passes.rounding import is_quantisable, substitute
from lmkiln.passes.search import InputStatistics, search_clipping, search_scales
from lmkiln.passes.sites import find_site


def awq(
    graph: ir.Graph,
    samples: Sequence[Sequence[int]],
    group_size: int,
    spill: Spill,
    device: torch.device,
    progress: Progress,
) -> ir.Graph:
    graph = graph.clone()
    blocks = split_into_blocks(graph)
    while not any(map(is_quantisable, blocks[-1])):
        blocks.pop()
    evaluator = Evaluator(samples, device)
    for done, block in enumerate(blocks, start=1):
        _quantise_block(graph, _observe(evaluator, block, device), group_size, spill, device)
        progress(done / len(blocks))
    return graph


def _observe(evaluator: Evaluator, block: Block, device: torch.device) -> dict[ir.Node, InputStatistics]:
    linears = filter(is_quantisable, block)
    statistics = {node: InputStatistics(shape_of(inputs_of(node)[0])[1], device) for node in linears}
    evaluator.advance(block, lambda node, inputs: statistics[node].add(inputs[0]) if node in statistics else None)
    return statistics


def _quantise_block(
    graph: ir.Graph, statistics: dict[ir.Node, InputStatistics], group_size: int, spill: Spill, device: torch.device
) -> None:
    edited: dict[ir.Value, Tensor] = {}

    def tensor(value: ir.Value) -> Tensor:
        if value not in edited:
            edited[value] = weight_of(value).load().to(device, torch.float32, copy=True)
        return edited[value]

    # Last first: a linear's scales are folded into the rows of the one before it, which must still be in float.
    for linear, seen in reversed(statistics.items()):
        stored = inputs_of(linear)[1]
        weight, gram = tensor(stored), seen.gram()
        del edited[stored]
        if site := find_site(linear):
            scales = search_scales(weight, seen.magnitude, gram, site, group_size)
            for producer in site.weights:
                tensor(producer)[site.rows].movedim(0, -1).div_(scales)
            scales = scales[site.source.to(device)]
            weight *= scales
            gram = gram.div_(scales).div_(scales[:, None])
        groups = weight.unflatten(1, (-1, group_size))
        substitute(graph, linear, search_clipping(groups, gram).encode(groups), spill)

    for value, rescaled in edited.items():  # gains and biases
        add_weight(graph, spill.keep(name_of(value), rescaled))
