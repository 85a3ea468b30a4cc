"""Gather, scale and scatter as one sparse product, with no tensor of messages in between."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from captum_graph._ragged import pointers, sort_keys
from captum_graph.masking.primitives import quiet_sparse

DTYPES = (torch.float32, torch.float64)
_DENSE_UP_TO = 2**15


class Pattern:
    """Edges that carry row ``column[e]`` of a table to row ``index[e]`` of the result.

    Each of a row's ``heads`` is a row of its own in the sparse matrix.
    """

    def __init__(self, index: Tensor, column: Tensor, size: int, rows: int, heads: int) -> None:
        self.index, self.column, self.heads = index, column, heads
        self.shape = (size * heads, rows * heads)

    @property
    def is_small(self) -> bool:
        """Whether a dense matrix is quicker, since each sparse kernel has a fixed cost."""
        return self.shape[0] * self.shape[1] <= _DENSE_UP_TO

    @cached_property
    def matrix(self) -> _Matrix:
        row, column = self._entries()
        return _Matrix(row, column, *self.shape)

    @cached_property
    def dense_positions(self) -> Tensor:
        row, column = self._entries()
        return row * self.shape[1] + column

    def _entries(self) -> list[Tensor]:
        head = torch.arange(self.heads, device=self.index.device)
        return [(e[:, None] * self.heads + head).flatten() for e in (self.index, self.column)]


class Patterns:
    """Lets the layers of a model share the sorting of their edges."""

    def __init__(self) -> None:
        self._known: list[Pattern] = []

    def of(self, index: Tensor, column: Tensor, size: int, table: tuple[int, ...]) -> Pattern:
        new = Pattern(index, column, size, table[0], math.prod(table[1:-1]))
        for old in self._known:
            alike = (old.shape, old.heads) == (new.shape, new.heads)
            if alike and torch.equal(old.index, index) and torch.equal(old.column, column):
                return old
        self._known.append(new)
        return new


@wrap_torch_function(lambda *args: args[1:])  # One step on a replay tape.
def aggregate(pattern: Pattern, table: Tensor, weights: Tensor, *factors: Any) -> Tensor:
    """``weighted_sum`` of gathered rows, times factors that are the same for all channels."""
    return multiply(pattern, table, cell_values(pattern, table.shape[1:-1], weights, *factors))


def entry_values(heads: tuple[int, ...], weights: Tensor, *factors: Any) -> Tensor:
    """A number per edge and head, for rows of shape ``[*heads, channels]``."""
    values, several = weights, math.prod(heads) > 1
    if factors or several:
        values = weights.view(*weights.shape, *[1] * (len(heads) + 2 - weights.dim()))
    for factor in factors:
        values = values * factor
    return values.expand(-1, *heads, 1) if several else values


def cell_values(pattern: Pattern, heads: tuple[int, ...], weights: Tensor, *factors: Any) -> Tensor:
    """The same numbers as the matrix stores them."""
    values = entry_values(heads, weights, *factors)
    if pattern.is_small:
        cells = values.new_zeros(math.prod(pattern.shape))
        return cells.scatter_add_(0, pattern.dense_positions, values.flatten()).view(pattern.shape)
    return _Sort.apply(values.flatten(), pattern.matrix, True)


def multiply(pattern: Pattern, table: Tensor, cells: Tensor) -> Tensor:
    cells, flat = cells.to(table.dtype), table.flatten(0, -2)
    if pattern.is_small:
        # In place, which autocast leaves in the table's precision.
        rows = flat.new_empty(len(cells), flat.shape[1]).addmm_(cells, flat, beta=0)
    else:
        rows = _Product.apply(cells, flat.contiguous(), pattern.matrix)
    return rows if table.dim() == 2 else rows.view(-1, *table.shape[1:])


def dots(pattern: Pattern, queries: Tensor, keys: Tensor) -> Tensor:
    """Per edge and head, the inner product of its row of ``queries`` and its column's key."""
    rows = (each.reshape(-1, each.shape[-1]).contiguous() for each in (queries, keys))
    cells = _Dots.apply(*rows, pattern.matrix)
    return _Sort.apply(cells, pattern.matrix, False).view(-1, *keys.shape[1:-1])


