"""Fuses gather, scale and scatter in a single pass of an unmodified model.

A gather of rows returns a placeholder without storage. Scaling it gives another placeholder, and
summing it by an index is one sparse product. Scaled input features wait likewise for the linear
layer that narrows them. Any other use makes the real tensor after all.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._replay import dense, pointwise
from captum_graph._replay.product import DTYPES, Patterns, aggregate
from captum_graph._replay.tape import gathers_rows, leaves, map_leaves, summing_index
from captum_graph.masking.primitives import METADATA, is_finite, weighted_sum

_LEAST_WIDTH = 8
FEATURE_WIDTH = 256
"""Wider tables are taken for input features."""

_SHAPE_ONLY = frozenset(["new_empty", "new_full", "new_ones", "new_zeros", "_version"])
_ATTRIBUTE = "_captum_graph_rows"


@dataclass(eq=False)
class _Rows:
    """``table[column]``, or all of the table, times the factors."""

    table: Tensor
    column: Tensor | None
    factors: tuple[Tensor, ...]
    versions: list[int]
    with_gradients: bool
    real: Tensor | None = None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.table, *(() if self.column is None else (self.column,)), *self.factors


class DeferredGathers(TorchFunctionMode):
    """Code that this mode cannot see reads NaN from a placeholder, and ``lost`` says so."""

    def __init__(self) -> None:
        super().__init__()
        self._patterns = Patterns()
        self._unused: set[_Rows] = set()
        self._stale = False

    def lost(self, output: Any) -> bool:
        """Whether a placeholder went out of sight, or what it stood for changed meanwhile."""
        spoiled = (_holds_nan(part) for part in leaves(output) if isinstance(part, Tensor))
        return self._stale or bool(self._unused) or any(spoiled)

    def resolve(self, value: Any) -> Any:
        """The real tensor, if the value is a placeholder."""
        rows = _rows_of(value)
        if rows is None:
            return value
        if rows.real is None:
            self._use(rows)
            taken = rows.table if rows.column is None else rows.table.index_select(0, rows.column)
            rows.real = math.prod(rows.factors, start=taken)
        return rows.real

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if func in METADATA:
            return func(*args, **kwargs)
        held = [rows for leaf in leaves((args, kwargs)) if (rows := _rows_of(leaf)) is not None]
        if held and all(rows.real is None for rows in held):
            name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
            if name in _SHAPE_ONLY or (name == "expand_as" and _rows_of(args[0]) is None):
                return func(*args, **kwargs)
            if func is is_finite:
                return all(map(is_finite, (held[0].table, *held[0].factors)))
            if len(held) == 1 and (fused := self._fuse(func, args, kwargs, held[0])) is not None:
                return fused
        if held:
            args, kwargs = map_leaves(self.resolve, (args, kwargs))
        if gathers_rows(name, args) and not kwargs and _is_wide(args[0]) and len(args[-1]) > 0:
            column = args[-1] if name == "index_select" else _wrapped(args[-1], len(args[0]))
            return self._defer(args[0], column, ())
        scales_features = name == "mul" and len(args) == 2 and _are_features(args[0])
        if scales_features and not kwargs and _scales_rows(args[1], args[0]):
            return self._defer(args[0], None, args[1:])
        if name == "tanh" and not (types or kwargs):
            return pointwise.tanh(*args)
        # With gradients, it would also compute the weights', which no one has asked for.
        if func is F.linear and not (torch.is_grad_enabled() or types or kwargs):
            return dense.linear(*args)
        return func(*args, **kwargs)

    def _fuse(self, func: Callable, args: tuple, kwargs: dict, rows: _Rows) -> Tensor | None:
        name, table = func.__name__, rows.table
        if name == "mul" and len(args) == 2:
            mine, factor = args if _rows_of(args[0]) else args[::-1]
            if not _scales_rows(factor, mine):
                return None
            self._use(rows)
            return self._defer(table, rows.column, (*rows.factors, factor))
        if rows.column is None:
            return self._project(func, args, rows) if not kwargs else None
        if func is weighted_sum and args[1] == 0 and _rows_of(args[0]):
            out, (index, weights, size) = None, args[2:]
        elif (found := summing_index(name, args, kwargs)) is not None and _rows_of(args[3]):
            out, index, weights, size = args[0], found, table.new_ones(len(found)), len(args[0])
        else:
            return None
        self._use(rows)
        pattern = self._patterns.of(index, rows.column, size, tuple(table.shape))
        total = aggregate(pattern, table, weights, *rows.factors)
        return total if out is None else out.add_(total) if name.endswith("_") else out + total

    def _project(self, func: Callable, args: tuple, rows: _Rows) -> Tensor | None:
        if func.__name__ not in ("linear", "matmul", "mm") or _rows_of(args[0]) is None:
            return None
        weight, bias = args[1], (*args, None)[2]
        if weight.dim() != 2 or weight.layout != torch.strided:
            return None
        self._use(rows)
        narrow = func(rows.table, weight)
        scaled = math.prod((factor.to(narrow.dtype) for factor in rows.factors), start=narrow)
        return scaled if bias is None else scaled + bias.to(narrow.dtype)

    def _defer(self, table: Tensor, column: Tensor | None, factors: tuple[Tensor, ...]) -> Tensor:
        rows = _Rows(table, column, factors, [], torch.is_grad_enabled())
        rows.versions = [part._version for part in rows.parts]
        count = len(table if column is None else column)
        placeholder = table.new_full((), torch.nan).expand(count, *table.shape[1:])
        setattr(placeholder, _ATTRIBUTE, rows)
        self._unused.add(rows)
        return placeholder

    def _use(self, rows: _Rows) -> None:
        self._unused.discard(rows)
        # Gradients are off inside a custom Function, which was handed the placeholder.
        self._stale |= rows.with_gradients != torch.is_grad_enabled()
        self._stale |= rows.versions != [part._version for part in rows.parts]


def _holds_nan(values: Tensor) -> bool:
    with torch._C.DisableTorchFunction():  # To a recording, this would be a choice of the model's.
        return bool(values.detach().sum().isnan())


def _rows_of(value: Any) -> _Rows | None:
    return getattr(value, _ATTRIBUTE, None) if type(value) is Tensor else None


def _is_wide(table: Tensor) -> bool:
    return table.dtype in DTYPES and table.shape[-1] >= _LEAST_WIDTH


def _are_features(table: Any) -> bool:
    dense = isinstance(table, Tensor) and table.layout == torch.strided and table.dtype in DTYPES
    return dense and table.dim() == 2 and table.shape[1] > FEATURE_WIDTH


def _wrapped(index: Tensor, size: int) -> Tensor:
    """Indexing counts negative positions from the end."""
    return torch.where(index < 0, index + size, index)


def _scales_rows(factor: Any, rows: Tensor) -> bool:
    """Whether the product has the shape and type of ``rows``, with one factor for all channels."""
    if not isinstance(factor, Tensor) or (factor.dtype, factor.dim()) != (rows.dtype, rows.dim()):
        return False
    fits = all(own in (1, extent) for own, extent in zip(factor.shape, rows.shape))
    return fits and factor.shape[-1] == 1 and factor.layout == torch.strided
