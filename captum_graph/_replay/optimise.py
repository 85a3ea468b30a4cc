"""Rewrites that leave a tape's result alone and make it cheaper."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.product import SparseProduct
from captum_graph._replay.prune import prune
from captum_graph._replay.tape import Step, Tape, is_position_vector, leaves, map_leaves
from captum_graph.masking.primitives import weighted_sum


def optimise(tape: Tape) -> Tape:
    tape = tape.rewritten(_simplify).rewritten(_project_first).rewritten(_Sharing())
    return prune(tape).rewritten(_Fusion()).rewritten(_fold)


def _fold(step: Step) -> Any:
    """Compute once the gathers of constants that no sparse product took over."""
    return step if step.sources() else step.func(*step.args, **step.kwargs)


def _project_first(step: Step) -> Step:
    """Apply a narrowing linear layer to the constant features, before they are aggregated."""
    if step.name not in ("linear", "matmul", "mm") or step.kwargs or len(step.shape) != 2:
        return step
    rows, weight, bias = (*step.args, None)[:3]
    if not isinstance(weight, Tensor) or weight.dim() != 2 or weight.dtype != step.dtype:
        return step
    weight = weight.T if step.name == "linear" else weight
    projected = _project(rows, weight) if weight.shape[1] < weight.shape[0] else None
    if projected is None:
        return step
    return (
        projected
        if bias is None
        else Step(torch.add, (projected, bias), {}, step.shape, step.dtype)
    )


def _project(rows: Any, weight: Tensor) -> Any:
    """``rows @ weight`` with the product moved onto constants, if ``rows`` is linear in them."""
    if not isinstance(rows, (Step, Tensor)) or rows.shape[1:] != weight.shape[:1]:
        return None
    if isinstance(rows, Tensor):
        return rows @ weight if rows.dtype == weight.dtype else None
    args = list(rows.args)
    if rows.name == "add":
        linear = [0, 1]
    elif rows.name in ("mul", "div") and _is_uniform(args[1]):
        linear = [0]
    elif rows.name == "mul" and _is_uniform(args[0]):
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


def _is_uniform(factor: Any) -> bool:
    """Whether a factor is the same for all channels."""
    return not isinstance(factor, (Step, Tensor)) or factor.shape[-1:] in ((), (1,))


def _simplify(step: Step) -> Step:
    """Drop copies and additions of zero, and index in the way that is quickest to differentiate."""
    name, args = step.name, step.args
    if name == "clone" and isinstance(args[0], Step):
        return args[0]
    if name in ("add", "mul") and len(args) == 2 and not step.kwargs:
        neutral = 0 if name == "add" else 1
        for kept, other in (args, args[::-1]):
            same = isinstance(kept, Step) and (kept.shape, kept.dtype) == (step.shape, step.dtype)
            if same and isinstance(other, Tensor) and bool((other == neutral).all()):
                return kept
    expanded = len(args) == 2 and isinstance(args[1], Step) and args[1].name == "expand"
    if name in ("mul", "div") and expanded and args[0].shape == step.shape:
        # PyG spreads a mean's count over the channels, which broadcasting does for free.
        return replace(step, args=(args[0], args[1].args[0]))
    if name in ("view", "reshape") and not isinstance(args[-1], torch.dtype):
        if args[0].shape == step.shape:
            return args[0]
        # Other rewrites may change a layout.
        return Step(Tensor.reshape, (args[0], step.shape), {}, step.shape, step.dtype)
    if name == "__getitem__" and is_position_vector(args[1]):
        index = args[1] % max(args[0].shape[0], 1)
        return Step(Tensor.index_select, (args[0], 0, index), {}, step.shape, step.dtype)
    return step


class _Sharing:
    """Does once what several layers repeat, such as normalising the same adjacency."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, Step] = {}
        self._constants: dict[Hashable, list[Tensor]] = {}

    def __call__(self, step: Step) -> Step:
        step.args, step.kwargs = map_leaves(self._canonical, (step.args, step.kwargs))
        parts = tuple(map(_identity, leaves((step.args, step.kwargs))))
        return self._steps.setdefault((step.func, step.shape, *step.kwargs, parts), step)

    def _canonical(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return value
        alike = self._constants.setdefault((value.shape, value.dtype, value.device), [])
        for other in alike:
            if other is value or torch.equal(other, value):
                return other
        alike.append(value)
        return value


def _identity(value: Any) -> Hashable:
    return repr(value) if isinstance(value, (int, float, str, slice)) else id(value)


class _Fusion:
    """Replaces a masked sum of scaled neighbours with a sparse product."""

    def __init__(self) -> None:
        self._products: dict[Hashable, SparseProduct] = {}

    def __call__(self, step: Step) -> Step:
        if step.func is not weighted_sum:
            return step
        messages, dim, index, weights, size = step.args
        shape = tuple(messages.shape)
        if dim != 0 or len(shape) < 2 or shape[-1] < 2 or 0 in shape:
            return step
        if step.dtype not in (torch.float32, torch.float64):
            return step
        factors = []
        while (scaled := _split_scale(messages)) is not None:
            messages, factor = scaled
            factors.append(factor)
        dense, column = _split_gather(messages) or (messages, None)
        heads = math.prod(shape[1:-1])
        key = (id(index), id(column), size, dense.shape[0], heads)
        if key not in self._products:
            column = torch.arange(len(index), device=index.device) if column is None else column
            head = torch.arange(heads, device=index.device)
            row, column = ((ends[:, None] * heads + head).flatten() for ends in (index, column))
            self._products[key] = SparseProduct(row, column, size * heads, dense.shape[0] * heads)
        arguments = (self._products[key], step.shape, dense, weights, *factors)
        return Step(_aggregate, arguments, {}, step.shape, step.dtype)


def _split_scale(messages: Any) -> tuple[Any, Any] | None:
    """``messages * factor``, where the factor is the same for all channels."""
    if isinstance(messages, Step) and messages.name == "mul" and len(messages.args) == 2:
        for rest, factor in (messages.args, messages.args[::-1]):
            if not isinstance(rest, (Step, Tensor)) or rest.dtype != messages.dtype:
                continue
            if _is_uniform(factor) and rest.shape == messages.shape:
                return rest, factor
    return None


def _split_gather(messages: Any) -> tuple[Any, Tensor] | None:
    if isinstance(messages, Step) and messages.name == "index_select" and len(messages.args) == 3:
        source, dim, index = messages.args
        if dim % len(source.shape) == 0 and is_position_vector(index):
            return source, index
    return None


def _aggregate(
    product: SparseProduct, shape: tuple[int, ...], dense: Tensor, weights: Tensor, *factors: Any
) -> Tensor:
    values = weights.view(-1, *[1] * (len(shape) - 1))
    for factor in factors:
        values = values * factor
    values = values.expand(-1, *shape[1:-1], 1).flatten()
    return product(values, dense.reshape(-1, shape[-1])).view(shape)
