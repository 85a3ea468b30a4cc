"""Sets of changed rows, and how they spread through gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from captum_graph._ragged import expand_ranges
from captum_graph._replay.bins import Bins
from captum_graph.graph import join

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(eq=False)
class Rows:
    """Some of the ``size`` rows of a tensor, each in some turn."""

    turn: Tensor
    row: Tensor
    size: int

    def __len__(self) -> int:
        return self.row.shape[0]

    @cached_property
    def keys(self) -> Tensor:
        return self.row.add(self.turn, alpha=self.size)

    def select(self, chosen: Tensor) -> Rows:
        return Rows(self.turn.index_select(0, chosen), self.row.index_select(0, chosen), self.size)


@dataclass(eq=False)
class Entries(Rows):
    """All the entries that ``index`` has for some ``bins``, bin by bin."""

    index: Bins
    bins: Rows
    position: Tensor
    """Of each entry's bin, among ``bins``."""
    counts: Tensor


def _remembered(method: Method) -> Method:
    """Equal questions get the same object, by which later steps know that their rows line up."""

    @wraps(method)
    def answer(self: Spread, *args: Any) -> Any:
        if (key := (method, *args)) not in self.answers:
            self.answers[key] = method(self, *args)
        return self.answers[key]

    return cast(Method, answer)


class Spread:
    """Works out the sets of one round, without sorting or searching.

    Args:
        scratch: A zero for each turn and each row of the longest tensor. They are zeros after, too.
    """

    def __init__(self, scratch: Tensor) -> None:
        self._scratch = scratch
        self.answers: dict[tuple, Any] = {}

    @_remembered
    def entries(self, bins: Rows, index: Bins) -> Entries:
        """Those that a gather copies from the bins, or that a scatter sends into them."""
        counts = index.counts.index_select(0, bins.row)
        position, found = expand_ranges(index.starts.index_select(0, bins.row), counts)
        turn, entry = bins.turn.index_select(0, position), index.elements.index_select(0, found)
        return Entries(turn, entry, len(index.index), index, bins, position, counts)

    @_remembered
    def through(self, entries: Rows, index: Bins) -> Rows:
        """The bin of each entry, with repeats."""
        return Rows(entries.turn, index.index.index_select(0, entries.row), index.size)

    def bins(self, sets: Sequence[Rows], index: Bins, others: Sequence[Rows] = ()) -> Rows:
        """The bins that hold an entry of any of the sets, and ``others``."""
        whole = [each for each in sets if isinstance(each, Entries) and each.index is index]
        repeating = [self.through(each, index) for each in sets if each not in whole]
        return self.union([*(each.bins for each in whole), *others], repeating)

    def union(self, sets: Sequence[Rows], repeating: Sequence[Rows] = ()) -> Rows:
        """The largest of ``sets`` itself, if it holds all the rest."""
        sets = sorted(dict.fromkeys(sets), key=len, reverse=True)
        if len(sets) == 1 and not repeating:
            return sets[0]
        joined = self._distinct(*sets, *repeating)
        return sets[0] if sets and len(joined) == len(sets[0]) else joined

    @_remembered
    def _distinct(self, *sets: Rows) -> Rows:
        every = Rows(join([s.turn for s in sets]), join([s.row for s in sets]), sets[0].size)
        numbers = torch.arange(len(every), dtype=torch.int32, device=every.row.device)
        last = self._look_up(every.keys, numbers, every.keys) == numbers
        return every.select(last.nonzero().squeeze(1))

    @_remembered
    def places(self, wanted: Rows, changed: Rows) -> Tensor:
        """Where the wanted rows lie, in a table of the base's rows and then the changed ones."""
        own = torch.arange(changed.size, changed.size + len(changed), device=wanted.row.device)
        return wanted.row + self._look_up(changed.keys, (own - changed.row).int(), wanted.keys)

    def _look_up(self, keys: Tensor, values: Tensor, wanted: Tensor) -> Tensor:
        found = self._scratch.scatter_(0, keys, values).index_select(0, wanted)
        self._scratch.scatter_(0, keys, 0)
        return found
