"""AWQ's two searches, for one linear.

For a weight error E, the squared output error over all calibration tokens X is trace(E G E'), with the Gram matrix
G = X'X. Scoring against G makes a search's cost independent of the number of tokens.
"""

import functools
import itertools

import torch
from torch import Tensor

from lmkiln.passes.rounding import Grid
from lmkiln.passes.sites import Site

_SHRINKS = [1.0, 0.94, 0.88, 0.8, 0.7]  # for each end of a group's range on its own
_QUIETEST_CHANNEL = 1e-4  # of the loudest; bounds the scales of channels that calibration never woke
_BANDS = 6  # G is symmetric, so products with it go band by band and skip what lies below the diagonal


class InputStatistics:
    """Sums over every token that a linear has seen."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.magnitude = torch.zeros(width, device=device)
        self._upper = torch.zeros(width, width, device=device)

    def add(self, x: Tensor) -> None:
        self.magnitude += x.abs().sum(0)
        for band in _bands(x.shape[1]):
            self._upper[: band.stop, band].addmm_(x[:, : band.stop].T, x[:, band])

    def gram(self) -> Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T)


def search_scales(weight: Tensor, magnitude: Tensor, gram: Tensor, site: Site, group_size: int) -> Tensor:
    """One scale per row of the site. Enlarging a loud channel's weights makes their rounding matter less."""
    magnitude = site.pool(magnitude)
    loudness = (magnitude / magnitude.max()).nan_to_num(1.0).clamp(min=_QUIETEST_CHANNEL)
    loudness /= (loudness.min() * loudness.max()).sqrt()
    source = site.source.to(weight.device)
    folded = gram.triu().add_(gram.triu(1))  # gives the same quadratic form

    @functools.cache
    def loss(twentieths: int) -> float:
        scales = loudness[source] ** (twentieths / 20)
        groups = (weight * scales).unflatten(1, (-1, group_size))
        error = Grid.around(groups).error(groups).flatten(1).div_(scales)
        bands = _bands(len(gram))
        return float(sum((error[:, : b.stop] @ folded[: b.stop, b]).mul_(error[:, b]).sum() for b in bands))

    # The loss is close to unimodal in the exponent, so 9 of the 20 candidates find the best.
    best = min(range(0, 20, 4), key=loss)
    for step in (2, 1):
        best = min((best, max(best - step, 0), best + step), key=loss)
    return loudness ** (best / 20)


def search_clipping(groups: Tensor, gram: Tensor) -> Grid:
    """Narrows each group's range where a finer grid gains more than clipping the extremes loses.

    Groups are settled in turn, each against the errors of all the others, so that errors on correlated channels
    can cancel. `groups` is [N, K / group_size, group_size].
    """
    _, group_count, group_size = groups.shape
    shrink_low, shrink_high = groups.new_tensor([*itertools.product(_SHRINKS, repeat=2)]).T[..., None, None]
    grid = Grid.around(groups)
    error = grid.error(groups).flatten(1)
    for index in range(group_count):
        group, columns = groups[:, index], slice(index * group_size, (index + 1) * group_size)
        error[:, columns] = 0
        cross_terms = 2 * error @ gram[:, columns]

        low, high = group.aminmax(dim=-1, keepdim=True)
        candidates = Grid.spanning(low * shrink_low, high * shrink_high)
        errors = candidates.error(group)  # [candidates, N, group_size]
        best = (errors @ gram[columns, columns]).add_(cross_terms).mul_(errors).sum(-1).argmin(0)[None, :, None]

        grid.scale[:, index], grid.zero[:, index] = (field.take_along_dim(best, 0)[0] for field in candidates)
        error[:, columns] = errors.take_along_dim(best, 0)[0]
    return grid


def _bands(width: int) -> list[slice]:
    step = 32 * -(-width // (32 * _BANDS))
    return [slice(start, start + step) for start in range(0, width, step)]
