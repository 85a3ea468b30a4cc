"""Runs a function many times at the cost of only the work that depends on its input.

The first call is recorded. What does not depend on the input becomes a constant, masked
aggregations become sparse products, and later calls play the remaining steps back.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from captum_graph._replay.optimise import optimise
from captum_graph._replay.record import Recorder
from captum_graph._replay.tape import Tape

__all__ = ["Tape", "record"]


def record(function: Callable[[Tensor], Tensor], point: Tensor) -> Tape | None:
    """A tape that computes ``function``, or ``None`` if its course depends on its input."""
    point = point.detach().clone().requires_grad_()
    with Recorder(point) as recorder:
        output = function(point)
    tape = recorder.finish(output)
    return None if tape is None else optimise(tape)
