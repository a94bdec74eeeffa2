"""W8A8 by SmoothQuant (Xiao et al., 2022), with a migration strength for each linear, then GPTQ's rounding."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmkiln.artifacts.formats.activations import INT8
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.passes.quantise.base import CalibratedQuantiser, LinearProblem, Parts, best_exponent, centred
from lmkiln.passes.quantise.scale_folding import ScaleFold


@dataclass(frozen=True)
class SmoothQuant(CalibratedQuantiser):
    """The quantiser of `--quant smoothquant`."""

    op: Linear = field(default=Linear(Int8(), "int8"), kw_only=True)

    def search_scales(self, problem: LinearProblem, fold: ScaleFold) -> Tensor:
        """Moves outliers from the activations, where they set a token's step, into the weights.

        Rounding adds noise in proportion to the step, and the step to the row's largest value. So both sides' errors
        follow from maxima and sums of squares, with no product to compute.
        """
        inputs, examples, rows = problem.inputs, problem.inputs.examples.abs(), problem.rows.abs()
        act_scale = centred(fold.by_row(inputs.peak).amax(1))
        weight_scale = centred(fold.by_row(problem.weight.abs().amax(0)).amax(1))
        tokens_per_example = inputs.tokens / problem.ranks.all_reduce_int(len(examples))
        input_cost = problem.weight.square().sum(0) * tokens_per_example
        weight_cost = problem.gptq.cost if problem.gptq else inputs.hessian.diagonal()

        def scales(strength: float) -> Tensor:
            return act_scale**strength / weight_scale ** (1 - strength)

        def loss(strength: float) -> Tensor:
            by_channel = fold.by_channel(scales(strength))
            of_inputs = (examples / by_channel).amax(1).square().sum() * (input_cost @ by_channel**2)
            return of_inputs + (rows * by_channel).amax(1).square().sum() * (weight_cost @ by_channel**-2)

        return scales(best_exponent(loss, problem.ranks))

    def round(self, problem: LinearProblem) -> Parts:
        codes, scales = INT8.quantise(problem.rows)
        if problem.gptq:
            step = scales[:, None]
            most = torch.full_like(step, INT8.largest)
            codes = problem.gptq.round(problem.rows, step, -most, most).to(torch.int8)
        return codes, scales
