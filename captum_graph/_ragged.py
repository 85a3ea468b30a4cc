"""Vectorised operations on groups of unequal size."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def starts_of(counts: Tensor) -> Tensor:
    """Where each group begins, when groups of these sizes lie end to end."""
    return counts.cumsum(0) - counts


def pointers(group: Tensor, size: int) -> Tensor:
    """Where each of ``size`` groups begins once they are in order, and then the total."""
    return F.pad(group.bincount(minlength=size).cumsum(0), (1, 0))


def share_of(counts: Tensor, fraction: float) -> Tensor:
    """``ceil(fraction * counts)``. In floating point, 0.1 * 30 lies just above 3."""
    return (counts.double() * fraction - 1e-9).ceil().long()


def expand_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Every member of the ranges ``start, ..., start + count - 1``: its range, and its value."""
    group = torch.repeat_interleave(counts)
    steps = torch.arange(len(group), device=starts.device)
    return group, steps + (starts - starts_of(counts)).index_select(0, group)


def sort_keys(keys: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """``keys.sort(stable=True)``, for int64 from 0 up to ``bound``.

    NumPy sorts values several times faster, so each key carries its position in its low bits.
    """
    bits = keys.shape[0].bit_length()
    if not keys.is_cpu or bits < 11 or bound.bit_length() + bits > 63:
        return keys.sort(stable=True)
    values = keys.numpy()
    if (values[:-1] <= values[1:]).all():
        return keys, torch.arange(len(values), device=keys.device)
    packed = np.sort(values << bits | np.arange(len(values)))
    return torch.from_numpy(packed >> bits), torch.from_numpy(packed & (1 << bits) - 1)


def descending_order(values: Tensor) -> Tensor:
    """The stable one. The bits of single precision sort as integers, which is far quicker."""
    if values.dtype != torch.float32:
        return values.argsort(descending=True, stable=True)
    bits = (values + 0.0).view(torch.int32).long()  # Adding turns -0 into 0.
    return sort_keys(torch.where(bits < 0, bits + 2**32, 2**31 - 1 - bits), 2**32)[1]


def inverse(order: Tensor) -> Tensor:
    """Where each element stands in a permutation."""
    steps = torch.arange(order.shape[0], device=order.device)
    return torch.empty_like(order).scatter_(0, order, steps)


def rank_within(group: Tensor, size: int) -> Tensor:
    """How many earlier elements belong to the same one of ``size`` groups."""
    steps = torch.arange(len(group), device=group.device)
    if size == 1:
        return steps
    ordered, order = sort_keys(group, size)
    ranks = steps - starts_of(group.bincount(minlength=size)).index_select(0, ordered)
    return torch.empty_like(ranks).index_copy_(0, order, ranks)


def sum_by(group: Tensor, values: Tensor, size: int) -> Tensor:
    """Add up the last dimension of ``values`` by group."""
    return values.new_zeros(*values.shape[:-1], size).index_add(-1, group, values)


class Groups:
    """Looks up the elements that have given keys, in time proportional to the answer."""

    def __init__(self, keys: Tensor, size: int, elements: Tensor | None = None) -> None:
        order = sort_keys(keys, size)[1]
        self.elements = order if elements is None else elements[order]
        self.counts = keys.bincount(minlength=size)
        self.starts = starts_of(self.counts)

    def members(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """For every element of every key: the position in ``keys``, and the element."""
        position, found = expand_ranges(self.starts[keys], self.counts[keys])
        return position, self.elements.index_select(0, found)
