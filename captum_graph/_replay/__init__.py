"""Runs a function many times at the cost of only the work that depends on its input.

The first call is recorded. What does not depend on the input becomes a constant, masked
aggregations become sparse products, and later calls play the remaining steps back.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from captum_graph._replay.optimise import optimise
from captum_graph._replay.record import Recorder
from captum_graph._replay.tape import Tape

__all__ = ["Tape", "optimise", "record"]


def record(
    function: Callable[[Tensor], Tensor], point: Tensor, frozen: bool = False
) -> Tape | None:
    """The calls that ``function`` makes, or ``None`` if its course depends on its input."""
    point = point.detach().clone().requires_grad_()
    with torch.enable_grad(), Recorder(point, frozen) as recorder:
        output = function(point)
    return recorder.finish(output)
