"""Rewrites single steps into the plainest and cheapest forms that give the same."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._replay.fusion import is_like, is_uniform, split_scale
from captum_graph._replay.projections import (
    fold_batch_norm,
    merge_linears,
    split_linear,
    unroll_gru,
)
from captum_graph._replay.rowwise import gather_index
from captum_graph._replay.segments import join_writes
from captum_graph._replay.tape import Step, dimension, summed_channels, summing_index
from captum_graph.masking.primitives import weighted_sum

_ACTIVATIONS = frozenset("add elu gelu leaky_relu relu sigmoid silu tanh".split())
"""Their slope is finite everywhere, so a row that is never gathered can do no harm."""


def simplify(step: Step) -> Step:
    """Drop copies and additions of zero, and index in the way that is quickest to differentiate."""
    name, args = step.name, step.args
    if name == "clone" and isinstance(args[0], Step):
        return args[0]
    if name in ("add", "mul") and len(args) == 2 and not step.kwargs:
        neutral = 0 if name == "add" else 1
        for kept, other in (args, args[::-1]):
            same = isinstance(kept, Step) and is_like(kept, step)
            if same and isinstance(other, Tensor) and bool((other == neutral).all()):
                return kept
    expanded = len(args) == 2 and isinstance(args[1], Step) and args[1].name == "expand"
    if name in ("mul", "div") and expanded and args[0].shape == step.shape:
        # PyG spreads a mean's count over the channels, which broadcasting does for free.
        return replace(step, args=(args[0], args[1].args[0]))
    if (source := _reshaped(step)) is not None:
        source = source.args[0] if getattr(source, "name", None) == "reshape" else source
        # Other rewrites may change a layout, which a view would not take.
        return (
            source if source.shape == step.shape else step.like(Tensor.reshape, source, step.shape)
        )
    if name == "scatter_reduce" and len(args) == 4:
        options = dict(step.kwargs)
        return replace(step, args=(*args, options.pop("reduce")), kwargs=options)
    if name == "__getitem__":
        return _plain_indexing(step) or step
    if name == "__setitem__" and _is_mask(args[1], step.shape) and isinstance(args[2], Real):
        return step.like(Tensor.masked_fill, *args)
    if (bins := summing_index(name, args, step.kwargs)) is not None:
        ones = torch.ones(len(bins), dtype=step.dtype, device=bins.device)
        total = step.like(weighted_sum, args[3], 0, bins, ones, step.shape[0])
        return simplify(step.like(torch.add, args[0], total))
    return next(filter(None, (rewrite(step) for rewrite in _REWRITES)), step)


def _reshaped(step: Step) -> Any:
    """What the step gives in another shape, if that is all that it does."""
    first = step.args[0]
    if step.name in ("cat", "concat", "stack"):
        return first[0] if len(first) == 1 else None
    if step.name == "repeat":
        return first if math.prod(first.shape) == math.prod(step.shape) else None
    reshapes = (
        step.name in ("view", "reshape", "flatten", "unflatten") and first.dtype == step.dtype
    )
    return first if reshapes else None


def _before_gather(step: Step) -> Step | None:
    """An activation of gathered rows, applied per node and not per edge."""
    rows, *rest = step.args
    if step.name not in _ACTIVATIONS or not isinstance(rows, Step) or rows.shape != step.shape:
        return None
    if (index := gather_index(rows)) is None or len(index) < 1.5 * rows.args[0].shape[0]:
        return None
    if not all(isinstance(v, (Real, str)) for v in (*rest, *step.kwargs.values())):
        return None
    table = Step(step.func, (rows.args[0], *rest), step.kwargs, rows.args[0].shape, step.dtype)
    return step.like(Tensor.index_select, table, 0, index)


def _scale_last(step: Step) -> Step | None:
    """``a * (b * factor)`` as ``(a * b) * factor``, for a sparse product to take the factor."""
    if step.name != "mul" or len(step.args) != 2 or (scaled := split_scale(step.args[1])) is None:
        return None
    if not (is_like(step.args[0], step) and is_like(step.args[1], step)) or is_uniform(step):
        return None
    return step.like(torch.mul, step.like(torch.mul, step.args[0], scaled[0]), scaled[1])


def _edges_first(step: Step) -> Step | None:
    """A sum over the edges of ``[stack, edges, channels]``, in the layout of a sparse product."""
    if step.func is not weighted_sum or len(step.shape) != 3 or step.args[1] != 1:
        return None
    (stack, rows, channels), (messages, _, *rest) = step.shape, step.args
    total = Step(
        weighted_sum, (_swapped(messages), 0, *rest), {}, (rows, stack, channels), step.dtype
    )
    return step.like(torch.transpose, total, 0, 1)


def _swapped(value: Any) -> Any:
    """With its first two of three dimensions swapped, before it is gathered or scaled."""
    if not isinstance(value, (Step, Tensor)) or not value.shape:
        return value
    stack, rows, channels = (1, 1, *value.shape)[-3:]
    shape = (rows, stack, channels)
    like = Step(torch.transpose, (), {}, shape, value.dtype).like
    if 1 in (stack, rows):
        return simplify(like(Tensor.reshape, value, shape))
    if isinstance(value, Step) and not value.kwargs:
        if value.name == "mul":
            return like(torch.mul, *map(_swapped, value.args))
        if value.name == "index_select" and value.args[1] in (1, -2):
            return like(Tensor.index_select, _swapped(value.args[0]), 0, value.args[2])
    return like(torch.transpose, value, 0, 1)


def _plain_indexing(step: Step) -> Step | None:
    """``rows[key]`` as a reshape or a gather, which the other rewrites understand."""
    rows, key = step.args
    if not isinstance(key, Tensor):
        parts = key if isinstance(key, tuple) else (key,)
        basic = all(part is None or part is ... or isinstance(part, (slice, int)) for part in parts)
        whole = basic and math.prod(rows.shape) == math.prod(step.shape)
        return simplify(step.like(Tensor.reshape, rows, step.shape)) if whole else None
    if _is_mask(key, rows.shape[:1]):
        index = key.nonzero().squeeze(1)
    elif key.dtype == torch.long and rows.shape:
        index = key.flatten() % max(rows.shape[0], 1)
    else:
        return None
    shape = (len(index), *rows.shape[1:])
    gathered = Step(Tensor.index_select, (rows, 0, index), {}, shape, step.dtype)
    return simplify(step.like(Tensor.reshape, gathered, step.shape))


def _is_mask(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, (Step, Tensor)) and (value.dtype, value.shape) == (torch.bool, shape)


def _sum_of_stack(step: Step) -> Step | None:
    """``stack(terms).sum(0)``, by which relations are combined, as additions of rows."""
    stack = step.args[0] if step.name in ("sum", "mean") else None
    if not isinstance(stack, Step) or stack.name != "stack" or step.shape != stack.shape[1:]:
        return None
    terms = stack.args[0]
    if dimension(step) != 0 or dimension(stack) not in (0, None):
        return None
    if any(term.dtype != step.dtype for term in terms):
        return None
    total = reduce(partial(step.like, torch.add), terms)
    return total if step.name == "sum" else step.like(torch.div, total, len(terms))


def _per_head_products(step: Step) -> Step | None:
    """Attention's ``(x * vectors).sum(-1)`` as one matrix product."""
    product = summed_channels(step)
    if product is None or len(product.shape) != 3:
        return None
    for rows, vectors in (product.args, product.args[::-1]):
        fits = isinstance(vectors, Tensor) and vectors.shape == (1, *product.shape[1:])
        if fits and isinstance(rows, Step) and (rows.dtype, vectors.dtype) == (step.dtype,) * 2:
            if rows.shape != product.shape:
                return None
            shape = (step.shape[0], vectors.numel())
            flat = simplify(Step(Tensor.reshape, (rows, shape), {}, shape, step.dtype))
            return simplify(step.like(F.linear, flat, torch.block_diag(*vectors[0])))
    return None


_REWRITES = (
    _before_gather,
    _scale_last,
    _edges_first,
    join_writes,
    _per_head_products,
    _sum_of_stack,
    fold_batch_norm,
    merge_linears,
    split_linear,
    unroll_gru,
)
