"""Applies a linear layer on joined ends, such as ``[x_i, x_j - x_i, bond]``, per node."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._replay.fusion import is_like
from captum_graph._replay.projections import SPARSE_COST, changes, linear_parts
from captum_graph._replay.rowwise import gather_index
from captum_graph._replay.simplify import simplify
from captum_graph._replay.tape import Step, dimension

Term = tuple[Any, Tensor | None, Tensor]
"""A table, the rows that are gathered from it if any are, and the weight that they meet."""


def project_before_gather(step: Step) -> Step:
    if step.is_short or (parts := linear_parts(step)) is None:
        return step
    rows, weight, bias = parts
    merged: dict[tuple[int, int], Term] = {}
    for table, index, part in _terms(rows, weight):
        earlier = merged.get(key := (id(table), id(index)))
        merged[key] = table, index, part if earlier is None else part + earlier[2]
    changing = [term for term in merged.values() if changes(term[0])]
    cost = sum(t.shape[0] * w.shape[1] + SPARSE_COST * step.shape[0] for t, _, w in changing)
    if all(index is None for _, index, _ in changing) or cost >= step.shape[0] * weight.shape[1]:
        return step
    add = partial(step.like, torch.add)
    total = reduce(add, (_projected(step, *term) for term in changing))
    constants = [_projected(step, *term) for term in merged.values() if not changes(term[0])]
    return reduce(add, [*constants, *([] if bias is None else [bias])], total)


def _terms(rows: Any, weight: Tensor, depth: int = 6) -> list[Term]:
    """``linear(rows.flatten(1), weight)`` as a sum. Skip connections could make endless terms."""
    if not isinstance(rows, Step) or depth == 0:
        return [(rows, None, weight)]
    name, args = rows.name, rows.args
    if (index := gather_index(rows)) is not None:
        return [(args[0], index, weight)]
    plain_sum = name in ("add", "sub") and len(args) == 2 and not rows.kwargs
    if name == "reshape" and args[0].shape[:1] == rows.shape[:1]:
        parts = [(args[0], weight)]
    elif plain_sum and all(is_like(each, rows) for each in args):
        parts = [(args[0], weight), (args[1], weight if name == "add" else -weight)]
    elif name in ("cat", "concat") and _joins_columns(rows):
        parts = list(zip(args[0], weight.split([part.shape[-1] for part in args[0]], dim=1)))
    else:
        return [(rows, None, weight)]
    return [term for part in parts for term in _terms(*part, depth - 1)]


def _joins_columns(join: Step) -> bool:
    rank = len(join.shape)
    alike = all((part.dtype, len(part.shape)) == (join.dtype, rank) for part in join.args[0])
    by_last = rank > 1 and dimension(join) in (-1, rank - 1)
    return alike and by_last and math.prod(join.shape[1:-1]) == 1


def _projected(result: Step, table: Any, index: Tensor | None, weight: Tensor) -> Step:
    count = table.shape[0]
    shape = (count, math.prod(table.shape[1:]))
    flat = simplify(Step(Tensor.reshape, (table, shape), {}, shape, result.dtype))
    rows = Step(F.linear, (flat, weight.contiguous()), {}, (count, len(weight)), result.dtype)
    return rows if index is None else result.like(Tensor.index_select, rows, 0, index)
