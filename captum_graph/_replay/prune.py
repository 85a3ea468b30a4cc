"""Computes only the rows that the output needs.

A target node needs one row of the last layer, its neighbours' rows of the one before, and so on.
The demand is traced back through steps that treat rows separately; any other step gets them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.rowwise import bin_index, gather_index, on_bins, on_rows
from captum_graph._replay.tape import Step, Tape, map_leaves
from captum_graph.masking.softmax import weighted_softmax

_WORTHWHILE = 0.8

Rows = Tensor | None
"""Sorted row numbers, or ``None`` for all."""

Take = Callable[[Any, Tensor], Any]
"""Gives some rows of an argument."""


def prune(tape: Tape) -> Tape:
    demands: dict[Step, list[Rows]] = {tape.output: [None]}
    computed: dict[Step, Rows] = {tape.input: None}

    def demand(value: Any, rows: Rows) -> None:
        if isinstance(value, Step):
            demands.setdefault(value, []).append(rows)

    for step in reversed(tape.steps):
        rows = _union(demands[step], step)
        narrowed = _narrow(step, rows, demand)
        computed[step] = None if narrowed is None else rows
        for source in (step if narrowed is None else narrowed).sources():
            demand(source, None)

    done = {tape.input: tape.input}

    def take(value: Any, rows: Tensor) -> Any:
        if not isinstance(value, Step):  # Left as a step, for a sparse product to take over.
            shape = (len(rows), *value.shape[1:])
            gather = Step(Tensor.index_select, (value, 0, rows), {}, shape, value.dtype)
            return (
                gather if value.dim() > 1 and value.shape[-1] > 1 else value.index_select(0, rows)
            )
        held = computed[value]
        positions = rows if held is None else torch.searchsorted(held, rows)
        taken = done[value]
        if not torch.equal(positions, torch.arange(taken.shape[0], device=rows.device)):
            shape = (len(rows), *taken.shape[1:])
            taken = Step(Tensor.index_select, (taken, 0, positions), {}, shape, taken.dtype)
        return taken

    def current(leaf: Any) -> Any:
        return done.get(leaf, leaf) if isinstance(leaf, Step) else leaf

    for step in tape.steps:
        new = _narrow(step, computed[step], take) or step
        args, kwargs = map_leaves(current, (new.args, new.kwargs))
        done[step] = (
            args[0] if new.func is _same else Step(new.func, args, kwargs, new.shape, new.dtype)
        )
    return Tape(tape.input, done[tape.output])


def _same(value: Tensor) -> Tensor:
    return value


def _union(demands: list[Rows], step: Step) -> Rows:
    some = [rows for rows in demands if rows is not None]
    if len(some) < len(demands) or not step.shape:
        return None
    rows = _marked(torch.cat(some), step.shape[0]).nonzero().squeeze(1)
    if step.func is weighted_softmax:  # An entry needs all those of its bin.
        bins, size = step.args[2:]
        rows = _into(bins[rows], size, bins)[0]
    return rows if 0 < len(rows) < _WORTHWHILE * step.shape[0] else None


def _marked(rows: Tensor, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.bool, device=rows.device).index_fill_(0, rows, True)


def _narrow(step: Step, rows: Rows, take: Take) -> Step | None:
    """The step for only these rows, with its arguments cut by ``take``, if that can be done."""
    args = step.args
    if (index := gather_index(step)) is not None:
        index = index if rows is None else index[rows]
        return Step(_same, (take(args[0], index),), {}, (len(index), *step.shape[1:]), step.dtype)
    if rows is None:
        return None
    if step.func is weighted_softmax:
        used, index = args[2][rows].unique(return_inverse=True)
        args = (take(args[0], rows), take(args[1], rows), index, len(used))
        return Step(step.func, args, {}, (len(rows), *step.shape[1:]), step.dtype)
    if (bins := bin_index(step)) is None:
        return on_rows(step, len(rows), lambda value: take(value, rows))
    entries, index = _into(rows, step.shape[0], bins)
    return on_bins(
        step, len(rows), index, lambda value: take(value, entries), lambda value: take(value, rows)
    )


def _into(rows: Tensor, count: int, index: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of a scatter into ``count`` bins that land in ``rows``, and where among them."""
    wanted = _marked(rows, count)
    entries = wanted.index_select(0, index).nonzero().squeeze(1)
    return entries, (wanted.cumsum(0) - 1).index_select(0, index.index_select(0, entries))
