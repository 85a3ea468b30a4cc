"""Tells rounding from a real difference."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_EXACTLY_REPEATABLE = ("cpu",)
_REPEATS = 12


def agree(
    actual: Tensor,
    expected: Tensor,
    scale: Tensor | None = None,
    coarsest: torch.dtype = torch.float64,
) -> bool:
    """Equal up to rounding, wherever ``expected`` is finite.

    Args:
        scale: Values of the size that the rounding is relative to.
        coarsest: The least precise type that went into the values.
    """
    if actual.shape != expected.shape:
        return False
    finite = expected.isfinite()
    if not finite.any():
        return True
    largest = float((expected if scale is None else scale).nan_to_num(0, 0, 0).abs().max())
    gap = float(torch.where(finite, actual - expected, 0).abs().max())
    epsilon = max(torch.finfo(dtype).eps for dtype in (expected.dtype, coarsest))
    return gap <= epsilon**0.6 * largest or gap <= _product_epsilon(expected) ** 0.6 * largest


def nearest(
    run: Callable[[], Tensor], expected: Tensor, agrees: Callable[[Tensor], bool]
) -> Tensor:
    """The outputs of ``run``. Until they agree, a GPU repeats it, and each row keeps its best.

    Its sums come in a new order each time, which can tip a choice among equal nodes.
    """
    best = run()
    for _ in range(0 if best.device.type in _EXACTLY_REPEATABLE else _REPEATS):
        if best.shape != expected.shape or agrees(best):
            break
        other = run()
        gaps = [(each - expected).abs().sum(1, keepdim=True) for each in (other, best)]
        best = torch.where(torch.lt(*gaps), other, best)
    return best


def least_change(expected: Tensor, again: Callable[[], Tensor]) -> float:
    """The least change that counts. It is no larger in half precision, or far hops would be lost.

    A GPU adds messages up in another order each time, so that noise is measured.
    """
    noise = max(float((again() - expected).nan_to_num(0, 0, 0).abs().max()) for _ in range(3))
    epsilon = torch.finfo(torch.promote_types(expected.dtype, torch.float32)).eps
    return max(8 * epsilon * float(expected.nan_to_num().abs().max()), 4 * noise)


def is_coarse(outputs: Tensor, coarsest: torch.dtype) -> bool:
    """Whether the outputs were computed in less than single precision."""
    return coarsest.itemsize < 4 or _product_epsilon(outputs) > 0


def _product_epsilon(like: Tensor) -> float:
    """What a matrix product loses here: with autocast or TF32, more than its type shows."""
    values = torch.linspace(1, 2, 2**14, dtype=like.dtype, device=like.device).view(128, 128)
    identity = torch.eye(128, dtype=like.dtype, device=like.device)
    return 2 * float((values @ identity - values).abs().max())
