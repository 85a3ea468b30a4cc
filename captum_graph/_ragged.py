"""Vectorised operations on groups of unequal size."""

from __future__ import annotations

import torch
from torch import Tensor


def starts_of(counts: Tensor) -> Tensor:
    """Where each group begins, when groups of these sizes lie end to end."""
    return counts.cumsum(0) - counts


def share_of(counts: Tensor, fraction: float) -> Tensor:
    """``ceil(fraction * counts)``. In floating point, 0.1 * 30 lies just above 3."""
    return (counts.double() * fraction - 1e-9).ceil().long()


def expand_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Every member of the ranges ``start, ..., start + count - 1``: its range, and its value."""
    group = torch.repeat_interleave(counts)
    steps = torch.arange(len(group), device=starts.device)
    return group, steps + (starts - starts_of(counts)).index_select(0, group)


def rank_within(group: Tensor, size: int) -> Tensor:
    """How many earlier elements belong to the same one of ``size`` groups."""
    steps = torch.arange(len(group), device=group.device)
    if size == 1:
        return steps
    ordered, order = group.sort(stable=True)
    ranks = steps - starts_of(group.bincount(minlength=size)).index_select(0, ordered)
    return torch.empty_like(ranks).index_copy_(0, order, ranks)


def sum_by(group: Tensor, values: Tensor, size: int) -> Tensor:
    """Add up the last dimension of ``values`` by group."""
    return values.new_zeros(*values.shape[:-1], size).index_add(-1, group, values)


class Groups:
    """Looks up the elements that have given keys, in time proportional to the answer."""

    def __init__(self, keys: Tensor, size: int, elements: Tensor | None = None) -> None:
        order = keys.argsort(stable=True)
        self.elements = order if elements is None else elements[order]
        self.counts = keys.bincount(minlength=size)
        self.starts = starts_of(self.counts)

    def members(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """For every element of every key: the position in ``keys``, and the element."""
        position, found = expand_ranges(self.starts[keys], self.counts[keys])
        return position, self.elements[found]
