"""Rewrites steps into the few forms that have rules."""

from __future__ import annotations

import torch
from torch import Tensor

from captum_graph._replay.optimise import Sharing
from captum_graph._replay.product import DTYPES, Pattern, aggregate, entry_values
from captum_graph._replay.rowwise import bin_index
from captum_graph._replay.tape import Step, is_position_vector, split_part
from captum_graph.masking.primitives import weighted_sum


class Forms(Sharing):
    def __call__(self, step: Step) -> Step:
        if step.func is not aggregate:
            step = _as_slice(step) or step
            return _as_gather(step) or _as_product(step) or step
        pattern, table, *values = step.args
        if len(values) == 1 and pattern.heads == 1:
            return step
        # One number per edge and head, which layers may share.
        heads = tuple(table.shape[1:-1])
        shape = (len(pattern.index), *heads, 1)
        weights = Step(entry_values, (heads, *values), {}, shape, step.dtype)
        shared = super().__call__(weights) if weights.sources() else entry_values(*weights.args)
        return step.like(aggregate, pattern, table, shared)


def _as_slice(step: Step) -> Step | None:
    if (part := split_part(step)) is None:
        return None
    source, dim, key = part
    return step.like(Tensor.__getitem__, source, (*[slice(None)] * dim, key) if dim else key)


def _as_gather(step: Step) -> Step | None:
    """A slice of rows, or a copy into some."""
    source, *rest = step.args
    if step.name == "__getitem__" and isinstance(rest[0], slice):
        index = _numbers(source)[rest[0]]
    elif (
        step.name == "index_copy"
        and len(rest) == 3
        and rest[0] == 0
        and is_position_vector(rest[1])
    ):
        index = _numbers(source).index_copy(0, rest[1], _numbers(rest[2]) + step.shape[0])
        shape = (step.shape[0] + len(rest[1]), *step.shape[1:])
        source = Step(torch.cat, ([source, rest[2]],), {}, shape, step.dtype)
    else:
        return None
    return step.like(Tensor.index_select, source, 0, index.contiguous())


def _as_product(step: Step) -> Step | None:
    """A sum of one number per edge, such as a degree, which a hub then need not redo."""
    index = bin_index(step) if len(step.shape) == 1 and step.dtype in DTYPES else None
    if index is None or step.name == "scatter_reduce" or step.kwargs:
        return None
    first, terms = step.args[0], step.args[3]
    if step.func is weighted_sum:
        terms = Step(torch.mul, (first, terms), {}, (len(index),), step.dtype)
    elif not isinstance(terms, Step):
        return None
    size, one = step.shape[0], torch.ones(1, 1, dtype=step.dtype, device="cpu")
    pattern = Pattern(index, torch.zeros_like(index), size, 1, 1)
    column = Step(aggregate, (pattern, one, terms), {}, (size, 1), step.dtype)
    total = step.like(Tensor.reshape, column, step.shape)
    return total if step.func is weighted_sum else step.like(torch.add, first, total)


def _numbers(rows: Step | Tensor) -> Tensor:
    return torch.arange(rows.shape[0], device="cpu")
