"""`--refine`: chooses each linear's scales and codes again, for the model's predictions and not its own outputs.

GPTQ counts every token and every output alike. Here a weight error E costs trace(G E H E'), a Kronecker factoring of
the KL's Hessian, as in YAQA (Tseng et al., 2025). H weighs each token by the size of its gradient, so the errors go
where the model does not look. G is the covariance of those gradients, so rows can make up for each other's errors, as
GPTQ's columns do.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.artifacts.folds import FOLDS, INPUT_SCALES, OUTPUT_SCALES
from lmkiln.artifacts.manifest import STARVED_BELOW, LinearReport
from lmkiln.compiler.ir.evaluator import Evaluator, Progress, part_of, split_into_blocks
from lmkiln.compiler.ir.feeds import TokenFeed, token_feeds
from lmkiln.compiler.ir.graph import add_weight, op_of, weight_of
from lmkiln.compiler.ir.linears import GraphLinear, linears_of
from lmkiln.compiler.ir.ops import Linear
from lmkiln.passes.quantise.base import CalibratedQuantiser, LinearProblem, Parts, report_of
from lmkiln.passes.quantise.calibration import example_stride, quantised, resume
from lmkiln.passes.quantise.distributed import CalibrationGroup
from lmkiln.passes.quantise.hessian import StatsCollector
from lmkiln.passes.quantise.journal import Journal
from lmkiln.passes.quantise.sensitivity import Tap, backward_pass

STAGE = "refined"  # of the journal
_LEAST, _MOST = 0.1, 30.0  # that a token weighs, where the mean gradient weighs one. A few must not decide it all
_ROW_GROUPS = 8  # which are rounded in turn. Twice as many gain nothing
_MOST_OUTPUTS = 12288  # that have a G, which takes 0.6 GB. That leaves out a large gate_up, which gains the least
_DAMPING = 0.1  # of G's diagonal
_REWRITTEN_SHARE = 0.5  # of the tokens
_REWRITTEN_KEYS = 1 << 20  # where those of the rewritten batches start


@torch.inference_mode(False)  # whatever the caller is in
def refine(
    graph: ir.Graph,
    quantiser: CalibratedQuantiser,
    samples: Sequence[Sequence[int]],
    journal: Journal,
    ranks: CalibrationGroup,
    progress: Progress,
    rewrite: bool,
) -> None:
    """Fills the next stage of a finished calibration's journal, from the last block to the first. The head is left.

    With `rewrite` it also sees the model's own version of each sample, so that it fits the samples' subjects less.
    """
    in_layers, results, blocks = replace(quantiser, head=False), journal.stage(STAGE), split_into_blocks(graph)
    covered = [index for index, block in enumerate(blocks) if any(map(in_layers.covers, block))][::-1]
    finished = resume(results, ranks, len(covered), "refinement")
    if finished == len(covered):
        return

    calibrated = quantised(graph, quantiser, journal)[0] if ranks.writes else None
    feeds = dict(list(enumerate(token_feeds(samples)))[ranks.index :: ranks.count])
    if rewrite:
        feeds |= _rewritten(graph, feeds, ranks.device)
    stride = example_stride(samples)
    with backward_pass(feeds, ranks.device, journal.beside) as backward:
        backward.run_forward(blocks, covered[-1], part_of(progress, 0, 4))
        for done, index in enumerate(reversed(range(covered[-1], len(blocks))), start=1):
            nodes = list(filter(in_layers.covers, blocks[index])) if index in covered[finished:] else []
            refiners = {
                linear.name: _Refiner(quantiser, node, linear, ranks, stride)
                for node in nodes
                for linear in linears_of([node])
            }
            backward.retreat(blocks[index], nodes, lambda tap, g: refiners[tap.linear].add(tap, g))  # noqa: B023
            made = [refiners.pop(name).finish(calibrated) for name in list(refiners)]
            if made and ranks.writes:
                tensors = {name: part for parts, _ in made for name, part in parts.items()}
                results.add(covered.index(index), tensors, [report for _, report in made])
            progress((1 + 3 * done / (len(blocks) - covered[-1])) / 4)


def refined(graph: ir.Graph, reports: Sequence[LinearReport], journal: Journal) -> tuple[ir.Graph, list[LinearReport]]:
    """Puts what `refine` made into the calibrated graph, in place, and into its reports."""
    results, errors = journal.stage(STAGE), dict[str, float]()
    for weights, measured in map(results.read, range(results.finished())):
        for weight in weights.values():
            add_weight(graph, weight)
        errors |= {report.name: report.error for report in measured}
    return graph, [replace(report, error=errors.get(report.name) or report.error) for report in reports]


def round_two_sided(quantiser: CalibratedQuantiser, problem: LinearProblem, fisher: Tensor) -> Parts:
    """Rounds all the rows, in groups from the most sensitive down. Each makes up for the errors of those before it.

    This is `gptq.py`'s LDLQ again, along the other axis, with G = L L' and a block of rows in place of a column.
    """
    power, order = fisher.diagonal().sort(stable=True)
    damped = fisher[order[:, None], order]
    damped.diagonal().add_(_DAMPING * (power + power[len(power) // 2]) + (1e-6 * power[-1]).clamp(min=1e-30))
    lower, weight = torch.linalg.cholesky(damped), problem.weight[order]
    errors, groups = torch.empty_like(weight), list[Parts]()
    edges = sorted({len(weight) * index // _ROW_GROUPS for index in range(_ROW_GROUPS + 1)})
    for start, end in reversed([*itertools.pairwise(edges)]):
        rows = slice(start, end)
        feedback = torch.linalg.solve_triangular(lower[rows, rows].T, lower[end:, rows].T @ errors[end:], upper=True)
        groups.insert(0, parts := _round(quantiser, replace(problem, weight=weight[rows] + feedback)))
        errors[rows] = weight[rows] - quantiser.op.format.dequantise(*parts)
    return tuple(torch.cat(part)[order.argsort()] for part in zip(*groups, strict=True))


def _rewritten(graph: ir.Graph, feeds: dict[int, TokenFeed], device: torch.device) -> dict[int, TokenFeed]:
    """The batches again, under keys of their own, with some tokens drawn from the model's prediction of them.

    That takes one pass. Writing whole texts would take one for each token, and gains little more.
    """
    copies = {}
    for (key, feed), logits in zip(feeds.items(), Evaluator([*feeds.values()], device).run(graph), strict=True):
        chances = torch.rand(len(logits), 2, generator=torch.Generator().manual_seed(key))
        totals = logits.softmax(1).cumsum(1)
        drawn = torch.searchsorted(totals, chances[:, :1].to(device) * totals[:, -1:]).flatten().cpu()
        chosen = drawn.where(chances[:, 1] < _REWRITTEN_SHARE, -1).split(feed.lengths)
        guesses = (F.pad(each, (1, -1), value=-1) for each in chosen)  # a row predicts the token after it
        samples = (torch.tensor(sample) for sample in feed.sequences)
        mixed = (old.where(new < 0, new) for old, new in zip(samples, guesses, strict=True))
        copies[_REWRITTEN_KEYS + key] = TokenFeed([sample.tolist() for sample in mixed])
    return copies


def _round(quantiser: CalibratedQuantiser, problem: LinearProblem) -> Parts:
    return tuple(problem.ranks.join(part, len(problem.weight)) for part in quantiser.round(problem))


class _Refiner:
    """Gathers one linear's H, or each of its experts', and G. Then it rounds the weight."""

    def __init__(
        self, quantiser: CalibratedQuantiser, node: ir.Node, linear: GraphLinear, ranks: CalibrationGroup, stride: int
    ) -> None:
        self._quantiser, self._linear, self._ranks, self._stride = quantiser, linear, ranks, stride
        self._inputs = [StatsCollector(linear.inputs, ranks.device, None) for _ in range(linear.experts)]
        self._examples = [[torch.empty(0, linear.inputs, device=ranks.device)] for _ in range(linear.experts)]
        is_dense = isinstance(op_of(node), Linear)  # each of a mixture's experts sees too few tokens for a G
        two_sided = is_dense and linear.outputs <= _MOST_OUTPUTS
        self._gradients = StatsCollector(linear.outputs, ranks.device, None) if two_sided else None
        self._stacks = 2 if not is_dense and linear.name.endswith(".gate_up") else 1  # as `Experts` lays out its rows

    def add(self, tap: Tap, gradient: Tensor) -> None:
        power = gradient.square().sum(1, keepdim=True)
        relative = (power / power.mean()).nan_to_num(1.0)
        weighted = tap.inputs * (relative.clamp(max=_MOST) + _LEAST).sqrt()
        for expert, (x, plain) in enumerate(zip(weighted.split(tap.counts), tap.inputs.split(tap.counts), strict=True)):
            if len(x):
                self._inputs[expert].add(x)
                self._examples[expert].append(plain[(len(x) - 1) % self._stride :: self._stride].clone())
        if self._gradients:  # H has their sizes, so G takes only their directions
            self._gradients.add((gradient * (power + _LEAST * power.mean()).rsqrt()).nan_to_num(0.0))

    def finish(self, calibrated: ir.Graph | None) -> tuple[dict[str, Tensor], LinearReport]:
        """The new parts and their error. Only rank 0 has the calibrated graph, and gets the parts."""
        quantiser, linear, ranks, format = self._quantiser, self._linear, self._ranks, self._quantiser.op.format
        names, stored = (f"{linear.name}.{part}" for part in format.part_names), {}
        if calibrated is not None:
            stored = {name: weight_of(calibrated.initializers[name]).load().clone() for name in names}
        input_scales = self._fold(calibrated, INPUT_SCALES, linear.experts, linear.inputs)
        output_scales = self._fold(calibrated, OUTPUT_SCALES, linear.outputs)
        original, energies = weight_of(linear.parts[0]).load(), torch.zeros(2, device=ranks.device)

        for expert, scales in enumerate(input_scales):
            inputs = self._inputs.pop(0).finish(ranks)
            if inputs.tokens < STARVED_BELOW:  # calibration's rounding stands
                continue
            rows = torch.arange(linear.outputs).view(self._stacks, linear.experts, -1)[:, expert].flatten()
            divisors = output_scales[rows, None]
            weight = original[rows].to(ranks.device, torch.float32) / divisors
            problem = quantiser.problem(weight, inputs, ranks).scaled(scales)
            if self._gradients:
                parts = round_two_sided(
                    quantiser, problem, self._gradients.finish(ranks).hessian * divisors * divisors.T
                )
            else:
                parts = _round(quantiser, problem)
            for stack, part in zip(stored.values(), parts, strict=False):
                stack[rows] = part.cpu()
            x, error = torch.cat(self._examples[expert]) / scales, format.dequantise(*parts) - problem.weight
            energies += torch.stack([(x @ each.T).square().sum() for each in (error, problem.weight)])
        return stored, report_of(linear.name, ranks.sum(energies), peak=0)

    def _fold(self, calibrated: ir.Graph | None, kind: str, *shape: int) -> Tensor:
        """The scales that calibration folded into the linear, sent from rank 0 to all."""
        scales = torch.zeros(shape, device=self._ranks.device)
        if calibrated is not None:
            scales[:] = calibrated.meta.get(FOLDS, {}).get(f"{self._linear.name}.{kind}", 1.0)
        return self._ranks.sum(scales)
