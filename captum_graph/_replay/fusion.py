"""Turns the masked sums on a tape into sparse products, and back."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._replay.product import DTYPES, Patterns, aggregate, dots
from captum_graph._replay.rowwise import gather_index
from captum_graph._replay.tape import Step, summed_channels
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
        attention = None if step.is_short else self._dots(step) or self._pair(step)
        return attention or _absorb_scale(step) or self.sums(step)

    def sums(self, step: Step) -> Step:
        """Only the sums: attention, and the scaling of their results, stay as they are."""
        if step.func is not weighted_sum or step.dtype not in DTYPES:
            return step
        messages, dim, index, weights, size = step.args
        if dim != 0 or len(step.shape) < 2 or step.shape[-1] < 2 or 0 in messages.shape:
            return step
        if len(step.shape) == 2 and isinstance(messages, Step) and messages.name == "exp":
            return step  # A softmax's denominator has a column per head, too few for a product.
        factors = []
        while (scaled := split_scale(messages)) is not None:
            messages, factor = scaled
            factors.append(factor)
        products = []
        for table, column in _tables(messages, index.device):
            own = list(factors)
            scaled = split_scale(table)
            if scaled is not None and _is_cheaper_per_edge(scaled[1], table, column):
                table, own = scaled[0], [*own, _per_edge(scaled[1], column)]
            pattern = self._patterns.of(index, column, size, tuple(table.shape))
            each = weights
            if len(table.shape) == 3 and isinstance(weights, Step) and not weights.is_short:
                each = per_head(weights, pattern.heads)
            products.append(step.like(aggregate, pattern, table, each, *own))
        if len(products) == 1:
            return products[0]
        return step.like(getattr(torch, messages.name), *products)

    def _pair(self, step: Step) -> Step | None:
        """Attention's ``linear(x, a)[index] + linear(x, b)[column]``, with one projection."""
        if step.name != "add" or step.kwargs or step.dtype not in DTYPES or 0 in step.shape:
            return None
        found = [as_lookup(each) for each in step.args if isinstance(each, Step)]
        tables = [_unsqueezed(each[0]) for each in found if each is not None]
        if len(tables) < 2 or not all(_is_plain_linear(table, step) for table in tables):
            return None
        (rows, first), (others, second) = (table.args[:2] for table in tables)
        if rows is not others or not all(is_like(each, step) for each in step.args):
            return None
        count, heads = tables[0].shape
        biases = [(*table.args, None)[2] for table in tables]
        bias = torch.cat([first.new_zeros(heads) if each is None else each for each in biases])
        layer = (rows, torch.cat([first, second]), bias if bias.any() else None)
        both = Step(F.linear, layer, {}, (count, 2 * heads), step.dtype)
        halves = Step(
            Tensor.reshape, (both, (2 * count, heads)), {}, (2 * count, heads), step.dtype
        )
        column = torch.cat([2 * each[1] + half for half, each in enumerate(found) if each])
        edges = torch.arange(step.shape[0], device=column.device).repeat(2)
        pattern = self._patterns.of(edges, column, step.shape[0], halves.shape)
        ones = first.new_ones(len(column))
        total = Step(aggregate, (pattern, halves, ones), {}, step.shape[:2], step.dtype)
        return step.like(Tensor.reshape, total, step.shape)

    def _dots(self, step: Step) -> Step | None:
        """Attention's ``(queries[index] * keys[column]).sum(-1)``, without the gathered rows."""
        product = summed_channels(step)
        if product is None or step.dtype not in DTYPES or product.shape[-1] < 2:
            return None
        found = [
            as_lookup(each)
            for each in product.args
            if isinstance(each, Step) and is_like(each, product)
        ]
        if len(found) < 2 or found[0] is None or found[1] is None or 0 in product.shape:
            return None
        (queries, index), (keys, column) = found[0], found[1]
        pattern = self._patterns.of(index, column, queries.shape[0], tuple(keys.shape))
        return step.like(dots, pattern, queries, keys)


def _unsqueezed(table: Any) -> Any:
    return table.args[0] if isinstance(table, Step) and table.name == "unsqueeze" else table


