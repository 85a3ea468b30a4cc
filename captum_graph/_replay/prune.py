"""Computes only the rows that the output needs.

A target node needs one row of the last layer, its neighbours' rows of the one before, and so on.
The demand is traced back through steps that treat rows separately; any other step gets them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.tape import Step, Tape, is_position_vector, leaves, map_leaves, row_index
from captum_graph.masking.primitives import along, weighted_sum
from captum_graph.masking.softmax import weighted_softmax

_POINTWISE = frozenset(
    """__eq__ __invert__ __rdiv__ __rsub__ abs add celu clamp clamp_min contiguous detach
    div double elu eq exp float gelu gt hardtanh isfinite isinf leaky_relu lerp log
    log1p lt masked_fill maximum minimum nan_to_num mish mul neg pow reciprocal relu
    rsqrt selu sigmoid silu sin softplus sqrt square sub tanh to type where""".split()
)
_ALONG_ONE_DIMENSION = frozenset(
    """amax amin cat concat flatten log_softmax mean softmax squeeze stack sum unsqueeze""".split()
)
_WORTHWHILE = 0.8

Rows = Tensor | None
"""Sorted row numbers, or ``None`` for all."""

Take = Callable[[Any, Tensor], Any]
"""Gives some rows of an argument."""


def prune(tape: Tape) -> Tape:
    demands: dict[Step, list[Rows]] = {tape.output: [None]}
    computed: dict[Step, Rows] = {tape.input: None}

    def demand(value: Any, rows: Rows) -> None:
        if isinstance(value, Step):
            demands.setdefault(value, []).append(rows)

    for step in reversed(tape.steps):
        rows = _union(demands[step], step)
        narrowed = _narrow(step, rows, demand)
        computed[step] = None if narrowed is None else rows
        for source in (step if narrowed is None else narrowed).sources():
            demand(source, None)

    done = {tape.input: tape.input}

    def take(value: Any, rows: Tensor) -> Any:
        if not isinstance(value, Step):  # Left as a step, for a sparse product to take over.
            shape = (len(rows), *value.shape[1:])
            gather = Step(Tensor.index_select, (value, 0, rows), {}, shape, value.dtype)
            return (
                gather if value.dim() > 1 and value.shape[-1] > 1 else value.index_select(0, rows)
            )
        held = computed[value]
        positions = rows if held is None else torch.searchsorted(held, rows)
        taken = done[value]
        if not torch.equal(positions, torch.arange(taken.shape[0], device=rows.device)):
            shape = (len(rows), *taken.shape[1:])
            taken = Step(Tensor.index_select, (taken, 0, positions), {}, shape, taken.dtype)
        return taken

    def current(leaf: Any) -> Any:
        return done.get(leaf, leaf) if isinstance(leaf, Step) else leaf

    for step in tape.steps:
        new = _narrow(step, computed[step], take) or step
        args, kwargs = map_leaves(current, (new.args, new.kwargs))
        done[step] = (
            args[0] if new.func is _same else Step(new.func, args, kwargs, new.shape, new.dtype)
        )
    return Tape(tape.input, done[tape.output])


def _same(value: Tensor) -> Tensor:
    return value


def _union(demands: list[Rows], step: Step) -> Rows:
    some = [rows for rows in demands if rows is not None]
    if len(some) < len(demands) or not step.shape:
        return None
    rows = _marked(torch.cat(some), step.shape[0]).nonzero().squeeze(1)
    if step.func is weighted_softmax:  # An entry needs all those of its bin.
        bins, size = step.args[2:]
        rows = _into(bins[rows], size, bins)[0]
    return rows if 0 < len(rows) < _WORTHWHILE * step.shape[0] else None


def _marked(rows: Tensor, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.bool, device=rows.device).index_fill_(0, rows, True)


def _narrow(step: Step, rows: Rows, take: Take) -> Step | None:
    """The step for only these rows, with its arguments cut by ``take``, if that can be done."""
    name, args, kwargs = step.name, step.args, step.kwargs
    shape = step.shape if rows is None else (len(rows), *step.shape[1:])

    def narrowed(*args: Any, func: Callable = step.func) -> Step:
        return Step(func, args, kwargs, shape, step.dtype)

    gathers = name == "index_select" and len(args) == 3 and is_position_vector(args[2])
    if gathers and args[1] % len(step.shape) == 0:
        return narrowed(take(args[0], args[2] if rows is None else args[2][rows]), func=_same)
    if rows is None:
        return None
    if step.func is weighted_sum and args[1] == 0:
        entries, index = _into(rows, step.shape[0], args[2])
        return narrowed(take(args[0], entries), 0, index, take(args[3], entries), len(rows))
    if step.func is weighted_softmax:
        used, index = args[2][rows].unique(return_inverse=True)
        return narrowed(take(args[0], rows), take(args[1], rows), index, len(used))
    scatters = name in ("index_add", "scatter_add", "scatter_reduce") and len(args) >= 4
    if scatters and args[1] == 0 and (bins := row_index(args[2], args[3])) is not None:
        entries, index = _into(rows, step.shape[0], bins)
        index = along(index, 0, args[2].dim()).expand(-1, *args[2].shape[1:])
        return narrowed(take(args[0], rows), 0, index, take(args[3], entries), *args[4:])
    if name in ("reshape", "expand") and _aligned(args[0], step, name == "expand"):
        return narrowed(take(args[0], rows), shape)
    if name in _POINTWISE or (name in _ALONG_ONE_DIMENSION and _spares_rows(step)):
        if any(isinstance(leaf, (Step, Tensor)) for leaf in leaves(kwargs)):
            return None

        def cut(leaf: Any) -> Any:
            return take(leaf, rows) if _aligned(leaf, step, name in _POINTWISE) else leaf

        return narrowed(*map_leaves(cut, args))
    if _maps_each_row(step):
        return narrowed(take(args[0], rows), *args[1:])
    return None


def _into(rows: Tensor, count: int, index: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of a scatter into ``count`` bins that land in ``rows``, and where among them."""
    wanted = _marked(rows, count)
    entries = wanted.index_select(0, index).nonzero().squeeze(1)
    return entries, (wanted.cumsum(0) - 1).index_select(0, index.index_select(0, entries))


def _aligned(value: Any, step: Step, broadcasts: bool) -> bool:
    """Whether the value has a row for each of the step's."""
    if not isinstance(value, (Step, Tensor)) or not value.shape:
        return False
    return value.shape[0] == step.shape[0] and (
        not broadcasts or len(value.shape) == len(step.shape)
    )


def _spares_rows(step: Step) -> bool:
    dim = step.kwargs.get("dim", step.args[1] if len(step.args) > 1 else None)
    first = leaves(step.args)[0]
    rank = len(first.shape) + (step.name in ("stack", "unsqueeze"))
    return isinstance(dim, int) and dim % rank != 0


def _maps_each_row(step: Step) -> bool:
    first, name = step.args[0], step.name
    if not _aligned(first, step, False) or len(first.shape) < 2:
        return False
    if name == "batch_norm":
        return step.kwargs.get("training") is False
    if name == "layer_norm":
        return len(step.args[1]) < len(first.shape)
    if name in ("matmul", "mm"):
        return len(step.args[1].shape) <= 2
    if name == "normalize":
        return step.kwargs.get("dim", 1) % len(first.shape) != 0
    if name == "__getitem__":
        key = step.args[1]
        plain = isinstance(key, tuple) and not any(isinstance(k, (Step, Tensor, list)) for k in key)
        return plain and key[0] == slice(None)
    return name in ("linear", "prelu")
