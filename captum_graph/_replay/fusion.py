"""Turns the masked sums on a tape into sparse products, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.bins import Bins, gather, scatter_sum
from captum_graph._replay.product import DTYPES, Patterns, aggregate
from captum_graph._replay.tape import Step, is_position_vector, row_index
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
        self._known_bins: list[Bins] = []

    def __call__(self, step: Step) -> Step:
        if step.func is not weighted_sum or step.dtype not in DTYPES:
            return _absorb_scale(step) or step
        messages, dim, index, weights, size = step.args
        if dim != 0 or len(step.shape) < 2 or step.shape[-1] < 2 or 0 in messages.shape:
            return step
        if len(step.shape) == 2 and isinstance(messages, Step) and messages.name == "exp":
            # A softmax's denominator has a column per head, too few for a sparse product.
            return step.like(scatter_sum, self._bins(index, size), messages, weights)
        factors = []
        while (scaled := _split_scale(messages)) is not None:
            messages, factor = scaled
            factors.append(factor)
        products = []
        for table, column in _tables(messages, index.device):
            own = list(factors)
            scaled = _split_scale(table)
            if scaled is not None and _is_cheaper_per_edge(scaled[1], table, column):
                table, own = scaled[0], [*own, _per_edge(scaled[1], column)]
            pattern = self._patterns.of(index, column, size, tuple(table.shape))
            products.append(step.like(aggregate, pattern, table, weights, *own))
        return products[0] if len(products) == 1 else step.like(torch.add, *products)

    def of_the_rest(self, step: Step) -> Step:
        """Gathers and maxima of matrices that no product took over, on sorted bins."""
        if len(step.shape) != 2 or step.dtype not in DTYPES or min(step.shape) < 2:
            return step
        if (found := _as_lookup(step)) is not None and isinstance(found[0], Step):
            return step.like(gather, self._bins(found[1], found[0].shape[0]), found[0])
        if step.name == "scatter_reduce" and step.args[1::3] == (0, "amax"):
            out, _, index, rows, _ = step.args
            fresh = (
                isinstance(out, Tensor) and not out.any() and step.kwargs == {"include_self": False}
            )
            bins = row_index(index, rows) if fresh and _is_detached(rows) else None
            if bins is not None and rows.shape == (len(bins), step.shape[1]):
                return step.like(Bins.reduce, self._bins(bins, step.shape[0]), rows, "max")
        return step

    def _bins(self, index: Tensor, size: int) -> Bins:
        for known in self._known_bins:
            if len(known.counts) == size and torch.equal(known.index, index):
                return known
        self._known_bins.append(Bins(index, size))
        return self._known_bins[-1]


def _is_detached(value: Any, depth: int = 3) -> bool:
    """Whether no gradient flows back from the value, as from the stabiliser of a softmax."""
    if not isinstance(value, Step) or value.name == "detach":
        return True
    return (
        depth > 0 and bool(value.args) and all(_is_detached(s, depth - 1) for s in value.sources())
    )


def _absorb_scale(step: Step) -> Step | None:
    """Scale a product's entries, not its result, as a mean or a normalisation does."""
    if step.name not in ("mul", "div") or len(step.args) != 2 or step.kwargs:
        return None
    product, factor = step.args
    if (
        not isinstance(product, Step)
        or product.func is not aggregate
        or not _is_like(product, step)
    ):
        return None
    index = product.args[0].index
    if not _is_cheaper_per_edge(factor, product, index):
        return None
    factor = factor.like(torch.reciprocal, factor) if step.name == "div" else factor
    return step.like(aggregate, *product.args, _per_edge(factor, index))


def _is_cheaper_per_edge(factor: Any, rows: Step, index: Tensor) -> bool:
    per_row = isinstance(factor, Step) and factor.shape == (rows.shape[0], 1)
    fits = per_row and len(rows.shape) == 2 and factor.dtype == rows.dtype
    return fits and 4 * len(index) < rows.shape[0] * rows.shape[1]


def _per_edge(factor: Step, index: Tensor) -> Step:
    flat = Step(Tensor.flatten, (factor,), {}, factor.shape[:1], factor.dtype)
    gathered = Step(Tensor.index_select, (flat, 0, index), {}, (len(index),), factor.dtype)
    return Step(Tensor.unsqueeze, (gathered, 1), {}, (len(index), 1), factor.dtype)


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
