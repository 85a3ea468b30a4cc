"""Gather, scale and scatter as one sparse product, with no tensor of messages in between."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class SparseProduct:
    """``out[row[e]] += values[e] * dense[column[e]]``, for a fixed pattern and changing values."""

    __name__ = "sparse_product"

    def __init__(self, row: Tensor, column: Tensor, height: int, width: int) -> None:
        self.shape = (height, width)
        cells, self.cell_of_entry = (row * width + column).unique(return_inverse=True)
        row, self.column = cells // width, cells % width
        self.row_starts = _starts(row, height)
        self.by_column = self.column.argsort(stable=True)
        self.transposed_row = row[self.by_column]
        self.column_starts = _starts(self.column, width)
        self._pattern: Tensor | None = None

    def __call__(self, values: Tensor, dense: Tensor) -> Tensor:
        merged = values.new_zeros(len(self.column)).index_add(0, self.cell_of_entry, values)
        return _Product.apply(merged.to(dense.dtype), dense.contiguous(), self)

    def pattern(self, like: Tensor) -> Tensor:
        if self._pattern is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Torch announces that CSR is in beta.
                self._pattern = torch.sparse_csr_tensor(
                    self.row_starts, self.column, like.new_zeros(len(self.column)), self.shape
                )
        return self._pattern


def _starts(index: Tensor, size: int) -> Tensor:
    return F.pad(index.bincount(minlength=size).cumsum(0), (1, 0))


def _multiply(starts: Tensor, index: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    # Detached, embedding_bag skips the bookkeeping for its own backward pass.
    return F.embedding_bag(
        index,
        dense.detach(),
        starts,
        mode="sum",
        per_sample_weights=values.detach(),
        include_last_offset=True,
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dense: Tensor, product: SparseProduct) -> Tensor:
        ctx.product = product
        ctx.save_for_backward(values, dense)
        return _multiply(product.row_starts, product.column, values, dense)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        product, (values, dense) = ctx.product, ctx.saved_tensors
        gradient = gradient.contiguous()
        for_values = for_dense = None
        if ctx.needs_input_grad[0]:
            pattern = product.pattern(dense)
            for_values = torch.sparse.sampled_addmm(pattern, gradient, dense.T, beta=0).values()
        if ctx.needs_input_grad[1]:
            transposed = values.index_select(0, product.by_column)
            for_dense = _multiply(
                product.column_starts, product.transposed_row, transposed, gradient
            )
        return for_values, for_dense, None
