"""Quantises a graph one block at a time, from the inputs that the float model's linears get on some samples."""

import functools
import logging
from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from lmkiln.artifacts.folds import FOLDS
from lmkiln.artifacts.manifest import LinearReport
from lmkiln.compiler.ir.evaluator import Block, Evaluator, Progress, split_into_blocks
from lmkiln.compiler.ir.feeds import token_feeds
from lmkiln.compiler.ir.graph import add_weight, inputs_of, name_of, shape_of, weight_of
from lmkiln.passes.quantise.base import CalibratedQuantiser, LinearProblem, Quantiser
from lmkiln.passes.quantise.distributed import CalibrationGroup
from lmkiln.passes.quantise.gptq import GPTQ
from lmkiln.passes.quantise.hessian import InputStats, StatsCollector
from lmkiln.passes.quantise.journal import Journal
from lmkiln.passes.quantise.rounding import named_parts, substitute
from lmkiln.passes.quantise.scale_folding import find_fold

log = logging.getLogger(__name__)

_EXAMPLES = 2048  # tokens of each linear's input that are kept whole


def calibrate(
    graph: ir.Graph,
    quantiser: CalibratedQuantiser,
    samples: Sequence[Sequence[int]],
    journal: Journal,
    ranks: CalibrationGroup,
    progress: Progress,
) -> None:
    """Fills the journal, which only rank 0 touches. `quantised` then makes the graph from it."""
    blocks = split_into_blocks(graph)
    covered = [index for index, block in enumerate(blocks) if any(map(quantiser.covers, block))]
    finished = ranks.all_reduce_int(journal.finished() if ranks.writes else 0)
    if finished and ranks.writes:
        log.info("Resuming a calibration that had finished %d of its %d blocks.", finished, len(covered))
    if finished == len(covered):
        return

    evaluator = Evaluator(token_feeds(samples)[ranks.index :: ranks.count], ranks.device)
    stride = -(-sum(map(len, samples)) // _EXAMPLES)
    for index, block in enumerate(blocks[: covered[-1] + 1]):
        if index in covered[finished:]:
            results = _quantise_block(quantiser, *_observe(evaluator, block, quantiser, ranks, stride), ranks)
            if ranks.writes:
                journal.add(covered.index(index), *results)
        else:  # every block is fed by the float model, so a finished one has only to be run
            evaluator.advance(block)
        progress((index + 1) / (covered[-1] + 1))


def quantised(graph: ir.Graph, quantiser: Quantiser, journal: Journal) -> tuple[ir.Graph, list[LinearReport]]:
    graph = graph.clone()
    nodes, all_reports = {node.name: node for node in graph}, []
    for block in range(journal.finished()):
        weights, reports = journal.read(block)
        for report in reports:
            parts = [weights.pop(f"{report.name}.{part}") for part in quantiser.op.format.part_names]
            substitute(graph, nodes[report.name], quantiser, parts)
        for name, weight in weights.items():
            if name in graph.initializers:  # a gain or a bias that scales were folded into
                add_weight(graph, weight)
            else:
                graph.meta[FOLDS] = graph.meta.get(FOLDS, {}) | {name: weight.load()}
        all_reports += reports
    return graph, all_reports


def _observe(
    evaluator: Evaluator, block: Block, quantiser: CalibratedQuantiser, ranks: CalibrationGroup, stride: int
) -> tuple[dict[ir.Node, InputStats], float]:
    """What each linear takes in, and the largest value in the residual stream after them."""
    widths = {node: shape_of(inputs_of(node)[0])[1] for node in block if quantiser.covers(node)}
    statistics = {node: StatsCollector(width, ranks.device, stride) for node, width in widths.items()}
    if block[-1].outputs[0].is_graph_output():  # the logits of every sample would fill any memory
        for hidden in evaluator.activations:
            statistics[block[-1]].add(hidden)
    else:
        evaluator.advance(block, lambda node, inputs: statistics[node].add(inputs[0]) if node in statistics else None)
    peak = max((float(hidden.abs().max()) for hidden in evaluator.activations), default=0.0)
    return {node: seen.finish(ranks) for node, seen in statistics.items()}, float(ranks.max(torch.tensor(peak)))


def _quantise_block(
    quantiser: CalibratedQuantiser, seen: dict[ir.Node, InputStats], residual_peak: float, ranks: CalibrationGroup
) -> tuple[dict[str, Tensor], list[LinearReport]]:
    edited: dict[ir.Value, Tensor] = {}
    results: dict[str, Tensor] = {}
    reports: list[LinearReport] = []

    def tensor(value: ir.Value) -> Tensor:
        if value not in edited:
            edited[value] = weight_of(value).load().to(ranks.device, torch.float32, copy=True)
        return edited[value]

    # Last first: a linear's scales are folded into the rows of the one before it, which must still be in float.
    while seen:
        linear, inputs = seen.popitem()
        stored = inputs_of(linear)[1]
        problem = LinearProblem(tensor(stored), inputs, GPTQ.of(inputs) if quantiser.compensate else None, ranks)
        del edited[stored], inputs  # each takes gigabytes in a large model
        if fold := find_fold(linear):
            scales = quantiser.search_scales(problem, fold)
            for producer in fold.weights:
                tensor(producer)[fold.rows].movedim(0, -1).div_(scales)
            problem = problem.scaled(fold.by_channel(scales))
            results |= fold.record(linear, scales)

        share = quantiser.round(problem)
        join = functools.partial(ranks.join, total=len(problem.weight))
        results |= {name: join(part) for name, part in named_parts(linear, quantiser.op.format, share).items()}
        peak = max(float(problem.inputs.peak.max()), 0.0 if reports else residual_peak)
        reports.insert(
            0,
            LinearReport(
                name_of(linear), _relative_error(problem, quantiser.op.format.dequantise(*share)), float(f"{peak:.5g}")
            ),
        )
    return results | {name_of(value): rescaled for value, rescaled in edited.items()}, reports


def _relative_error(problem: LinearProblem, rounded: Tensor) -> float:
    rows = problem.rows
    error, signal = problem.ranks.sum(torch.stack([*map(problem.inputs.energy, (rounded - rows, rows))]))
    return round(float((error / signal).nan_to_num(0.0).clamp(min=0).sqrt()), 6)
