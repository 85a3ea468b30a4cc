"""Converts between rows of examples and tensors shaped like the user's input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.examples import Examples
from captum_graph._engine.job import Job
from captum_graph._engine.memory import check_fits
from captum_graph._engine.variables import Piece, Variables, Wrt, side_of
from captum_graph._ragged import inverse, sort_keys
from captum_graph.errors import InputError
from captum_graph.graph import join


def _positions(variables: Variables, piece: Piece) -> Tensor:
    """Where the piece's rows lie in a single input, within their type."""
    side, examples = side_of(piece.wrt), variables.examples
    flat = piece.pick(examples.graph.of_type(side, piece.type, examples.source(side)))
    return flat - variables.job.sample.offsets(side)[piece.type] if piece.type else flat


@dataclass
class _Column:
    """The scores of one kind and type so far."""

    values: list[Tensor] = field(default_factory=list)
    owners: list[Tensor] = field(default_factory=list)
    positions: list[Tensor] = field(default_factory=list)
    counts: list[Tensor] = field(default_factory=list)
    """Each graph's rows. They are split off last, or small tensors would pin the freed heap."""


class Results:
    """Collects ``[K, rows, ...]`` scores, chunk by chunk."""

    def __init__(
        self, job: Job, wrt: Sequence[Wrt], keep_first_dimension: bool, expected: int | None
    ) -> None:
        self.expected = expected
        self.job, self.wrt, self.keep_first_dimension = job, wrt, keep_first_dimension
        self.count = 0
        self._columns: dict[tuple[Wrt, int], _Column] = {}

    def add(self, variables: Variables, scores: Tensor, additive: bool) -> None:
        examples = variables.examples
        self.check_room(variables, len(scores))
        for piece, values in zip(variables.pieces, variables.to_rows(scores, additive)):
            column = self._columns.setdefault((piece.wrt, piece.type), _Column())
            if self.job.inputs.single:
                column.values.append(values)
                column.positions.append(_positions(variables, piece))
                if self.job.focus is not None:
                    column.owners.append(piece.owner + self.count)
            else:
                values, counts = _by_graph(examples, piece, values)
                column.values.append(values)
                column.counts.append(counts)
        self.count += examples.size

    def check_room(self, variables: Variables, targets: int = 1) -> None:
        """Estimate the whole result from the first chunk."""
        examples = self.expected
        if examples is None or self.count > 0:
            return
        sparse = self.job.focus is not None
        element = torch.finfo(self.job.profile.dtype).bits // 8
        per_target = sum(p.count * (p.width * element + 24 * sparse) for p in variables.pieces)
        needed = 2 * targets * per_target * examples / variables.examples.size
        what = f"the scores of {examples:,} examples and {targets} targets"
        check_fits(what, needed, self.job.sample.device, "Explain fewer of them per call")

    def finish(self) -> list[Any]:
        """One result for each kind in ``wrt``."""
        return [self._finish(kind) for kind in self.wrt]

    def _finish(self, wrt: Wrt) -> Any:
        schema, side = self.job.sample.schema, side_of(wrt)
        by_type = {
            schema.types(side)[t]: self._assemble(column, self.job.sample.counts(side)[t])
            for (kind, t), column in self._columns.items()
            if kind == wrt
        }
        if not schema.heterogeneous:
            return next(iter(by_type.values()))
        if self.job.inputs.single:
            return by_type
        return [dict(zip(by_type, of_graph)) for of_graph in zip(*by_type.values())]

    def _assemble(self, column: _Column, count: int) -> Any:
        keep = self.keep_first_dimension
        if not self.job.inputs.single:
            graphs = []
            while column.values:
                values, counts = column.values.pop(0), column.counts.pop(0).tolist()
                # Copies, because a view would keep, and save, its whole chunk.
                graphs += torch.ops.aten.split_with_sizes_copy(
                    values if keep else values[0], counts, int(keep)
                )
            return graphs
        values, positions = join(column.values, dim=1), join(column.positions)
        if self.job.focus is None or self.job.focus.lone:
            dense = _spread(values, positions, count)
            return dense if keep else dense[0]
        owners = join(column.owners)
        keys = owners * count + positions
        if (keys.diff() < 0).any():
            order = keys.argsort()
            owners, positions, values = owners[order], positions[order], values[:, order]
        # Written once and in order, since with many targets the indices outweigh all else.
        indices = positions.new_empty(3, len(values), len(positions))
        indices[0] = torch.arange(len(values), device=values.device)[:, None]
        indices[1], indices[2] = owners, positions
        first, shape = int(not keep), (len(values), self.count, count, *values.shape[2:])
        return torch.sparse_coo_tensor(
            indices[first:].flatten(1),
            values.flatten(0, 1),
            shape[first:],
            device=values.device,
            is_coalesced=True,
            check_invariants=False,
        )


