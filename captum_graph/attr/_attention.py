"""Finds each softmax over edges on a tape, and makes it one step, for DeepLIFT.

Taken apart, a softmax's exponentials span many orders of magnitude between baseline and input, and
their secants are meaningless. As a whole it is bounded, and ignores shifts of its logits.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.rounding import agree
from captum_graph._replay.fusion import unfused
from captum_graph._replay.tape import Step, Tape, row_index
from captum_graph.masking.primitives import along, at_most_one, weighted_sum
from captum_graph.masking.softmax import weighted_softmax

_RESHAPES = ("clone", "flatten", "unsqueeze", "view")


def attention(logits: Tensor, weights: Tensor, spread: Tensor, size: int) -> Tensor:
    """Each edge's weight times its share of the softmax, as the masking rules compute it."""
    count = logits.new_zeros(size, *logits.shape[1:]).scatter_add(0, spread, weights)
    shares = weighted_softmax(logits, weights, row_index(spread, logits), size)
    return weights * shares * at_most_one(count).gather(0, spread).square()


def with_whole_softmaxes(tape: Tape, *points: Tensor) -> tuple[Tape, list[Tensor]]:
    """The new tape and its results, or the old one if they would change: ``exp / (1 + sum)``."""
    whole, results = tape.rewritten(_rewrite), [tape(point) for point in points]
    if any(step.func is attention for step in whole.steps):
        rewritten = [whole(point) for point in points]
        if all(map(agree, rewritten, results)):
            return whole, rewritten
    return tape, results


def _named(value: Any, *names: str) -> bool:
    return isinstance(value, Step) and value.name in names


def _rewrite(step: Step) -> Step:
    plain = unfused(step)
    if plain.func is not weighted_sum or plain.args[1] != 0:
        return step
    messages, _, index, weights, size = plain.args

    def replaced(value: Any) -> Step | None:
        """``value`` times the weights, if a softmax with those weights is one of its factors."""
        if not isinstance(value, Step) or not _is_per_edge(value.shape, len(index)):
            return None
        if (logits := _logits_of(value, index)) is not None:
            rank, like = len(value.shape), {"shape": value.shape, "dtype": value.dtype}
            each = Step(_spread, (weights, value.shape), {}, **like)  # type: ignore[arg-type]
            spread = along(index, 0, rank).expand(value.shape)
            return replace(value, func=attention, args=(logits, each, spread, size), kwargs={})
        factors = (0, 1) if value.name == "mul" else (0,) * _named(value, *_RESHAPES)
        for position in factors:
            if (inner := replaced(value.args[position])) is not None:
                return replace(
                    value, args=(*value.args[:position], inner, *value.args[position + 1 :])
                )
        return None

    moved = replaced(messages)
    ones = torch.ones(len(index), dtype=weights.dtype, device=index.device)
    return step if moved is None else replace(plain, args=(moved, 0, index, ones, size))


def _is_per_edge(shape: tuple[int, ...], edges: int) -> bool:
    """A DGL mailbox has them by node, and then by neighbour."""
    return len(shape) > 0 and edges in (shape[0], math.prod(shape[:2]))


def _spread(weights: Tensor, shape: tuple[int, ...]) -> Tensor:
    return along(weights, 0, len(shape)).expand(shape)


def _logits_of(value: Step, index: Tensor) -> Any:
    """``logits``, if the value is ``exp(logits - peak)`` over its own sum by ``index``."""
    whole = value.args[0] if _named(value, "mul") else value
    if _named(whole, "weighted_softmax"):
        return whole.args[0] if torch.equal(whole.args[2], index) else None
    faded = _named(value, "mul") and _named(value.args[0], "div")
    if faded and not _named(value.args[0].args[1], "where"):
        return None
    quotient = value.args[0] if faded else value
    if not _named(quotient, "div") or not _named(top := quotient.args[0], "exp"):
        return None
    total = quotient.args[1]
    while isinstance(total, Step) and total.func is not weighted_sum:
        carried = [arg for arg in total.args if isinstance(arg, Step) and arg.dtype == total.dtype]
        total = carried[0] if carried else None
    if total is None or isinstance(total, Tensor) or total.args[0] is not top:
        return None
    if not torch.equal(total.args[2], index):
        return None
    shifted = top.args[0].args[0] if _named(top.args[0], "hardtanh") else None
    return shifted.args[0] if _named(shifted, "sub") else top.args[0]  # type: ignore[union-attr]
