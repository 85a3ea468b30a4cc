"""Moves a tape's linear layers to the side of an aggregation where they cost least."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.fusion import is_uniform
from captum_graph._replay.product import aggregate
from captum_graph._replay.tape import Step
from captum_graph.masking.primitives import weighted_sum

_SPARSE_COST = 4
"""Of a multiplication in a sparse product, against one in a dense product."""


def _is_linear(step: Step) -> bool:
    """Whether the step multiplies a matrix by a constant one, and perhaps adds a bias."""
    if step.name not in ("linear", "matmul", "mm") or step.kwargs or len(step.shape) != 2:
        return False
    return isinstance(step.args[1], Tensor) and step.args[1].dim() == 2


def project_first(step: Step) -> Step:
    """Apply a narrowing linear layer to the constant features, before they are aggregated."""
    if not _is_linear(step) or step.args[1].dtype != step.dtype:
        return step
    (rows, weight), bias = step.args[:2], (*step.args, None)[2]
    weight = weight.T if step.name == "linear" else weight
    projected = _project(rows, weight) if weight.shape[1] < weight.shape[0] else None
    if projected is None:
        return step
    return projected if bias is None else step.like(torch.add, projected, bias)


def _project(rows: Any, weight: Tensor) -> Any:
    """``rows @ weight`` with the product moved onto constants, if ``rows`` is linear in them."""
    if not isinstance(rows, (Step, Tensor)) or rows.shape[1:] != weight.shape[:1]:
        return None
    if isinstance(rows, Tensor):
        return rows @ weight if rows.dtype == weight.dtype else None
    args = list(rows.args)
    if rows.name == "add":
        linear = [0, 1]
    elif rows.name in ("mul", "div") and is_uniform(args[1]):
        linear = [0]
    elif rows.name == "mul" and is_uniform(args[0]):
        linear = [1]
    elif (rows.func is weighted_sum or rows.name == "index_select") and args[1] in (0, -2):
        linear = [0]
    else:
        return None
    for position in linear:
        args[position] = _project(args[position], weight)
    if rows.kwargs or any(args[position] is None for position in linear):
        return None
    return Step(rows.func, tuple(args), {}, (rows.shape[0], weight.shape[1]), rows.dtype)


def project_last(step: Step) -> Step:
    """Aggregate before a linear layer, where that leaves it far fewer rows, or narrower ones."""
    table = step.args[1] if step.func is aggregate else None
    if not isinstance(table, Step) or not _is_linear(table):
        return step
    (rows, weight), bias = table.args[:2], (*table.args, None)[2]
    if bias is not None or rows.dtype != step.dtype:
        return step
    entries, inputs, (size, outputs) = len(step.args[0].index), rows.shape[1], step.shape
    projected = rows.shape[0] if _changes(table) else 0
    sparse = _SPARSE_COST * entries
    if sparse * inputs + size * inputs * outputs >= (sparse + projected * inputs) * outputs:
        return step
    total = Step(aggregate, (step.args[0], rows, *step.args[2:]), {}, (size, inputs), step.dtype)
    return step.like(table.func, total, weight)


def _changes(step: Step) -> bool:
    """Whether the step leads back to the tape's input, which alone has no arguments."""
    pending = [step]
    while pending:
        if not (step := pending.pop()).args:
            return True
        pending += step.sources()
    return False
