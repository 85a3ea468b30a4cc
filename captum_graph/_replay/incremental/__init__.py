"""Replays a tape for inputs that differ from a base in few values, on the rows that those reach.

Deleting an edge changes its ends in the first layer, their neighbours in the second, and so on.
Only those rows are computed, and the others are read from the base pass. A *round* follows
several variants of the input at once, each of which is a *turn*.
"""

from __future__ import annotations

import torch
from torch import Tensor

from captum_graph._replay.bins import KnownBins
from captum_graph._replay.fusion import Fusion
from captum_graph._replay.incremental.forms import Forms
from captum_graph._replay.incremental.round import Base, Round
from captum_graph._replay.incremental.rows import Rows, Spread
from captum_graph._replay.incremental.rules import NotLocalError, rule_for
from captum_graph._replay.optimise import simplified
from captum_graph._replay.tape import Tape

__all__ = ["Incremental", "NotLocalError"]

_TRACKING = 16
_INDEX_WIDTH = 8
"""Keeping track of a row takes the time of so many elements, and the memory of so many."""


class Incremental:
    """For the CPU. It raises ``NotLocalError`` if a step is not known to keep rows apart.

    Attributes:
        outputs: The tape's, at the base ``point``.
        longest: The most rows that any step has or reads.
        cost: Of a whole pass, in elements read.
    """

    def __init__(self, tape: Tape, point: Tensor) -> None:
        self._tape, known = simplified(tape, Fusion().sums).rewritten(Forms()), KnownBins()
        self._rules = [rule_for(step, known) for step in self._tape.steps]
        self._base = Base(self._tape, point)
        self.outputs = self._base.table(self._tape.output)
        self.longest = max(len(point), *(max(r.whole, r.step.shape[0]) for r in self._rules))
        self.cost = sum(rule.whole * rule.cost for rule in self._rules)
        self._scratch = torch.zeros(0, dtype=torch.int32, device=point.device)

    def measure(self, turn: Tensor, place: Tensor) -> tuple[int, int]:
        """The cost of a round, and the most elements that one of its steps would make."""
        now, cost, largest = self._round(turn, place), 0, 0
        for rule in self._rules:
            rows = now.rows[rule.step] = rule.reach(now)
            work = rule.work(now, rows)
            cost += work * (rule.cost + _TRACKING)
            largest = max(largest, work * max(rule.width, _INDEX_WIDTH))
        return cost, largest

    def __call__(self, turn: Tensor, place: Tensor, values: Tensor) -> tuple[Rows, Tensor]:
        """The output rows that may change when, in each ``turn``, the input has other values."""
        now = self._round(turn, place)
        now.keep(self._tape.input, values)
        for rule in self._rules:
            rows = now.rows[rule.step] = rule.reach(now)
            rule.compute(now, rows)
            now.forget(self._tape.last_uses[rule.step])
        return rows, now.take(self._tape.output, rows)

    def _round(self, turn: Tensor, place: Tensor) -> Round:
        if len(self._scratch) < (needed := (int(turn.max()) + 1) * self.longest):
            self._scratch = self._scratch.new_zeros(needed * 5 // 4)
        now = Round(self._base, Spread(self._scratch))
        now.rows[self._tape.input] = Rows(turn, place, self._tape.input.shape[0])
        return now
