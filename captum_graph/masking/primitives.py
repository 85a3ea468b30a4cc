"""The small operations that the masking rules are made of."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


def along(values: Tensor, dim: int, ndim: int) -> Tensor:
    """View a vector so that it broadcasts along ``dim`` of an ``ndim``-dimensional tensor."""
    if ndim == 1:
        return values
    return values.view([len(values) if axis == dim else 1 for axis in range(ndim)])


def at_most_one(weights: Tensor) -> Tensor:
    """Clamp from above, keeping at 1 the slope from below: the side where deletion lies."""
    return torch.where(weights > 1, 1.0, weights)


@wrap_torch_function(lambda *args: args)  # One step on a replay tape.
def weighted_sum(source: Tensor, dim: int, index: Tensor, weights: Tensor, size: int) -> Tensor:
    """Sum the slices of ``source`` along ``dim``, each times its weight, into ``size`` bins."""
    shape = [size if axis == dim else extent for axis, extent in enumerate(source.shape)]
    weighted = source * along(weights, dim, source.dim())
    spread = along(index, dim, source.dim()).expand_as(weighted)
    return weighted.new_zeros(shape).scatter_add_(dim, spread, weighted)
