"""Keeps degrees and softmaxes finite and continuous while their last edges fade.

Dividing by a weighted sum cancels a uniform mask, and then jumps, or divides by zero, when the
mask reaches 0. So where a bin's weights add up to less than one edge, a division by its total is
faded out with them. At masks of 0 and 1 nothing changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph.masking.primitives import largest_exponent, once
from captum_graph.masking.provenance import MOVES
from captum_graph.masking.state import Kind, MaskState

_EPSILON = 1e-3
"""A constant below this, added to a total, only guards a division."""

FLOAT_CASTS = frozenset(["double", "float", "half", "bfloat16", "to", "type", "type_as"])
CARRIERS = MOVES | FLOAT_CASTS | {"add", "clone", "contiguous", "detach", "mul", "sqrt", "sub"}


def reciprocal_rule(
    operation: Callable[..., Tensor], position: int = 0, saves_result: bool = True
) -> Callable[..., Any]:
    """A rule for ``operation``, which divides by its argument at ``position``."""

    def rule(state: MaskState, *args: Any, **kwargs: Any) -> Any:
        note = state.noted(args[position], Kind.TOTAL) if len(args) > position else None
        if note is None:
            return NotImplemented
        present = note.companion()
        if present is None:
            # Models overwrite this result, which never needed a gradient before.
            return operation(*args, **kwargs).clone() if saves_result else NotImplemented
        if present.dtype != args[position].dtype:  # The total has been cast since.
            present = present.to(args[position].dtype)
        gone = present == 0
        whole = torch.where(gone, 1.0, args[position] / torch.where(gone, 1.0, present))
        return operation(*args[:position], whole, *args[position + 1 :], **kwargs) * present

    return rule


divide = reciprocal_rule(torch.div, position=1, saves_result=False)
_negative_power = reciprocal_rule(torch.pow, saves_result=False)


def power(state: MaskState, input: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or exponent >= 0:
        return NotImplemented
    return _negative_power(state, input, exponent)


def clamp(state: MaskState, input: Tensor, min: Any = None, max: Any = None) -> Any:
    """Clamp a total with the slope from below, or a degree of exactly 1 hides its edge."""
    note = state.noted(input, Kind.TOTAL)
    if note is None or not isinstance(min, (int, float)):
        return NotImplemented
    clamped = torch.where(input > min, input, float(min))
    clamped = clamped if max is None else clamped.clamp(max=max)
    return state.note(clamped, Kind.TOTAL, note.companion) if min < _EPSILON else clamped


def subtract(state: MaskState, input: Any, other: Any, **options: Any) -> Any:
    """The maximum of no edges may be -inf, and only deleted edges are left to meet it."""
    if not state.noted(other, Kind.PEAK):
        return NotImplemented
    return state.note(torch.sub(input, other.nan_to_num(neginf=0.0), **options), Kind.PEAK)


def exponential(state: MaskState, input: Tensor) -> Any:
    if state.noted(input, Kind.PEAK):
        # Unlike clamp, this has a backward pass of one kernel.
        input = F.hardtanh(input, -math.inf, largest_exponent(input.dtype))
    return state.note(input.exp(), Kind.EXPONENTIAL)


def _picks_rows(name: str, args: tuple) -> bool:
    by_vector = isinstance(args[-1], Tensor) and args[-1].dim() == 1
    return by_vector and (name == "__getitem__" or (name == "index_select" and args[1] == 0))


def carry(state: MaskState, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
    """Pass a total's or a maximum's note on to a tensor that is still that, rearranged."""
    name = func.__name__
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return
    note = state.noted(args[0], Kind.TOTAL, Kind.PEAK)
    if note is None:
        if name == "detach":
            state.note(result, Kind.DETACHED)
        return
    other = args[1] if len(args) > 1 else None
    if name == "sub" or (name == "add" and not (isinstance(other, float) and other < _EPSILON)):
        return
    factor = state.noted(other, Kind.TOTAL)
    if name == "mul" and factor is None:
        return

    @once
    def companion() -> Tensor | None:
        present = note.companion()
        if name == "mul" and factor is not None and factor.companion() is not None:
            return factor.companion() * (1 if present is None else present)
        if present is not None and name in MOVES:
            if (
                _picks_rows(name, args) and present.dim() == args[0].dim()
            ):  # Bins that are the same in all columns stay one column wide.
                return func(present.expand(len(args[0]), *present.shape[1:]), *args[1:])
            return func(present.expand_as(args[0]).contiguous(), *args[1:], **kwargs)
        return present

    state.note(result, note.kind, companion)
