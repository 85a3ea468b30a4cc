"""Sparse matrices whose stored values are edges.

The model holds a real sparse tensor with the right pattern. Its values live beside it, as dense
entries, so that gradients never pass through torch's sparse kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_graph._ragged import expand_ranges
from captum_graph.masking.primitives import along
from captum_graph.masking.reductions import reduce_edges
from captum_graph.masking.state import Kind, MaskState

CONSTRUCTORS = {
    "sparse_coo_tensor": ("indices", "values"),
    "sparse_csr_tensor": ("crow_indices", "col_indices", "values"),
    "sparse_csc_tensor": ("ccol_indices", "row_indices", "values"),
}
POINTER_CARRIERS = frozenset(["detach", "diff", "long", "repeat_interleave", "view"])
_LAYOUTS = {
    "coalesce": torch.sparse_coo,
    "to_sparse": torch.sparse_coo,
    "to_sparse_coo": torch.sparse_coo,
    "to_sparse_csr": torch.sparse_csr,
    "to_sparse_csc": torch.sparse_csc,
}
_REDUCTIONS = {"max": "amax", "min": "amin"}
_METADATA = frozenset(
    """__get__ __len__ _coalesced_ _nnz dense_dim dim is_coalesced is_floating_point numel
    size sparse_dim""".split()
)


class Entries(NamedTuple):
    row: Tensor
    column: Tensor
    ids: Tensor
    values: Tensor


def construct(state: MaskState, func: Callable, args: tuple, kwargs: dict) -> Any:
    """Make a sparse matrix, and remember its entries if its indices are edges."""
    names = CONSTRUCTORS[func.__name__]
    named = dict(zip(names, args)) | kwargs
    index, values = named[names[-2]], named[names[-1]]
    if index not in state.provenance or (index.dim() == 2 and len(index) != 2):
        return NotImplemented
    options = {name: value for name, value in kwargs.items() if name not in names}
    structure = [named[name] for name in names[:-1]]
    matrix = func(*structure, torch.ones_like(values), *args[len(names) :], **options)
    ids = state.provenance.ids(index)
    ids = ids.amax(0) if ids.dim() == 2 else ids
    entries = Entries(*_pattern(matrix), ids, values.to(matrix.dtype))
    return state.note(matrix, Kind.SPARSE, lambda: entries)


def apply(state: MaskState, func: Callable, args: tuple, kwargs: dict) -> Any:
    """Run an operation of which some argument is a followed sparse matrix."""
    name, matrix = func.__name__, args[0]
    other = args[1] if len(args) > 1 else None
    if name == "__get__" and func.__self__.__name__ in ("T", "mT"):  # type: ignore[attr-defined]
        name = "t"
    if name in _METADATA:
        return func(*args, **kwargs)
    if isinstance(matrix, Tensor) and matrix.layout != torch.strided:
        entries = _entries(state, matrix)
        row, column, ids, values = entries
        shape, layout = matrix.shape[:2], matrix.layout
        if name in ("values", "_values"):
            return values
        if name in ("indices", "_indices", "col_indices", "row_indices"):
            return state.provenance.track(func(matrix).clone(), ids)
        if name in ("crow_indices", "ccol_indices"):
            return state.note(func(matrix).clone(), Kind.POINTERS, lambda: ids)
        if name in _LAYOUTS:
            return _assemble(state, entries, shape, kwargs.get("layout") or _LAYOUTS[name])
        if name in ("t", "transpose"):
            flipped = Entries(column, row, ids, values)
            return _assemble(state, flipped, shape[::-1], func(*args, **kwargs).layout)
        if name in ("clone", "detach", "double", "float", "to") or (
            name in ("mul", "div") and isinstance(other, (int, float))
        ):
            changed = entries._replace(values=func(values, *args[1:], **kwargs))
            return state.note(func(*args, **kwargs), Kind.SPARSE, lambda: changed)
        if name == "index_select" and len(args) == 3:
            return _select(state, entries, shape, args[1] % 2, args[2])
        if isinstance(other, Tensor) and name in ("matmul", "mm", "spmm", "_sparse_mm"):
            if other.layout != torch.strided:
                product = _multiply(state, entries, _entries(state, other))
                return _assemble(state, product, (shape[0], other.shape[1]), layout)
            return _aggregate(state, entries, shape[0], other, *args[2:], **kwargs)
        if isinstance(other, Tensor) and name == "add" and other.layout != torch.strided:
            both = Entries(*map(torch.cat, zip(entries, _entries(state, other))))
            return _assemble(state, both, shape, layout)
    return func(*(_weighted(state, value) for value in args), **kwargs)


def follow_pointers(state: MaskState, name: str, args: tuple, result: Any) -> None:
    """Pointers that are expanded into an index give one position per entry."""
    note = state.noted(args[:2][-1] if name == "repeat_interleave" else args[0], Kind.POINTERS)
    if note is not None and name != "repeat_interleave":
        state.note(result, Kind.POINTERS, note.companion)
    elif note is not None and result.shape == note.companion().shape:
        state.provenance.track(result, note.companion())


def segment_reduce(
    state: MaskState, data: Tensor, reduce: str, *, offsets: Any = None, **options: Any
) -> Any:
    """A reduction over the rows of a sparse matrix, given by their pointers."""
    note = state.noted(offsets, Kind.POINTERS)
    if note is None or options.get("axis") or len(data) == 0:
        return NotImplemented
    rows, out = (
        torch.repeat_interleave(offsets.diff().long()),
        data.new_zeros(len(offsets) - 1, *data.shape[1:]),
    )
    reduce = _REDUCTIONS.get(reduce, reduce)
    return reduce_edges(state, out, 0, rows, note.companion(), data, reduce, reduce == "sum")


def _pattern(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.layout == torch.sparse_coo:
        return matrix._indices()[0], matrix._indices()[1]
    if matrix.layout == torch.sparse_csr:
        return torch.repeat_interleave(
            matrix.crow_indices().diff().long()
        ), matrix.col_indices().long()
    return matrix.row_indices().long(), torch.repeat_interleave(matrix.ccol_indices().diff().long())


def _entries(state: MaskState, matrix: Tensor) -> Entries:
    note = state.noted(matrix, Kind.SPARSE)
    if note is not None:
        return note.companion()
    matrix = matrix.to_sparse_coo().coalesce()
    row, column = matrix.indices()
    return Entries(row, column, torch.zeros_like(row), matrix.values())


def _assemble(state: MaskState, entries: Entries, shape: Any, layout: torch.layout) -> Tensor:
    """Sort entries into a matrix, adding up those that share a cell."""
    row, column, ids, values = entries
    cells = column * shape[0] + row if layout == torch.sparse_csc else row * shape[1] + column
    distinct, group = cells.unique(return_inverse=True)
    first = torch.empty_like(distinct).scatter_(0, group, torch.arange(len(row), device=row.device))
    if len(distinct) == len(cells):
        ids, values = ids[first], values[first]
    else:
        ids, shares = state.merge(ids, group, len(distinct))
        values = values * along(state.weights_of(shares), 0, values.dim()).to(values.dtype)
        values = values.new_zeros(len(distinct), *values.shape[1:]).index_add(0, group, values)
    merged = Entries(row[first], column[first], ids, values)
    matrix = _native(merged, torch.ones_like(values), shape, layout)
    return state.note(matrix, Kind.SPARSE, lambda: merged)


def _native(entries: Entries, values: Tensor, shape: Any, layout: torch.layout) -> Tensor:
    indices, size = torch.stack([entries.row, entries.column]), (*shape, *values.shape[1:])
    matrix = torch.sparse_coo_tensor(indices, values, size, check_invariants=False).coalesce()
    return matrix if layout == torch.sparse_coo else matrix.to_sparse(layout=layout)


def _weighted(state: MaskState, value: Any) -> Any:
    """For operations without a rule: the matrix with its masks multiplied into its values."""
    if not state.noted(value, Kind.SPARSE):
        return value
    entries = _entries(state, value)
    weights = along(state.weights_of(entries.ids), 0, entries.values.dim()).to(value.dtype)
    values = state.scale_messages(entries.values * weights, entries.ids)
    return _native(entries, values, value.shape[:2], value.layout)


def _select(state: MaskState, entries: Entries, shape: Any, dim: int, index: Tensor) -> Tensor:
    position, chosen = _matches(index, entries[dim])
    parts = [part[chosen] for part in entries]
    parts[dim] = position
    size = (len(index), shape[1]) if dim == 0 else (shape[0], len(index))
    return _assemble(state, Entries(*parts), size, torch.sparse_coo)


def _multiply(state: MaskState, left: Entries, right: Entries) -> Entries:
    """Every path of two entries. It exists as far as both of them do."""
    first, second = _matches(left.column, right.row)
    ids = state.derive(lambda values: values(left.ids[first]) * values(right.ids[second]))
    values = left.values[first] * right.values[second]
    return Entries(left.row[first], right.column[second], ids, values)


def _matches(wanted: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """All pairs of positions at which ``wanted`` and ``keys`` are equal."""
    ordered, order = keys.sort(stable=True)
    starts = torch.searchsorted(ordered, wanted.contiguous())
    stops = torch.searchsorted(ordered, wanted.contiguous(), right=True)
    position, found = expand_ranges(starts, stops - starts)
    return position, order[found]


def _aggregate(
    state: MaskState, entries: Entries, size: int, dense: Tensor, reduce: str = "sum"
) -> Tensor:
    messages = dense.index_select(0, entries.column) * along(entries.values, 0, dense.dim())
    messages = state.scale_messages(messages, entries.ids)
    reduce = _REDUCTIONS.get(reduce, reduce)
    out = messages.new_zeros(size, *dense.shape[1:])
    with state.library_layer():
        return reduce_edges(
            state, out, 0, entries.row, entries.ids, messages, reduce, reduce == "sum"
        )