class _Matrix:
    """The distinct cells of some entries, row by row."""

    def __init__(self, row: Tensor, column: Tensor, height: int, width: int) -> None:
        self.shape = (height, width)
        shift = width.bit_length()
        keys, order = sort_keys(row << shift | column, height << shift)
        cells, ranks = keys.unique_consecutive(return_inverse=True)
        self.cell_of_entry = torch.empty_like(order).scatter_(0, order, ranks)
        self.entry_of_cell = order if len(cells) == len(order) else None
        self.row, self.column = cells >> shift, cells & (1 << shift) - 1
        self.row_starts = pointers(self.row, height)
        self._zeros: dict[torch.dtype, Tensor] = {}

    @cached_property
    def transposed(self) -> tuple[Tensor, Tensor, Tensor]:
        """Column by column: where each starts, the cells' rows, and the cells."""
        order = sort_keys(self.column, self.shape[1])[1]
        return pointers(self.column, self.shape[1]), self.row.index_select(0, order), order

    def times(self, values: Tensor, dense: Tensor) -> Tensor:
        return _multiply(self.row_starts, self.column, values, dense)

    def transposed_times(self, values: Tensor, dense: Tensor) -> Tensor:
        starts, rows, order = self.transposed
        return _multiply(starts, rows, values.index_select(0, order), dense)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The cells of ``left @ right.T``."""
        if left.dtype not in self._zeros:
            zeros = left.new_zeros(len(self.column))
            with quiet_sparse():
                self._zeros[left.dtype] = torch.sparse_csr_tensor(
                    self.row_starts, self.column, zeros, self.shape, device=zeros.device
                )
        return torch.sparse.sampled_addmm(self._zeros[left.dtype], left, right.T, beta=0).values()


def _multiply(starts: Tensor, index: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    if not torch.is_grad_enabled():  # Detached, embedding_bag skips its own bookkeeping.
        values, dense = values.detach(), dense.detach()
    return F.embedding_bag(
        index, dense, starts, mode="sum", per_sample_weights=values, include_last_offset=True
    )


class _Sort(torch.autograd.Function):
    """From entries to their cells, or back: each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, matrix: _Matrix, to_cells: bool) -> Tensor:
        ctx.matrix, ctx.to_cells = matrix, to_cells
        if not to_cells:
            return values.index_select(0, matrix.cell_of_entry)
        if matrix.entry_of_cell is not None:
            return values.index_select(0, matrix.entry_of_cell)
        return values.new_zeros(len(matrix.column)).scatter_add_(0, matrix.cell_of_entry, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sort.apply(gradient, ctx.matrix, not ctx.to_cells), None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dense: Tensor, matrix: _Matrix) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(values, dense)
        return matrix.times(values, dense)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        matrix, (values, dense) = ctx.matrix, ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted, which the kernels lack.
            arriving = gradient[matrix.row]
            spread = torch.zeros_like(dense).index_add(0, matrix.column, arriving * values[:, None])
            return (arriving * dense[matrix.column]).sum(1), spread, None
        gradient = gradient.contiguous()
        return (
            matrix.sample(gradient, dense) if ctx.needs_input_grad[0] else None,
            matrix.transposed_times(values, gradient) if ctx.needs_input_grad[1] else None,
            None,
        )


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, matrix: _Matrix) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(left, right)
        return matrix.sample(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        matrix, (left, right), gradient = ctx.matrix, ctx.saved_tensors, gradient.contiguous()
        return (
            matrix.times(gradient, right) if ctx.needs_input_grad[0] else None,
            matrix.transposed_times(gradient, left) if ctx.needs_input_grad[1] else None,
            None,
        )