def _is_plain_linear(table: Any, rows: Step) -> bool:
    """Whether a constant layer made the table, whose rows are as wide as ``rows``."""
    if not isinstance(table, Step) or table.name != "linear" or table.kwargs:
        return False
    given = [each for each in table.args[1:] if each is not None]
    constant = all(isinstance(each, Tensor) and each.dtype == rows.dtype for each in given)
    return constant and table.shape[1:] == rows.shape[1:2] and rows.shape[2:] in ((), (1,))


def _absorb_scale(step: Step) -> Step | None:
    """Scale a product's entries, not its result, as a mean or a normalisation does."""
    if step.name not in ("mul", "div") or len(step.args) != 2 or step.kwargs:
        return None
    product, factor = step.args
    if not isinstance(product, Step) or product.func is not aggregate or not is_like(product, step):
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
    flat = Step(Tensor.reshape, (factor, factor.shape[:1]), {}, factor.shape[:1], factor.dtype)
    gathered = Step(Tensor.index_select, (flat, 0, index), {}, (len(index),), factor.dtype)
    return Step(Tensor.unsqueeze, (gathered, 1), {}, (len(index), 1), factor.dtype)


def per_head(weights: Any, heads: int) -> Step:
    """``[edges, heads]``. Broadcasting over a few columns is slow, and layers share this copy."""
    return Step(_repeated, (weights, heads), {}, (weights.shape[0], heads), weights.dtype)


def _repeated(weights: Tensor, heads: int) -> Tensor:
    return weights[:, None].expand(-1, heads).contiguous()


def is_uniform(factor: Any) -> bool:
    """Whether a factor is the same for all channels."""
    return not isinstance(factor, (Step, Tensor)) or factor.shape[-1:] in ((), (1,))


def split_scale(messages: Any) -> tuple[Any, Any] | None:
    """``messages * factor``, where the factor is the same for all channels."""
    if isinstance(messages, Step) and messages.name == "mul" and len(messages.args) == 2:
        for rest, factor in (messages.args, messages.args[::-1]):
            if is_like(rest, messages) and is_uniform(factor):
                return rest, factor
    return None


def is_like(value: Any, step: Step) -> bool:
    return isinstance(value, (Step, Tensor)) and (value.shape, value.dtype) == (
        step.shape,
        step.dtype,
    )


def _tables(messages: Any, device: torch.device) -> list[tuple[Any, Tensor]]:
    """Tables and their rows, whose sum or difference is the messages."""
    is_sum = isinstance(messages, Step) and messages.name in ("add", "sub") and not messages.kwargs
    if is_sum and all(is_like(term, messages) for term in messages.args):
        found = [lookup for lookup in map(as_lookup, messages.args) if lookup is not None]
        if len(found) == 2:
            return found
    if isinstance(messages, Step) and messages.name == "reshape":
        rows = messages.args[0]
        if rows.shape[:1] == messages.shape[:1] and (column := gather_index(rows)) is not None:
            shape = (rows.args[0].shape[0], *messages.shape[1:])
            return [(Step(Tensor.reshape, (rows.args[0], shape), {}, shape, rows.dtype), column)]
    return [as_lookup(messages) or (messages, torch.arange(messages.shape[0], device=device))]


def as_lookup(messages: Any) -> tuple[Any, Tensor] | None:
    if isinstance(messages, Tensor):
        return _distinct_rows(messages)
    column = gather_index(messages)
    return None if column is None else (messages.args[0], column)


def _distinct_rows(values: Tensor) -> tuple[Tensor, Tensor] | None:
    """A short table of a constant's rows, if they repeat as the embeddings of bonds do."""
    rows = values.flatten(1)
    probe = torch.arange(rows.shape[1], dtype=rows.dtype, device=rows.device).cos()
    hashes, column = (rows @ probe).unique(return_inverse=True)
    if 4 * len(hashes) > len(rows):
        return None
    numbers = torch.arange(len(rows), device=rows.device)
    table = values[column.new_empty(len(hashes)).scatter_(0, column, numbers)]
    return (table, column) if torch.equal(table.index_select(0, column), values) else None
