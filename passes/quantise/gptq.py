"""GPTQ (Frantar et al., 2022): columns that are not yet rounded compensate for the errors of those that are.

With the channels in act-order, smallest first, factor the Hessian as H = L D L', L being unit lower triangular. A row
of errors e then costs the sum over j of D[j] * (e[j] + sum of e[i] L[i, j] over i > j)^2. Going from the last column to
the first, each is rounded so as to leave the least in its bracket. This form, LDLQ (Chee et al., 2023), needs one
factorisation and no inverse.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lmkiln.passes.quantise.hessian import InputStats

_BLOCK = 128  # columns whose errors reach the rest in one product


@dataclass(frozen=True)
class GPTQ:
    """The factorised Hessian of one linear's inputs."""

    order: Tensor  # int64 [K], the channels by rising Hessian diagonal
    lower: Tensor  # L, in that order
    cost: Tensor  # D, in the channels' own order: what a squared error costs once it has been made up for

    @classmethod
    def of(cls, inputs: InputStats) -> "GPTQ":
        power, order = inputs.hessian.diagonal().sort(stable=True)
        hessian = inputs.hessian[order[:, None], order]
        # Few tokens show correlations that are not there, so they are trusted less. The median stands in for GPTQ's
        # mean, which a single massive channel would set; it keeps errors out of channels that only other text uses.
        damping = 0.03 + 0.25 * len(hessian) / inputs.tokens
        typical = power[len(power) // 2].clamp(min=1e-8 * power[-1]).clamp(min=1e-20)
        hessian.diagonal().add_(damping * (power + 4 * typical))
        lower = torch.linalg.cholesky(hessian)
        root = lower.diagonal().clone()
        return cls(order, lower.div_(root), root.square()[order.argsort()])

    def divided_by(self, scales: Tensor) -> "GPTQ":
        """The factorisation for the same inputs divided by `scales`."""
        ordered = scales[self.order]
        return GPTQ(self.order, (self.lower * ordered).div_(ordered[:, None]), self.cost / scales.square())

    def round(self, weight: Tensor, step: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Rounds to whole numbers [N, K] of `step`, from `low` to `high`. Those three are [N, groups]."""
        width = weight.shape[1]
        group_of = (self.order // (width // step.shape[1])).tolist()
        # Transposed, a column is one run of memory. Views are made ahead, so that the loop only launches kernels.
        grids = list(zip(*(part.T.contiguous() for part in (step, low, high)), strict=True))
        original = weight.T[self.order].contiguous()
        errors, counts = torch.empty_like(original), torch.empty_like(original)
        for end in range(width, 0, -_BLOCK):
            block = slice(max(end - _BLOCK, 0), end)
            targets = torch.addmm(original[block], self.lower[end:, block].T, errors[end:])
            block_errors, feedback = errors[block].zero_(), self.lower[block, block].T.contiguous()
            by_row = block_errors.T
            columns = zip(targets, feedback, original[block], counts[block], block_errors, group_of[block], strict=True)
            for target, shares, exact, count, error, group in reversed([*columns]):
                size, least, most = grids[group]
                torch.div(target.addmv_(by_row, shares), size, out=count).round_().clamp_(least, most)
                torch.addcmul(exact, count, size, value=-1, out=error)
        return counts[self.order.argsort()].T.contiguous()
