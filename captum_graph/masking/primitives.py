"""The small operations that the masking rules are made of."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

Value = TypeVar("Value")

METADATA = frozenset(
    [getattr(Tensor, name) for name in "__len__ dim is_floating_point numel size".split()]
    + [getattr(Tensor, name).__get__ for name in "device dtype is_cuda layout ndim shape".split()]
)
"""Calls that read no values. They are half of what a function mode sees."""


def along(values: Tensor, dim: int, ndim: int) -> Tensor:
    """View a vector so that it broadcasts along ``dim`` of an ``ndim``-dimensional tensor."""
    if ndim == 1:
        return values
    if ndim == 2:
        return values.unsqueeze(1 - dim)
    return values.view([values.shape[0] if axis == dim else 1 for axis in range(ndim)])


def once(make: Callable[[], Value]) -> Callable[[], Value]:
    """As ``functools.cache``, which takes longer to set up than a rule takes to run."""
    made: list[Value] = []

    def get() -> Value:
        if not made:
            made.append(make())
        return made[0]

    return get


@contextmanager
def quiet_sparse() -> Iterator[None]:
    """Torch announces that its sparse layouts are in beta, which is not our users' concern."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse ")
        yield


def unfollowed(index: Tensor) -> Tensor:
    """A copy of an index that no mask weights, since masks do not follow real numbers."""
    return index.double().to(index.dtype)


def largest_exponent(dtype: torch.dtype) -> float:
    """A deleted edge may lie far above the maximum of those that are left, and is cut to this."""
    return math.log(torch.finfo(dtype).max) / 2


def at_most_one(weights: Tensor) -> Tensor:
    """Clamp from above, keeping at 1 the slope from below: the side where deletion lies."""
    return torch.where(weights > 1, 1.0, weights)


@wrap_torch_function(lambda *args: args)  # One step on a replay tape.
def weighted_sum(source: Tensor, dim: int, index: Tensor, weights: Tensor, size: int) -> Tensor:
    """Sum the slices of ``source`` along ``dim``, each times its weight, into ``size`` bins."""
    shape = [size if axis == dim else extent for axis, extent in enumerate(source.shape)]
    weighted = source * along(weights, dim, source.dim())
    spread = index if source.dim() == 1 else along(index, dim, source.dim()).expand_as(weighted)
    return weighted.new_zeros(shape).scatter_add_(dim, spread, weighted)


@wrap_torch_function(lambda values: (values,))  # Deferred rows answer without being gathered.
def is_finite(values: Tensor) -> bool:
    """Whether all the values are. A sum tells quickly, unless it overflows."""
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())
