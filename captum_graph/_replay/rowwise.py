"""Tells how the rows of a step's result depend on those of its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from captum_graph._replay.product import entry_values
from captum_graph._replay.tape import (
    Step,
    dimension,
    is_position_vector,
    leaves,
    map_leaves,
    row_index,
)
from captum_graph.masking.primitives import along, weighted_sum

POINTWISE = frozenset(
    """__and__ __eq__ __invert__ __or__ __rdiv__ __rsub__ abs add addcmul celu clamp clamp_min
    contiguous detach div double elu eq exp float ge gelu gt hardtanh isfinite isinf le leaky_relu
    lerp log log1p lt masked_fill maximum minimum nan_to_num mish mul ne neg pow reciprocal relu
    rsqrt selu sigmoid silu sin softplus sqrt square sub tanh to type where""".split()
)
_ALONG_ONE_DIMENSION = frozenset(
    """amax amin cat concat flatten log_softmax mean softmax squeeze stack sum unsqueeze""".split()
)

Cut = Callable[[Any], Any]
"""Gives the rows of an argument that are needed."""


def gather_index(step: Step) -> Tensor | None:
    """The row of ``args[0]`` that each row copies, if the step is a gather."""
    args = step.args
    gathers = step.name == "index_select" and len(args) == 3 and is_position_vector(args[2])
    return args[2] if gathers and args[1] % len(step.shape) == 0 else None


def bin_index(step: Step) -> Tensor | None:
    """The row that each entry goes into, if the step is a reduction of rows."""
    args = step.args
    if step.func is weighted_sum:
        return args[2] if args[1] == 0 else None
    scatters = step.name in ("index_add", "scatter_add", "scatter_reduce") and len(args) >= 4
    return row_index(args[2], args[3]) if scatters and args[1] == 0 else None


def on_bins(step: Step, count: int, index: Tensor, entries: Cut, bins: Cut) -> Step:
    """A reduction for only ``count`` of its bins, among which ``index`` numbers their entries."""
    args = step.args
    if step.func is weighted_sum:
        return _with(step, count, entries(args[0]), 0, index, entries(args[3]), count)
    index = along(index, 0, args[2].dim()).expand(-1, *args[2].shape[1:])
    return _with(step, count, bins(args[0]), 0, index, entries(args[3]), *args[4:])


def on_rows(step: Step, count: int, rows: Cut) -> Step | None:
    """The step for only ``count`` of its rows, if it treats each row separately."""
    name, args = step.name, step.args
    if name in ("reshape", "expand") and _aligned(args[0], step, name == "expand"):
        shape = (count, *step.shape[1:])
        return Step(step.func, (rows(args[0]), shape), {}, shape, step.dtype)
    if step.func is entry_values:
        factors = (rows(each) if _aligned(each, step, True) else each for each in args[2:])
        return _with(step, count, args[0], rows(args[1]), *factors)
    if name in POINTWISE or (name in _ALONG_ONE_DIMENSION and _spares_rows(step)):
        if any(isinstance(leaf, (Step, Tensor)) for leaf in leaves(step.kwargs)):
            return None

        def cut(leaf: Any) -> Any:
            return rows(leaf) if _aligned(leaf, step, name in POINTWISE) else leaf

        return _with(step, count, *map_leaves(cut, args))
    if _pairs_rows(step):
        return _with(step, count, rows(args[0]), rows(args[1]), *args[2:])
    return _with(step, count, rows(args[0]), *args[1:]) if _maps_each_row(step) else None


def _with(step: Step, count: int, *args: Any) -> Step:
    return Step(step.func, args, step.kwargs, (count, *step.shape[1:]), step.dtype)


def _aligned(value: Any, step: Step, broadcasts: bool) -> bool:
    """Whether the value has a row for each of the step's."""
    if not isinstance(value, (Step, Tensor)) or not value.shape:
        return False
    return value.shape[0] == step.shape[0] and (
        not broadcasts or len(value.shape) == len(step.shape)
    )


def _spares_rows(step: Step) -> bool:
    dim, first = dimension(step), leaves(step.args)[0]
    rank = len(first.shape) + (step.name in ("stack", "unsqueeze"))
    return isinstance(dim, int) and dim % rank != 0


def _pairs_rows(step: Step) -> bool:
    """Whether each row comes from the same row of the first two arguments."""
    batched = step.name in ("bmm", "matmul") and len(step.shape) > 2
    paired = batched or step.name in ("addmm", "gru_cell")
    return paired and len(step.args) > 1 and all(_aligned(a, step, True) for a in step.args[:2])


def _maps_each_row(step: Step) -> bool:
    first, name = step.args[0], step.name
    if name == "_repeated":
        return True
    if not _aligned(first, step, False) or len(first.shape) < 2:
        return False
    if name == "repeat":
        return len(first.shape) == len(step.shape)
    if name == "batch_norm":
        return step.kwargs.get("training") is False
    if name == "layer_norm":
        return len(step.args) > 1 and len(step.args[1]) < len(first.shape)
    if name in ("matmul", "mm"):
        return len(step.args) > 1 and len(step.args[1].shape) <= 2
    if name == "normalize":
        return step.kwargs.get("dim", 1) % len(first.shape) != 0
    if name == "__getitem__":
        key = step.args[1]
        plain = isinstance(key, tuple) and not any(isinstance(k, (Step, Tensor, list)) for k in key)
        return plain and key[0] == slice(None)
    return name in ("linear", "prelu")
