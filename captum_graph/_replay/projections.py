"""Moves, joins and splits a tape's linear layers, so that they cost least."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._replay import dense
from captum_graph._replay.fusion import is_uniform
from captum_graph._replay.product import DTYPES, aggregate
from captum_graph._replay.tape import Step, split_part
from captum_graph.masking.primitives import weighted_sum

SPARSE_COST = 4
"""Of a multiplication in a sparse product, against one in a dense product."""


def _is_linear(step: Step) -> bool:
    """Whether the step multiplies a matrix by a constant one, and perhaps adds a bias."""
    if step.name not in ("linear", "matmul", "mm") or step.kwargs or len(step.shape) != 2:
        return False
    return isinstance(step.args[1], Tensor) and step.args[1].dim() == 2


def linear_parts(step: Any) -> tuple[Any, Tensor, Tensor | None] | None:
    """The rows, the ``[outputs, inputs]`` weight and the bias, if all are of the step's type."""
    if not isinstance(step, Step) or not _is_linear(step) or len(step.args[0].shape) != 2:
        return None
    (rows, weight), bias = step.args[:2], (*step.args, None)[2]
    usual_bias = bias is None or (isinstance(bias, Tensor) and bias.shape == step.shape[1:])
    if not usual_bias or any(v is not None and v.dtype != step.dtype for v in (rows, weight, bias)):
        return None
    if any(isinstance(each, Tensor) and each.layout != torch.strided for each in (rows, weight)):
        return None
    return rows, weight if step.name == "linear" else weight.T, bias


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
        widening = SPARSE_COST * len(args[0].index) * (outputs - inputs)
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
    if step.func is not aggregate or (parts := linear_parts(step.args[1])) is None:
        return step
    (pattern, table, *values), (rows, weight, bias) = step.args, parts
    inputs, (size, outputs) = rows.shape[1], step.shape
    projected = rows.shape[0] if changes(table) else 0
    sparse = SPARSE_COST * len(pattern.index)
    moved = sparse * inputs + size * (inputs + 4 * SPARSE_COST * (bias is not None)) * outputs
    if moved >= (sparse + projected * inputs) * outputs:
        return step

    def summed(rows: Any) -> Step:
        return Step(aggregate, (pattern, rows, *values), {}, (size, rows.shape[1]), step.dtype)

    total = step.like(F.linear, summed(rows), weight)
    if bias is None:
        return total
    return step.like(torch.addcmul, total, summed(weight.new_ones(rows.shape[0], 1)), bias)


def on_dense_kernel(step: Step) -> Step:
    parts = linear_parts(step)
    if parts is None or not dense.suits(*parts[:2], repeated=True):
        return step
    return step.like(dense.linear, *parts, dense.Kernel(parts[1], step.shape[0]))


def merge_linears(step: Step) -> Step | None:
    """Two linear layers in a row as one, unless the first narrows."""
    outer = linear_parts(step)
    inner = outer and linear_parts(outer[0])
    if not outer or not inner or inner[1].shape[1] > inner[1].shape[0]:
        return None
    bias = outer[2] if inner[2] is None else F.linear(inner[2], *outer[1:])
    merged = (inner[0], outer[1] @ inner[1], *([] if bias is None else [bias]))
    return step.like(F.linear, *merged) if merged[1].dtype == step.dtype else None


def split_linear(step: Step) -> Step | None:
    """Some columns of a linear layer's result, as a layer of their own."""
    part = None if step.is_short else split_part(step)
    if part is None or part[1] != 1 or (layer := linear_parts(part[0])) is None:
        return None
    return step.like(F.linear, layer[0], *(each[part[2]] for each in layer[1:] if each is not None))


def unroll_gru(step: Step) -> Step | None:
    """A GRU cell as linear layers, which can be constants or run on a quicker kernel."""
    if step.name != "gru_cell" or len(step.args) != 6 or step.is_short:
        return None
    known = all(isinstance(each, Tensor) and each.is_cpu for each in step.args[2:])
    if not known or any(each.dtype != step.dtype for each in step.args):
        return None
    rows, state, *parameters = step.args
    (*on_rows, new_rows), (*on_state, new_state) = (
        [step.like(F.linear, source, *gate) for gate in zip(weight.chunk(3), bias.chunk(3))]
        for source, weight, bias in zip((rows, state), parameters[:2], parameters[2:])
    )
    reset, keep = (
        step.like(torch.sigmoid, step.like(torch.add, *terms)) for terms in zip(on_rows, on_state)
    )
    new = step.like(torch.tanh, step.like(torch.addcmul, new_rows, reset, new_state))
    return step.like(torch.lerp, new, state, keep)


def fold_batch_norm(step: Step) -> Step | None:
    """A fixed normalisation as part of the linear layer before it, or else as a product and a sum.

    Its own backward pass takes ten times as long as theirs.
    """
    if step.name != "batch_norm" or step.kwargs.get("training") is not False or len(step.args) != 3:
        return None
    source, mean, variance = step.args
    gain, shift = step.kwargs["weight"], step.kwargs["bias"]
    known = [each for each in (mean, variance, gain, shift) if each is not None]
    if not all(isinstance(each, Tensor) and each.dtype == step.dtype for each in known):
        return None
    scale = (variance + step.kwargs["eps"]).rsqrt() * (1 if gain is None else gain)
    shift = (0 if shift is None else shift) - scale * mean
    if (parts := linear_parts(source)) is not None:
        rows, weight, bias = parts
        bias = shift if bias is None else scale * bias + shift
        return step.like(F.linear, rows, weight * scale[:, None], bias)
    if len(step.shape) != 2 or step.is_short or step.dtype not in DTYPES:
        return None
    return step.like(torch.add, step.like(torch.mul, source, scale), shift)


def changes(value: Any) -> bool:
    """Whether the value leads back to the tape's input, which alone has no arguments."""
    pending = [value] if isinstance(value, Step) else []
    while pending:
        if not (step := pending.pop()).args:
            return True
        pending += step.sources()
    return False
