"""Self-check: whether the output depends on values that left torch, where no gradient follows.

A model may only log them, or choose by them. So it runs at two points near each other, and at the
second once more with the values that left at the first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._engine.checks import chance
from captum_graph._engine.runner import Runner
from captum_graph._engine.stops import is_leak
from captum_graph.backend import Backend
from captum_graph.errors import UnsupportedModelError

_STEP, _TRIALS = 0.02, 3
"""A step can tip a choice, but seldom does so in every trial."""

_NOTABLE = 0.1
"""Of the output's change."""


class _Leaks(TorchFunctionMode):
    """Keeps the values that leave torch, or hands out the ``earlier`` ones in their place."""

    def __init__(self, backend: Backend, earlier: Iterator[Any] | None = None) -> None:
        super().__init__()
        self._backend, self._earlier = backend, earlier
        self.values: list[Any] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not is_leak(func, args, self._backend):
            return result
        self.values.append(deepcopy(result))
        return result if self._earlier is None else next(self._earlier)


@torch.no_grad()
def check_leaks(runner: Runner, model: Callable[[Tensor], Tensor], point: Tensor) -> bool:
    """Raise if gradients would miss much. Returns ``False`` if no value left torch here."""
    for trial in range(_TRIALS):
        near, nearer = (
            point * (1 - _STEP * chance(len(point), 2 * trial + n, point.device).to(point.dtype))
            for n in (0, 1)
        )
        with _Leaks(runner.backend) as leaks:
            first = model(near)
        if not leaks.values:
            return False
        second = model(nearer)
        try:
            with _Leaks(runner.backend, iter(leaks.values)):
                held = model(nearer)
        except Exception:  # They no longer fit, so a choice was tipped.
            return True
        missed = (held - second).abs().sum() / (first - second).abs().sum()
        if not missed > _NOTABLE or runner.agree(held, second):
            return True
    raise UnsupportedModelError(
        "a part of the model's output is computed outside torch, where no gradient follows. Look "
        "for .numpy(), .item() or .tolist() inside the model, or use a method that needs no "
        "gradient (Occlusion, ShapleyValues, SubgraphX, LinearTAGE)"
    )
