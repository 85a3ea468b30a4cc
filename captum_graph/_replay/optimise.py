"""Rewrites that leave a tape's result alone and make it cheaper."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.binning import Binning
from captum_graph._replay.fusion import Fusion, is_like, unfused
from captum_graph._replay.messages import project_before_gather
from captum_graph._replay.pointwise import quicker_pointwise
from captum_graph._replay.product import aggregate, cell_values, multiply
from captum_graph._replay.projections import (
    on_dense_kernel,
    project_first,
    project_last,
)
from captum_graph._replay.prune import prune
from captum_graph._replay.segments import share_splits
from captum_graph._replay.simplify import simplify
from captum_graph._replay.tape import (
    Step,
    Tape,
    leaves,
    map_leaves,
)


def optimise(tape: Tape) -> Tape:
    """The tape for replaying as a whole."""
    tape = simplified(tape, Fusion())
    return _in_place(share_splits(_rewritten(tape, on_dense_kernel, Binning(), _SharingCells())))


def simplified(tape: Tape, fuse: Callable[[Step], Step]) -> Tape:
    """The tape with the least arithmetic, before any choice of kernels."""
    tape = prune(
        _rewritten(tape, unfused, simplify, project_first, Sharing(), project_before_gather)
    )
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
    step = quicker_pointwise(project_first(step))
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


_FRESH = frozenset(
    "add addcmul batch_norm div gather index_select linear matmul mm mul multiply sub".split()
)
"""Calls that make a new matrix, and whose backward pass does not read it."""

_ACTIVATIONS = ("relu", "sigmoid")


def _in_place(tape: Tape) -> Tape:
    """Add and activate in place, where nothing else reads the value: it stays in cache."""
    uses = Counter(source for step in tape.steps for source in step.sources())
    plan = []
    for step in tape.steps:
        activates = step.name in _ACTIVATIONS
        if not activates and (step.name != "add" or step.kwargs or len(step.args) != 2):
            continue
        for args in (step.args[:1],) if activates else (step.args, step.args[::-1]):
            first = args[0]
            alone = isinstance(first, Step) and uses[first] == 1 and first.name in _FRESH
            if alone and len(step.shape) == 2 and is_like(first, step):
                plan.append((step, args))
                break
    for step, args in plan:
        step.func, step.args, step.kwargs = getattr(Tensor, f"{step.name}_"), args, {}
    return Tape(tape.input, tape.output)
