"""Gathers and scatters of rows by a fixed index, which is sorted once.

Torch's scatters of whole rows sort the index on every call.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._ragged import Groups


class Bins(Groups):
    def __init__(self, index: Tensor, size: int) -> None:
        super().__init__(index, size)
        self.index = index

    def reduce(self, rows: Tensor, mode: str) -> Tensor:
        """The ``"sum"`` or ``"max"`` of each bin's rows, without a gradient. An empty bin has 0."""
        return F.embedding_bag(self.elements, rows.detach().contiguous(), self.starts, mode=mode)


class _Move(torch.autograd.Function):
    """From bins to their rows, or back: each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, bins: Bins, to_rows: bool) -> Tensor:
        ctx.bins, ctx.to_rows = bins, to_rows
        return values.index_select(0, bins.index) if to_rows else bins.reduce(values, "sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(gradient, ctx.bins, not ctx.to_rows), None, None


def gather(bins: Bins, table: Tensor) -> Tensor:
    return _Move.apply(table, bins, True)


def scatter_sum(bins: Bins, rows: Tensor, weights: Tensor) -> Tensor:
    return _Move.apply(rows * weights[:, None], bins, False)
