"""Rewrites that leave a tape's result alone and make it cheaper."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.product import SparseProduct
from captum_graph._replay.tape import Step, Tape, leaves, map_leaves
from captum_graph.masking.primitives import weighted_sum


def optimise(tape: Tape) -> Tape:
    return tape.rewritten(_simplify).rewritten(_Sharing()).rewritten(_Fusion())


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
    if name == "view" and not isinstance(args[-1], torch.dtype):
        # Other rewrites may change a layout.
        return Step(Tensor.reshape, (args[0], step.shape), {}, step.shape, step.dtype)
    if name == "__getitem__" and _is_position_vector(args[1]):
        index = args[1] % max(args[0].shape[0], 1)
        return Step(Tensor.index_select, (args[0], 0, index), {}, step.shape, step.dtype)
    return step


def _is_position_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1 and value.dtype == torch.long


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


def _split_scale(messages: Any) -> tuple[Step, Any] | None:
    """``messages * factor``, where the factor is the same for all channels."""
    if isinstance(messages, Step) and messages.name == "mul" and len(messages.args) == 2:
        for rest, factor in (messages.args, messages.args[::-1]):
            if not isinstance(rest, (Step, Tensor)) or rest.dtype != messages.dtype:
                continue
            uniform = not isinstance(factor, (Step, Tensor)) or factor.shape[-1:] in ((), (1,))
            if uniform and rest.shape == messages.shape:
                return rest, factor
    return None


def _split_gather(messages: Any) -> tuple[Any, Tensor] | None:
    if isinstance(messages, Step) and messages.name == "index_select" and len(messages.args) == 3:
        source, dim, index = messages.args
        if dim % len(source.shape) == 0 and _is_position_vector(index):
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
