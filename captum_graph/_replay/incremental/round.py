"""Holds the base pass and a round's changed rows, and reads any row from the right one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from captum_graph._replay.bins import Bins
from captum_graph._replay.incremental.rows import Rows, Spread
from captum_graph._replay.tape import Step, Tape


class Base:
    """Each step's result in the base pass, with room behind it for a round's changed rows."""

    def __init__(self, tape: Tape, point: Tensor) -> None:
        self._tables = tape.trace(point)

    def table(self, value: Any) -> Tensor:
        return self._tables[value] if isinstance(value, Step) else value

    def extended(self, step: Step, changed: Tensor) -> Tensor:
        table, size = self._tables[step], step.shape[0]
        if len(table) < size + len(changed):
            table = table.new_empty(size + len(changed) * 5 // 4, *table.shape[1:])
            table[:size] = self._tables[step][:size]
            self._tables[step] = table
        if len(changed) > 0:  # Else the table may still be a view that cannot be written to.
            table[size : size + len(changed)] = changed
        return table


class Round:
    def __init__(self, base: Base, spread: Spread) -> None:
        self.base, self.spread = base, spread
        self.rows: dict[Step, Rows] = {}
        self._known: dict[Step, dict[Rows, Tensor]] = defaultdict(dict)
        self._tables: dict[Step, Tensor] = {}
        self._gathers: dict[Step, Bins] = {}

    def changed(self, values: Iterable[Any]) -> list[Rows]:
        return [self.rows[value] for value in values if isinstance(value, Step)]

    def keep(self, step: Step, values: Tensor) -> None:
        self._known[step][self.rows[step]] = values

    def keep_gather(self, step: Step, index: Bins) -> None:
        """Its rows are read from its source when they are wanted."""
        self._gathers[step] = index
        if step.args[0] not in self._gathers:
            self._table(step.args[0])

    def forget(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self._known.pop(step, None)

    def take(self, value: Any, rows: Rows) -> Tensor:
        """Some rows of a step or a constant, as they are in their turns."""
        known = self._known[value] if isinstance(value, Step) else {}
        if rows not in known:
            table, places = self.locate(value, rows)
            known[rows] = table.index_select(0, places)
        return known[rows]

    def locate(self, value: Any, rows: Rows) -> tuple[Tensor, Tensor]:
        """As ``take``, as a table and places in it."""
        if not isinstance(value, Step):
            return value, rows.row
        if value in self._gathers:
            return self.locate(value.args[0], self.spread.through(rows, self._gathers[value]))
        return self._table(value), self.spread.places(rows, self.rows[value])

    def _table(self, step: Step) -> Tensor:
        if step not in self._tables:
            self._tables[step] = self.base.extended(step, self._known[step][self.rows[step]])
        return self._tables[step]
