"""Moves the gathers, sums and maxima that no sparse product took over onto sorted bins."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.bins import KnownBins, extreme, gather, scatter_sum
from captum_graph._replay.fusion import as_lookup, per_head
from captum_graph._replay.product import DTYPES
from captum_graph._replay.tape import Step, row_index
from captum_graph.masking.primitives import weighted_sum
from captum_graph.masking.softmax import shares, weighted_softmax

_BROADCAST_FROM = 16
"""The width from which broadcasting a column is quick."""


class Binning:
    def __init__(self) -> None:
        self._known = KnownBins()

    def __call__(self, step: Step) -> Step:
        short = all(each.is_short for each in (step, *step.sources()))
        if short or step.dtype not in DTYPES or math.prod(step.shape[1:]) < 2 or 0 in step.shape:
            return step
        if (found := as_lookup(step)) is not None and isinstance(found[0], Step):
            rows = self._on_bins(gather, found[1], found[0].shape[0], _flat(found[0]), step)
        elif step.func is weighted_sum and step.args[1] == 0 and len(step.args[2]) > 0:
            messages, _, index, weights, size = step.args
            flat = _flat(messages)
            weighted = Step(
                torch.mul, (flat, per_head(weights, flat.shape[1])), {}, flat.shape, step.dtype
            )
            rows = self._on_bins(scatter_sum, index, size, weighted, step)
        elif step.func is weighted_softmax:
            logits, weights, index, size = step.args
            flat = _flat(logits)
            each = per_head(weights, flat.shape[1] if flat.shape[1] < _BROADCAST_FROM else 1)
            rows = self._on_bins(shares, index, size, flat, step, each)
        elif step.name == "scatter_reduce" and (index := _extreme_index(step)) is not None:
            out, how = step.args[0].flatten(1), step.args[4]
            worst = -torch.inf if how == "amax" else torch.inf
            start = (
                out if step.kwargs.get("include_self", True) else out.index_fill(0, index, worst)
            )
            rows = self._on_bins(
                extreme, index, len(out), _flat(step.args[3]), step, how, start, out
            )
        else:
            return step
        return rows if rows.shape == step.shape else step.like(Tensor.reshape, rows, step.shape)

    def _on_bins(
        self, func: Any, index: Tensor, size: int, rows: Any, result: Step, *rest: Any
    ) -> Step:
        bins = self._known.of(index, size)
        return Step(func, (bins, rows, *rest), {}, (result.shape[0], rows.shape[1]), result.dtype)


def _flat(rows: Any) -> Any:
    shape = (rows.shape[0], math.prod(rows.shape[1:]))
    if not isinstance(rows, Step):
        return rows.reshape(shape)
    rows = rows.args[0] if rows.name == "reshape" else rows
    return (
        rows if rows.shape == shape else Step(Tensor.reshape, (rows, shape), {}, shape, rows.dtype)
    )


def _extreme_index(step: Step) -> Tensor | None:
    """The bin of each row, if the scatter takes the largest or least of rows into a constant."""
    if len(step.args) != 5:
        return None
    out, dim, index, rows, how = step.args
    if dim % len(step.shape) or how not in ("amax", "amin") or not isinstance(out, Tensor):
        return None
    whole_rows = index.shape == rows.shape and rows.shape[1:] == step.shape[1:]
    return row_index(index, rows) if whole_rows and rows.shape[0] > 0 else None
