"""Rewrites that leave a tape's result alone and make it cheaper."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial, reduce
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._replay.binning import Binning
from captum_graph._replay.fusion import Fusion, unfused
from captum_graph._replay.product import aggregate, cell_values, multiply
from captum_graph._replay.projections import (
    fold_batch_norm,
    on_dense_kernel,
    project_first,
    project_last,
)
from captum_graph._replay.prune import prune
from captum_graph._replay.tape import (
    Step,
    Tape,
    dimension,
    leaves,
    map_leaves,
    summed_channels,
    summing_index,
)
from captum_graph.masking.primitives import weighted_sum


def optimise(tape: Tape) -> Tape:
    """The tape for replaying as a whole."""
    tape = simplified(tape, Fusion())
    return _in_place(_rewritten(tape, on_dense_kernel, Binning(), _SharingCells()))


def simplified(tape: Tape, fuse: Callable[[Step], Step]) -> Tape:
    """The tape with the least arithmetic, before any choice of kernels."""
    tape = prune(_rewritten(tape, unfused, _simplify, project_first, Sharing()))
    return _rewritten(tape, fuse, project_last, _fold, _tidy)


def _rewritten(tape: Tape, *rewrites: Callable[[Step], Any]) -> Tape:
    for rewrite in rewrites:
        tape = tape.rewritten(rewrite)
    return tape


def _fold(step: Step) -> Any:
    """Compute once the gathers and projections of constants that no sparse product took over."""
    return step if step.sources() else step.func(*step.args, **step.kwargs)


def _tidy(step: Step) -> Step:
    """What pays only once the products and constants are known."""
    step = project_first(step)
    return _merge_constants(step) or step


def _merge_constants(step: Step) -> Step | None:
    """``(rows + a) + b`` as one addition."""
    outer = _plus_constant(step)
    inner = outer and _plus_constant(outer[0])
    return step.like(torch.add, inner[0], inner[1] + outer[1]) if outer and inner else None


def _plus_constant(step: Step) -> tuple[Step, Tensor] | None:
    if step.name == "add" and len(step.args) == 2 and not step.kwargs:
        for rows, constant in (step.args, step.args[::-1]):
            if isinstance(rows, Step) and isinstance(constant, Tensor):
                alike = rows.shape == step.shape and rows.dtype == constant.dtype == step.dtype
                return (rows, constant) if alike else None
    return None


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
    if name in ("view", "reshape", "flatten") and not isinstance(args[-1], torch.dtype):
        if args[0].shape == step.shape:
            return args[0]
        # Other rewrites may change a layout.
        return step.like(Tensor.reshape, args[0], step.shape)
    if name == "__getitem__":
        return _plain_indexing(step) or step
    if name == "__setitem__" and _is_mask(args[1], step.shape) and isinstance(args[2], Real):
        return step.like(Tensor.masked_fill, *args)
    if (bins := summing_index(name, args, step.kwargs)) is not None:
        ones = torch.ones(len(bins), dtype=step.dtype, device=bins.device)
        total = step.like(weighted_sum, args[3], 0, bins, ones, step.shape[0])
        return _simplify(step.like(torch.add, args[0], total))
    return _per_head_products(step) or _sum_of_stack(step) or fold_batch_norm(step) or step


def _plain_indexing(step: Step) -> Step | None:
    """``rows[key]`` as a reshape or a gather, which the other rewrites understand."""
    rows, key = step.args
    if not isinstance(key, Tensor):
        parts = key if isinstance(key, tuple) else (key,)
        basic = all(part is None or part is ... or isinstance(part, (slice, int)) for part in parts)
        whole = basic and math.prod(rows.shape) == math.prod(step.shape)
        return _simplify(step.like(Tensor.reshape, rows, step.shape)) if whole else None
    if _is_mask(key, rows.shape[:1]):
        index = key.nonzero().squeeze(1)
    elif key.dtype == torch.long and rows.shape:
        index = key.flatten() % max(rows.shape[0], 1)
    else:
        return None
    shape = (len(index), *rows.shape[1:])
    gathered = Step(Tensor.index_select, (rows, 0, index), {}, shape, step.dtype)
    return _simplify(step.like(Tensor.reshape, gathered, step.shape))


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
            source = rows.args[0] if rows.name == "reshape" else rows
            flat = _simplify(Step(Tensor.reshape, (source, shape), {}, shape, step.dtype))
            return step.like(F.linear, flat, torch.block_diag(*vectors[0]))
    return None


class Sharing:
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


class _SharingCells(Sharing):
    """Fills a sparse matrix once for all the layers that use it."""

    def __call__(self, step: Step) -> Step:
        if step.func is not aggregate:
            return super().__call__(step)
        pattern, table, *values = step.args
        cells = Step(cell_values, (pattern, tuple(table.shape[1:-1]), *values))
        if not cells.sources():
            return step.like(multiply, pattern, table, cell_values(*cells.args))
        return step.like(multiply, pattern, table, super().__call__(cells))


def _identity(value: Any) -> Hashable:
    return repr(value) if isinstance(value, (int, float, str, slice)) else id(value)


_FRESH = frozenset("add batch_norm div index_select linear matmul mm mul multiply sub".split())
"""Calls that make a new matrix, and whose backward pass does not read it."""


def _in_place(tape: Tape) -> Tape:
    """Add biases and rectify in place, where nothing else reads the value: it stays in cache."""
    uses = Counter(source for step in tape.steps for source in step.sources())
    plan = []
    for step in tape.steps:
        if step.name != "relu" and (step.name != "add" or step.kwargs or len(step.args) != 2):
            continue
        for args in (step.args[:1],) if step.name == "relu" else (step.args, step.args[::-1]):
            first = args[0]
            alone = isinstance(first, Step) and uses[first] == 1 and first.name in _FRESH
            if (
                alone
                and len(step.shape) == 2
                and (first.shape, first.dtype) == (step.shape, step.dtype)
            ):
                plan.append((step, args))
                break
    for step, args in plan:
        step.func, step.args, step.kwargs = getattr(Tensor, f"{step.name}_"), args, {}
    return Tape(tape.input, tape.output)
