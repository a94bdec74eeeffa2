"""AWQ's clipping: searches for a narrower range for each int4 group."""

import itertools

from torch import Tensor

from lmkiln.artifacts.formats.int4 import QuantParams

_SHRINKS = [1.0, 0.94, 0.88, 0.8, 0.7]  # for each end of a group's range on its own


def clip_jointly(groups: Tensor, hessian: Tensor) -> QuantParams:
    """Narrows each group's range where a finer step gains more than clipping the extremes loses.

    Groups are settled in turn, each against the errors of all the others, so that errors on correlated channels
    can cancel. `groups` is [N, K / group_size, group_size].
    """
    _, group_count, group_size = groups.shape
    params = QuantParams.around(groups)
    error = params.error(groups).flatten(1)
    for index in range(group_count):
        group, columns = groups[:, index], slice(index * group_size, (index + 1) * group_size)
        error[:, columns] = 0
        cross_terms = 2 * error @ hessian[:, columns]

        candidates = _narrowings(group)
        errors = candidates.error(group)  # [candidates, N, group_size]
        best = (errors @ hessian[columns, columns]).add_(cross_terms).mul_(errors).sum(-1).argmin(0)[None, :, None]

        params.scale[:, index], params.zero[:, index] = (field.take_along_dim(best, 0)[0] for field in candidates)
        error[:, columns] = errors.take_along_dim(best, 0)[0]
    return params


def clip_separately(groups: Tensor, cost: Tensor) -> QuantParams:
    """Clips each group against a diagonal Hessian, as GPTQ leaves it: an error in channel k costs its square times
    cost[k].
    """
    params = QuantParams.around(groups)
    for index, costs in enumerate(cost.view(groups.shape[1:])):
        group = groups[:, index].contiguous()
        candidates = _narrowings(group)
        best = (candidates.error(group).square_() @ costs).argmin(0)[None, :, None]
        params.scale[:, index], params.zero[:, index] = (field.take_along_dim(best, 0)[0] for field in candidates)
    return params


def _narrowings(group: Tensor) -> QuantParams:
    """The candidate ranges of groups [N, group_size], as parameters [candidates, N, 1]."""
    shrink_low, shrink_high = group.new_tensor([*itertools.product(_SHRINKS, repeat=2)]).T[..., None, None]
    return QuantParams.spanning(group.amin(-1, keepdim=True) * shrink_low, group.amax(-1, keepdim=True) * shrink_high)
