"""Loops over runs of rows, as in a linear layer per type, in time that grows only with the rows.

Each slice's gradient, and each recorded write into a slice, would else be as large as the whole.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.tape import Step, Tape


def join_writes(step: Step) -> Step | None:
    """``rows[start:stop] = values`` as a join, which takes in those of earlier writes."""
    if step.name != "__setitem__":
        return None
    rows, _, values = step.args
    if not isinstance(values, (Step, Tensor)) or values.dtype != step.dtype:
        return None
    if 0 in values.shape and isinstance(rows, Step):  # A type without rows.
        return rows
    if (run := _run(step)) is None or values.shape != (len(run), *step.shape[1:]):
        return None
    parts = [*_parts(rows, 0, run.start), values, *_parts(rows, run.stop, step.shape[0])]
    return step.like(torch.cat, parts)


def share_splits(tape: Tape) -> Tape:
    """Slices of one tensor that do not overlap, as the parts of one split."""
    slices: dict[Step, dict[Step, range]] = defaultdict(dict)
    for step in tape.steps:
        if step.name == "__getitem__" and (run := _run(step)):
            slices[step.args[0]][step] = run
    for source, runs in slices.items():
        ends = {end for run in runs.values() for end in (run.start, run.stop)}
        cuts = list(pairwise(sorted({0, *ends, source.shape[0]})))
        place = {range(*cut): number for number, cut in enumerate(cuts)}
        if len(runs) > 1 and all(run in place for run in runs.values()):
            split = Step(Tensor.split_with_sizes, (source, list(map(len, place))))
            for step, run in runs.items():
                step.func, step.args = operator.getitem, (split, place[run])
    return Tape(tape.input, tape.output)


def _run(step: Step) -> range | None:
    """The rows that the step indexes, if there are any, and they are consecutive."""
    rows, key = step.args[:2]
    consecutive = isinstance(key, slice) and key.step in (None, 1)
    return (range(rows.shape[0])[key] or None) if consecutive else None


def _parts(rows: Any, start: int, stop: int) -> list[Any]:
    """What ``rows[start:stop]`` is a join of."""
    start, stop = max(start, 0), min(stop, rows.shape[0])
    if start >= stop:
        return []
    if isinstance(rows, Tensor):
        return [rows[start:stop]]
    if rows.func is torch.cat and len(rows.args) == 1 and not rows.kwargs:
        joined = rows.args[0]
        if all(part.dtype == rows.dtype for part in joined):
            firsts = accumulate((part.shape[0] for part in joined), initial=0)
            return [
                p for part, at in zip(joined, firsts) for p in _parts(part, start - at, stop - at)
            ]
    shape = (stop - start, *rows.shape[1:])
    if shape == rows.shape:
        return [rows]
    return [Step(Tensor.__getitem__, (rows, slice(start, stop)), {}, shape, rows.dtype)]
