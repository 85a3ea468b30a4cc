"""Moves a tape's linear layers to the side of an aggregation where they cost least."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._replay import dense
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
    """Apply a linear layer to the constant features before they are aggregated, if that pays."""
    if not _is_linear(step) or step.args[1].dtype != step.dtype or not step.sources():
        return step
    (rows, weight), bias = step.args[:2], (*step.args, None)[2]
    projected = _project(rows, weight.T if step.name == "linear" else weight)
    if projected is None:
        return step
    return projected if bias is None else step.like(torch.add, projected, bias)


def _project(rows: Any, weight: Tensor) -> Any:
    """``rows @ weight`` with the product moved onto constants, if ``rows`` is linear in them."""
    if not isinstance(rows, (Step, Tensor)) or rows.shape[1:] != weight.shape[:1]:
        return None
    if isinstance(rows, Tensor):
        return rows @ weight if rows.dtype == weight.dtype else None
    args, (inputs, outputs) = list(rows.args), weight.shape
    if rows.name == "add":
        linear = [0, 1]
    elif rows.func is aggregate:
        widening = _SPARSE_COST * len(args[0].index) * (outputs - inputs)
        if widening >= rows.shape[0] * inputs * outputs:
            return None
        linear = [1]
    elif outputs >= inputs:
        return None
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


def on_dense_kernel(step: Step) -> Step:
    if not _is_linear(step) or step.args[1].layout != torch.strided:
        return step
    rows, weight, *bias = step.args
    weight = weight if step.name == "linear" else weight.T
    suited = step.dtype == weight.dtype and dense.suits(rows, weight)
    return step.like(dense.linear, rows, weight.contiguous(), *bias) if suited else step


def fold_batch_norm(step: Step) -> Step | None:
    """A linear layer and the fixed normalisation after it, as one linear layer."""
    if step.name != "batch_norm" or step.kwargs.get("training") is not False or len(step.args) != 3:
        return None
    layer, mean, variance = step.args
    if not isinstance(layer, Step) or layer.name != "linear" or not _is_linear(layer):
        return None
    (rows, weight), bias = layer.args[:2], (*layer.args, None)[2]
    gain, shift = step.kwargs["weight"], step.kwargs["bias"]
    known = [each for each in (weight, bias, mean, variance, gain, shift) if each is not None]
    if not all(isinstance(each, Tensor) and each.dtype == step.dtype for each in known):
        return None
    scale = (variance + step.kwargs["eps"]).rsqrt() * (1 if gain is None else gain)
    bias = scale * (-mean if bias is None else bias - mean) + (0 if shift is None else shift)
    return step.like(F.linear, rows, weight * scale[:, None], bias)


def _changes(step: Step) -> bool:
    """Whether the step leads back to the tape's input, which alone has no arguments."""
    pending = [step]
    while pending:
        if not (step := pending.pop()).args:
            return True
        pending += step.sources()
    return False
