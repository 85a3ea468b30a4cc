"""Operations that torch function modes see as one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a pure function one step on a replay tape, whatever it calls inside."""
    return wrap_torch_function(lambda *args, **kwargs: args)(function)


def along(values: Tensor, dim: int, ndim: int) -> Tensor:
    """View a vector so that it broadcasts along ``dim`` of an ``ndim``-dimensional tensor."""
    if ndim == 1:
        return values
    return values.view([len(values) if axis == dim else 1 for axis in range(ndim)])


def at_most_one(weights: Tensor) -> Tensor:
    """Clamp from above, keeping at 1 the slope from below: the side where deletion lies."""
    return torch.where(weights > 1, 1.0, weights)


@primitive
def weighted_sum(source: Tensor, dim: int, index: Tensor, weights: Tensor, size: int) -> Tensor:
    """Sum the slices of ``source`` along ``dim``, each times its weight, into ``size`` bins."""
    shape = [size if axis == dim else extent for axis, extent in enumerate(source.shape)]
    weighted = source * along(weights, dim, source.dim())
    spread = along(index, dim, source.dim()).expand_as(weighted)
    return weighted.new_zeros(shape).scatter_add_(dim, spread, weighted)
