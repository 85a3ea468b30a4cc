"""Gathers and scatters of rows by a fixed index, which is sorted once.

Torch's scatters of whole rows sort the index on every call.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._ragged import Groups

_SCATTERED_FROM = 16
"""The width from which torch's scatter has a vectorised kernel."""


class Bins(Groups):
    def __init__(self, index: Tensor, size: int) -> None:
        super().__init__(index, size)
        self.index, self.size = index.contiguous(), size  # Else scatters take a slow path.

    def sum(self, rows: Tensor) -> Tensor:
        """Of each bin's rows, without a gradient."""
        return F.embedding_bag(self.elements, rows.detach().contiguous(), self.starts, mode="sum")

    def extreme(self, start: Tensor, rows: Tensor, how: str) -> Tensor:
        """The ``"amax"`` or ``"amin"`` of each bin's rows and its row of ``start``."""
        if rows.shape[1] >= _SCATTERED_FROM:
            return start.scatter_reduce(0, self.index[:, None].expand_as(rows), rows, how)
        ordered = rows.index_select(0, self.elements)
        found = torch.segment_reduce(ordered, how[1:], lengths=self.counts, unsafe=True)
        return found.maximum(start) if how == "amax" else found.minimum(start)


class KnownBins:
    """Lets the steps of a tape share the sorting of equal indices."""

    def __init__(self) -> None:
        self._known: list[Bins] = []

    def of(self, index: Tensor, size: int) -> Bins:
        alike = (b for b in self._known if b.size == size and torch.equal(b.index, index))
        if (bins := next(alike, None)) is None:
            self._known.append(bins := Bins(index, size))
        return bins


class _Move(torch.autograd.Function):
    """From bins to their rows, or back: each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, bins: Bins, to_rows: bool) -> Tensor:
        ctx.bins, ctx.to_rows = bins, to_rows
        return values.index_select(0, bins.index) if to_rows else bins.sum(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(gradient, ctx.bins, not ctx.to_rows), None, None


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, bins: Bins, how: str, start: Tensor, out: Tensor) -> Tensor:
        ctx.bins, found = bins, bins.extreme(start, rows, how)
        ctx.save_for_backward(rows, found, out)
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bins, (rows, found, out) = ctx.bins, (each.detach() for each in ctx.saved_tensors)
        # Compared in place, since torch's kernels for booleans are several times slower.
        wins = found.index_select(0, bins.index).eq_(rows)
        # As in torch, ties share the gradient, and `out` takes a share even if it was left out.
        winners = bins.sum(wins).add_(found.clone().eq_(out))
        return wins.mul_(gather(bins, gradient / winners)), None, None, None, None


def extreme(bins: Bins, rows: Tensor, how: str, start: Tensor, out: Tensor) -> Tensor:
    """``out.scatter_reduce``. ``start`` is ``out``, without the rows that are left out."""
    return _Extreme.apply(rows, bins, how, start, out)


def gather(bins: Bins, table: Tensor) -> Tensor:
    return _Move.apply(table, bins, True)


def scatter_sum(bins: Bins, rows: Tensor) -> Tensor:
    return _Move.apply(rows, bins, False)
