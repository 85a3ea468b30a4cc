"""For each kind of step: which of its rows a change reaches, and how to compute just those."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._ragged import sort_keys, starts_of
from captum_graph._replay import dense
from captum_graph._replay.bins import Bins, KnownBins
from captum_graph._replay.incremental.round import Round
from captum_graph._replay.incremental.rows import Rows
from captum_graph._replay.product import aggregate
from captum_graph._replay.rowwise import bin_index, gather_index, on_bins, on_rows
from captum_graph._replay.tape import Step, dimension
from captum_graph.masking.softmax import weighted_softmax

_LONG = 5
"""A sum is corrected, not redone, if it has this many entries for each that changed."""

_CANCELLED = 2**-4
"""A corrected sum that is this much smaller than before has lost digits, and is redone."""


class NotLocalError(Exception):
    """A step may carry a change from any row to any other."""


class Rule:
    """A step that treats each row separately. The other rules derive from it.

    Attributes:
        whole: The work of a whole pass: its rows, or for a reduction its entries.
        cost: The elements that a unit of work reads.
        width: Those that it makes.
    """

    def __init__(self, step: Step, known: KnownBins) -> None:
        self.step, self.whole = step, step.shape[0]
        self.cost = self.width = math.prod(step.shape[1:])
        self.prepare(known)

    def prepare(self, known: KnownBins) -> None:
        self.sources: list[Any] = []
        narrowed = on_rows(self.step, 0, self.sources.append)
        if narrowed is None or narrowed.sources():
            raise NotLocalError(self.step.name)

    def reach(self, now: Round) -> Rows:
        return now.spread.union(now.changed(self.sources))

    def work(self, now: Round, rows: Rows) -> int:
        return len(rows)

    def compute(self, now: Round, rows: Rows) -> None:
        some = len(rows) > 0
        now.keep(self.step, self.values(now, rows) if some else now.base.table(self.step)[:0])

    def values(self, now: Round, rows: Rows) -> Tensor:
        return _call(on_rows(self.step, len(rows), lambda value: now.take(value, rows)))


class _Gather(Rule):
    def prepare(self, known: KnownBins) -> None:
        self.index = known.of(self.step.args[2], self.step.args[0].shape[0])

    def reach(self, now: Round) -> Rows:
        return now.spread.entries(now.rows[self.step.args[0]], self.index)

    def compute(self, now: Round, rows: Rows) -> None:
        now.keep_gather(self.step, self.index)


class _Join(Rule):
    def prepare(self, known: KnownBins) -> None:
        parts = self.step.args[0]
        offsets = accumulate((part.shape[0] for part in parts), initial=0)
        self.parts = [each for each in zip(parts, offsets) if isinstance(each[0], Step)]

    def reach(self, now: Round) -> Rows:
        turn = torch.cat([now.rows[part].turn for part, _ in self.parts])
        row = torch.cat([now.rows[part].row + offset for part, offset in self.parts])
        return Rows(turn, row, self.step.shape[0])

    def values(self, now: Round, rows: Rows) -> Tensor:
        parts = [now.take(part, now.rows[part]) for part, _ in self.parts]
        return torch.cat(parts).to(self.step.dtype)


class _Reduction(Rule):
    def prepare(self, known: KnownBins) -> None:
        index = bin_index(self.step)
        assert index is not None
        self.index, self.whole = known.of(index, self.step.shape[0]), len(index)
        self.sources = []
        self.starts: list[Any] = []
        on_bins(self.step, 0, index, self.sources.append, self.starts.append)

    def reach(self, now: Round) -> Rows:
        return now.spread.bins(now.changed(self.sources), self.index, now.changed(self.starts))

    def work(self, now: Round, rows: Rows) -> int:
        return len(now.spread.entries(rows, self.index))

    def values(self, now: Round, rows: Rows) -> Tensor:
        entries = now.spread.entries(rows, self.index)
        cuts = (lambda value: now.take(value, entries), lambda value: now.take(value, rows))
        return _call(on_bins(self.step, len(rows), entries.position, *cuts))


class _Merge(_Reduction):
    """A reshape that makes one row of several, as of the flat vector of all features."""

    def prepare(self, known: KnownBins) -> None:
        self.sources, self.starts = [self.step.args[0]], []
        self.whole, self.cost, self.width = self.sources[0].shape[0], 1, 1
        self.index = _runs(known, self.whole, self.step.shape[0])

    def values(self, now: Round, rows: Rows) -> Tensor:
        entries = now.spread.entries(rows, self.index)
        return now.take(self.sources[0], entries).reshape(len(rows), *self.step.shape[1:])


class _Split(_Gather):
    """A reshape that makes several rows of one."""

    def prepare(self, known: KnownBins) -> None:
        self.index = _runs(known, self.step.shape[0], self.step.args[0].shape[0])

    compute = Rule.compute

    def values(self, now: Round, rows: Any) -> Tensor:
        return now.take(self.step.args[0], rows.bins).reshape(len(rows), *self.step.shape[1:])


def _runs(known: KnownBins, entries: int, size: int) -> Bins:
    if size == 0 or entries % size:
        raise NotLocalError("reshape")
    return known.of(torch.arange(entries, device="cpu") // (entries // size), size)


class _Softmax(Rule):
    def prepare(self, known: KnownBins) -> None:
        self.sources, self.index = list(self.step.args[:2]), known.of(*self.step.args[2:])

    def reach(self, now: Round) -> Rows:
        bins = now.spread.bins(now.changed(self.sources), self.index)
        return now.spread.entries(bins, self.index)

    def values(self, now: Round, rows: Any) -> Tensor:
        logits, weights = (now.take(source, rows) for source in self.sources)
        return weighted_softmax(logits, weights, rows.position, len(rows.bins))


class _Product(Rule):
    def prepare(self, known: KnownBins) -> None:
        pattern, self.table, self.weights = self.step.args
        self.index = known.of(pattern.index, self.step.shape[0])
        self.column = known.of(pattern.column, self.table.shape[0])
        self.heads, self.whole, self.width = pattern.heads, len(pattern.index), 1

    def _edges(self, now: Round) -> list[Rows]:
        sent = [now.spread.entries(rows, self.column) for rows in now.changed([self.table])]
        return [*now.changed([self.weights]), *sent]

    def reach(self, now: Round) -> Rows:
        return now.spread.bins(self._edges(now), self.index)

    def work(self, now: Round, rows: Rows) -> int:
        return min(self._ways(now, rows))

    def _ways(self, now: Round, rows: Rows) -> tuple[int, int]:
        """The work of summing the rows anew, and of correcting them."""
        entries = int(self.index.counts.index_select(0, rows.row).sum())
        return entries, _LONG * max(map(len, self._edges(now)))

    def values(self, now: Round, rows: Rows) -> Tensor:
        anew, correcting = self._ways(now, rows)
        if anew <= correcting:
            return self._anew(now, rows)
        before = now.base.table(self.step).index_select(0, rows.row)
        total = self._corrections(now, rows).add_(before)
        sizes = [torch.linalg.vector_norm(each, dim=-1) for each in (total, before)]
        sound = (sizes[0] >= _CANCELLED * sizes[1]).view(len(rows), -1).all(1)
        lost = (~sound).nonzero().squeeze(1)
        if len(lost) > 0:
            total.index_copy_(0, lost, self._anew(now, rows.select(lost)))
        return total

    def _anew(self, now: Round, rows: Rows) -> Tensor:
        entries = now.spread.entries(rows, self.index)
        table, places = now.locate(self.table, now.spread.through(entries, self.column))
        return self._sums(table, places, now.take(self.weights, entries), starts_of(entries.counts))

    def _corrections(self, now: Round, rows: Rows) -> Tensor:
        """What the changed edges bring to each row, less what they brought."""
        spread = now.spread
        edges = spread.union(self._edges(now))
        position = spread.places(spread.through(edges, self.index), rows) - rows.size
        edges = edges.select(sort_keys(position, len(rows))[1])
        starts = starts_of(position.bincount(minlength=len(rows)))
        senders = spread.through(edges, self.column)
        new = self._sums(*now.locate(self.table, senders), now.take(self.weights, edges), starts)
        weights = now.base.table(self.weights).index_select(0, edges.row)
        return new.sub_(self._sums(now.base.table(self.table), senders.row, weights, starts))

    def _sums(self, table: Tensor, places: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
        heads, flat = self.heads, table.reshape(-1, table.shape[-1]).contiguous()
        weights = weights.reshape(len(places), heads).T.to(table.dtype).contiguous()
        parts = [
            F.embedding_bag(
                places if heads == 1 else places * heads + head,
                flat,
                starts,
                mode="sum",
                per_sample_weights=weights[head],
            )
            for head in range(heads)
        ]
        return (parts[0] if heads == 1 else torch.cat(parts, 1)).view(-1, *self.step.shape[1:])


def rule_for(step: Step, known: KnownBins) -> Rule:
    if not step.shape:
        raise NotLocalError(step.name)
    args, kind = step.args, Rule
    if gather_index(step) is not None:
        kind = _Gather
    elif step.func is aggregate:
        kind = _Product
    elif step.func is weighted_softmax:
        kind = _Softmax
    elif bin_index(step) is not None:
        kind = _Reduction
    elif step.name == "cat" and (dimension(step) or 0) % len(step.shape) == 0:
        kind = _Join
    elif step.name == "reshape" and (before := (*args[0].shape, 0)[0]) != step.shape[0]:
        kind = _Merge if before > step.shape[0] else _Split
    return kind(step, known)


def _call(step: Step | None) -> Tensor:
    assert step is not None
    func = dense.linear if step.func is F.linear and not step.kwargs else step.func
    return func(*step.args, **step.kwargs)