def _by_graph(examples: Examples, piece: Piece, values: Tensor) -> tuple[Tensor, Tensor]:
    """All the rows, graph by graph, and how many each graph has."""
    side = side_of(piece.wrt)
    owner = examples.graph.of_type(side, piece.type, examples.owner(side))
    values = values if piece.rows is None else _spread(values, piece.rows, len(owner))
    if (owner.diff() < 0).any():
        values = values.index_select(1, owner.argsort(stable=True))
    return values, owner.bincount(minlength=examples.size)


def _spread(values: Tensor, positions: Tensor, count: int) -> Tensor:
    return values.new_zeros(len(values), count, *values.shape[2:]).index_copy_(1, positions, values)


def read_rows(given: Any, name: str, variables: Variables, piece: Piece, start: int) -> Tensor:
    """The piece's rows of something shaped like a result, for the examples from ``start`` on."""
    job, examples, side = variables.job, variables.examples, side_of(piece.wrt)
    like: Any = {"dtype": job.profile.dtype, "device": examples.graph.device}

    def of_type(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        key = examples.graph.schema.types(side)[piece.type]
        if key not in value:
            raise InputError(f"{name} has no entry for {key!r}")
        return value[key]

    def fitted(value: Any, *shape: int) -> Tensor:
        value, shape = torch.as_tensor(of_type(value), **like), (*shape, *piece.shape)
        value = value.detach() if value.requires_grad else value
        if value.shape == shape:
            return value
        if value.is_sparse or name == "scores" or not _fits(value, shape):
            raise InputError(f"{name} has shape {tuple(value.shape)}, but {shape} is needed")
        return value.expand(shape)

    if isinstance(given, Real) or (not job.inputs.single and not isinstance(given, Sequence)):
        return fitted(given, piece.count)
    if not job.inputs.single:
        if len(given) < start + examples.size:
            raise InputError(f"{name} has {len(given)} entries, but there are more graphs")
        owner = examples.graph.of_type(side, piece.type, examples.owner(side))
        counts = owner.bincount(minlength=examples.size)
        values = torch.cat([fitted(given[start + i], n) for i, n in enumerate(counts.tolist())])
        return values.index_select(0, piece.pick(inverse(sort_keys(owner, examples.size)[1])))
    count, positions = job.sample.counts(side)[piece.type], _positions(variables, piece)
    per_target = torch.as_tensor(of_type(given)).dim() > 1 + len(piece.shape)
    if job.focus is None or not per_target:
        return fitted(given, count)[positions]
    values = fitted(given, job.focus.nodes.shape[1], count)
    if not values.is_sparse:
        return values[piece.owner + start, positions]
    values = values.coalesce()
    stored = torch.cat(
        [values.indices()[0] * count + values.indices()[1], positions.new_full((1,), 2**62)]
    )
    wanted = (piece.owner + start) * count + positions
    found = torch.searchsorted(stored, wanted)
    padded = torch.cat([values.values(), values.values().new_zeros(1, *piece.shape)])
    return padded[torch.where(stored[found] == wanted, found, -1)]


def _fits(value: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(value.shape[::-1], shape[::-1])
    return value.dim() <= len(shape) and all(have in (1, need) for have, need in pairs)
