"""Turns the masked sums on a tape into sparse products, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.product import DTYPES, Patterns, aggregate
from captum_graph._replay.tape import Step, is_position_vector
from captum_graph.masking.primitives import weighted_sum


def unfused(step: Step) -> Step:
    """A sparse product as the gather, scaling and sum that other rewrites understand."""
    if step.func is not aggregate:
        return step
    pattern, table, weights, *factors = step.args
    shape = (len(pattern.index), *step.shape[1:])
    messages = Step(Tensor.index_select, (table, 0, pattern.column), {}, shape, step.dtype)
    for factor in factors:
        messages = Step(Tensor.mul, (messages, factor), {}, shape, step.dtype)
    return step.like(weighted_sum, messages, 0, pattern.index, weights, step.shape[0])


class Fusion:
    """Replaces a masked sum of scaled neighbours with a sparse product."""

    def __init__(self) -> None:
        self._patterns = Patterns()

    def __call__(self, step: Step) -> Step:
        if step.func is not weighted_sum or step.dtype not in DTYPES:
            return step
        messages, dim, index, weights, size = step.args
        if dim != 0 or len(step.shape) < 2 or step.shape[-1] < 2 or 0 in messages.shape:
            return step
        factors = []
        while (scaled := _split_scale(messages)) is not None:
            messages, factor = scaled
            factors.append(factor)
        products = [
            step.like(
                aggregate,
                self._patterns.of(index, column, size, tuple(table.shape)),
                table,
                weights,
                *factors,
            )
            for table, column in _tables(messages, index.device)
        ]
        return products[0] if len(products) == 1 else step.like(torch.add, *products)


def is_uniform(factor: Any) -> bool:
    """Whether a factor is the same for all channels."""
    return not isinstance(factor, (Step, Tensor)) or factor.shape[-1:] in ((), (1,))


def _split_scale(messages: Any) -> tuple[Any, Any] | None:
    """``messages * factor``, where the factor is the same for all channels."""
    if isinstance(messages, Step) and messages.name == "mul" and len(messages.args) == 2:
        for rest, factor in (messages.args, messages.args[::-1]):
            if _is_like(rest, messages) and is_uniform(factor):
                return rest, factor
    return None


def _is_like(value: Any, step: Step) -> bool:
    return isinstance(value, (Step, Tensor)) and (value.shape, value.dtype) == (
        step.shape,
        step.dtype,
    )


def _tables(messages: Any, device: torch.device) -> list[tuple[Any, Tensor]]:
    """Tables and their rows that add up to the messages: a neighbour's, and perhaps a bond's."""
    is_sum = isinstance(messages, Step) and messages.name == "add" and not messages.kwargs
    if is_sum and all(_is_like(term, messages) for term in messages.args):
        found = [lookup for lookup in map(_as_lookup, messages.args) if lookup is not None]
        if len(found) == 2:
            return found
    return [_as_lookup(messages) or (messages, torch.arange(messages.shape[0], device=device))]


def _as_lookup(messages: Any) -> tuple[Any, Tensor] | None:
    if isinstance(messages, Tensor):
        return _distinct_rows(messages)
    if messages.name == "index_select" and len(messages.args) == 3:
        table, dim, column = messages.args
        if dim % len(table.shape) == 0 and is_position_vector(column):
            return table, column
    return None


def _distinct_rows(values: Tensor) -> tuple[Tensor, Tensor] | None:
    """A short table of a constant's rows, if they repeat as the embeddings of bonds do."""
    rows = values.flatten(1)
    probe = torch.arange(rows.shape[1]).to(rows).cos()
    hashes, column = (rows @ probe).unique(return_inverse=True)
    if 4 * len(hashes) > len(rows):
        return None
    numbers = torch.arange(len(rows), device=rows.device)
    table = values[column.new_empty(len(hashes)).scatter_(0, column, numbers)]
    return (table, column) if torch.equal(table.index_select(0, column), values) else None
