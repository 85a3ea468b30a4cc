"""Lays out whatever is attributed as one flat vector, which is all that a method sees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import torch
from torch import Tensor

from captum_graph._engine.examples import Examples
from captum_graph._engine.job import Job
from captum_graph._engine.runner import private_copy
from captum_graph._engine.tasks import check_choice
from captum_graph._ragged import rank_within
from captum_graph.errors import InputError
from captum_graph.graph import Field, Side, join
from captum_graph.masking import CodeGates

Wrt = Literal["edges", "nodes", "node_features", "edge_features"]


def side_of(wrt: Wrt) -> Side:
    return "node" if wrt.startswith("node") else "edge"


def check_wrt(wrt: Sequence[Wrt]) -> None:
    for kind in wrt:
        check_choice("wrt", kind, get_args(Wrt))
    if not wrt or len(set(wrt)) < len(wrt):
        raise InputError(f"wrt must name each thing once, not {tuple(wrt)}")


def feature_fields(job: Job, side: Side, type: int) -> list[Field]:
    """The field with the library's usual name if the model reads it, else all that it reads."""
    read = [field for field in job.profile.read if field[:2] == (side, type)]
    for name in job.runner.backend.feature_names[side]:
        if Field(side, type, name) in read:
            return [Field(side, type, name)]
    return read


@dataclass
class Piece:
    """One kind of variable, for the explained nodes or edges of one type."""

    wrt: Wrt
    type: int
    rows: Tensor | None
    """Numbered within the type; ``None`` for all."""
    owner: Tensor
    """The example of each row."""
    fields: list[Field]
    shape: tuple[int, ...]
    """Of one row's values."""

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        return self.owner.shape[0]

    def pick(self, values: Tensor) -> Tensor:
        """The piece's rows, from a row for each node or edge of its type."""
        return values if self.rows is None else values.index_select(0, self.rows)


class Variables:
    """The vector for some examples: a stretch per kind and type, each in order of example.

    Edges have one variable per unit, and so a single stretch for all their types.
    """

    def __init__(self, job: Job, examples: Examples, wrt: Sequence[Wrt]) -> None:
        self.job, self.examples, self.wrt = job, examples, tuple(wrt)
        self.pieces = [piece for kind in wrt for piece in self._pieces(kind)]
        self._stretches = [p for p in self.pieces if p.wrt != "edges" or p.type == 0]
        self.sizes = [
            examples.num_units if piece.wrt == "edges" else piece.count * piece.width
            for piece in self._stretches
        ]

    def _pieces(self, wrt: Wrt) -> list[Piece]:
        side, examples, graph, pieces = side_of(wrt), self.examples, self.examples.graph, []
        for t in range(len(graph.counts(side))):
            fields = [] if wrt == "edges" else feature_fields(self.job, side, t)
            shape: tuple[int, ...] = ()
            if wrt.endswith("features"):
                if not fields:
                    continue
                shapes = [tuple(graph.fields[field].shape[1:]) for field in fields]
                shape = shapes[0] if len(fields) == 1 else (sum(map(math.prod, shapes)),)
            rows, owner = None, graph.of_type(side, t, examples.owner(side))
            if examples.has_context:
                rows = (graph.of_type(side, t, examples.source(side)) >= 0).nonzero().squeeze(1)
                owner = owner.index_select(0, rows)
            pieces.append(Piece(wrt, t, rows, owner, fields, shape))
        if wrt != "edges" and not any(piece.fields for piece in pieces):
            raise InputError(f"wrt={wrt!r}, but the model reads no {side} features from the graph")
        return pieces

    @cached_property
    def inputs(self) -> Tensor:
        """The point at which the model gives its own output."""
        graph, parts = self.examples.graph, []
        for piece, size in zip(self._stretches, self.sizes):
            part = torch.ones(size, dtype=self.job.profile.dtype, device=graph.device)
            if piece.wrt.endswith("features"):
                columns = [
                    torch.where(self._codes[f], 1, piece.pick(_matrix(graph.fields[f]))).to(part)
                    for f in piece.fields
                ]
                part = join(columns, dim=1).flatten()
            parts.append(part)
        return join(parts)

    @cached_property
    def owner(self) -> Tensor:
        """The example of each variable."""
        return join(
            [
                self.examples.unit_owner if p.wrt == "edges" else p.owner.repeat_interleave(p.width)
                for p in self._stretches
            ]
        )

    @cached_property
    def place(self) -> Tensor:
        """The number of each variable within its example."""
        return rank_within(self.owner, self.examples.size)

    @cached_property
    def _kind(self) -> Tensor:
        """Each variable's position in ``Wrt``."""
        kinds = self.owner.new_tensor([get_args(Wrt).index(p.wrt) for p in self._stretches])
        return kinds.repeat_interleave(self.owner.new_tensor(self.sizes))

    @property
    def is_feature(self) -> Tensor:
        return self._kind >= get_args(Wrt).index("node_features")

    @property
    def share_of_kind(self) -> Tensor:
        """One over the number of variables of the same kind in the same example."""
        group = self.owner * len(get_args(Wrt)) + self._kind
        return 1 / group.bincount()[group].to(self.job.profile.training_dtype)

    def _split(self, points: Tensor) -> Sequence[Tensor]:
        return points.split(self.sizes, dim=-1) if len(self.sizes) > 1 else [points]

    def tile(self, points: Tensor) -> Tensor:
        """``[copies, variables]`` as one point for ``examples.repeat(copies)``."""
        return join([part.flatten() for part in self._split(points)])

    def to_rows(self, scores: Tensor, additive: bool) -> list[Tensor]:
        """``[K, variables]`` as ``[K, rows, ...]`` per piece. Tied edges share or split a score."""
        examples, values = self.examples, []
        for piece, part in zip(self._stretches, self._split(scores)):
            if piece.wrt != "edges":
                values.append(part.reshape(len(scores), piece.count, *piece.shape))
                continue
            part = part / examples.unit_sizes if additive else part
            values += [
                part.index_select(
                    1, p.pick(examples.graph.of_type("edge", p.type, examples.edge_unit))
                )
                for p in self.pieces
                if p.wrt == "edges"
            ]
        return values

    def from_rows(self, values: Sequence[Tensor]) -> Tensor:
        """The point that has the given ``[rows, ...]`` per piece. Tied edges are averaged."""
        examples, parts = self.examples, []
        on_edges = [value for p, value in zip(self.pieces, values) if p.wrt == "edges"]
        for piece, value in zip(self.pieces, values):
            if piece.wrt != "edges":
                parts.append(value.flatten())
            elif piece.type == 0:
                units = examples.edge_unit[examples.edge_place >= 0]
                total = value.new_zeros(examples.num_units).index_add(0, units, join(on_edges))
                parts.append(total / examples.unit_sizes)
        return join(parts)

    def from_flat(self, on_nodes: Tensor, on_edges: Tensor) -> Tensor:
        """The point that has the given value for each of the chunk's nodes and edges."""
        graph, values = self.examples.graph, {"node": on_nodes, "edge": on_edges}
        sides = [side_of(piece.wrt) for piece in self.pieces]
        return self.from_rows(
            [p.pick(graph.of_type(s, p.type, values[s])) for s, p in zip(sides, self.pieces)]
        )

    def outputs(self, point: Tensor, sanitise: bool = False, in_torch: bool = False) -> Tensor:
        """The model's outputs at a point. ``in_torch``, gradients avoid a library's own kernels."""
        graph, mask, masking = self.examples.graph, None, self.job.subject.masking
        fields: dict[Field, Tensor] = {}
        gates: dict[Field, Tensor] = {}
        parts = self._split(point)
        # Node masks come last, since they scale the features.
        for piece, part in sorted(zip(self._stretches, parts), key=lambda p: p[0].wrt == "nodes"):
            if piece.wrt == "edges":
                deleting = masking == "delete"
                mask = self.examples.on_edges(part.clamp(min=0) if deleting else part, 1.0)
                continue
            widths = [math.prod(graph.fields[field].shape[1:]) for field in piece.fields]
            columns = part.view(piece.count, piece.width)
            per_field = (
                [columns] * len(widths) if piece.wrt == "nodes" else columns.split(widths, 1)
            )
            for field, new in zip(piece.fields, per_field):
                original, codes = graph.fields[field], self._codes[field]
                if codes.any():
                    ones = new.new_ones(_matrix(original).shape)
                    old = _matrix(gates[field]) if field in gates else ones
                    gates[field] = _update(old, piece, new, codes).view(original.shape)
                if not codes.all():
                    old = _matrix(fields.get(field, original))
                    fields[field] = _update(old, piece, new, ~codes).view(original.shape)
        if mask is None and in_torch and point.requires_grad:
            mask, masking = point.new_ones(graph.num_edges), "message"
        outputs = self.job.runner.outputs(
            self.examples, mask, masking, fields=fields, gates=gates, sanitise=sanitise
        )
        if "edges" in self.wrt:
            self.job.routes.note(self.examples)
        return outputs

    @property
    def _codes(self) -> dict[Field, Tensor]:
        """For each field, the columns that hold codes: integers, or floats that get embedded."""
        profile = self.job.profile
        if profile.codes is None:
            graph, gates = private_copy(self.examples.graph), CodeGates()
            tables = [graph.fields[field] for field in profile.read]
            for table in tables:
                gates.follow(table, table.new_ones(table.shape[1:], dtype=torch.float32))
            with torch.no_grad():
                self.job.runner.call(graph, self.job.runner.links(self.examples), gates=gates)
            profile.codes = {
                field: embedded | (not table.is_floating_point())
                for field, table, embedded in zip(profile.read, tables, gates.embedded())
            }
        return profile.codes


def _matrix(values: Tensor) -> Tensor:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _update(old: Tensor, piece: Piece, new: Tensor, columns: Tensor) -> Tensor:
    """``old``, with the piece's rows replaced in the given columns, or scaled by a node mask."""
    rows, new = None if piece.count == len(old) else piece.rows, new.to(old.dtype)
    if piece.wrt == "nodes":
        # One factor per row, so that it can move behind the linear layer that narrows them.
        new = old * (new if rows is None else new.new_ones(len(old), 1).index_copy(0, rows, new))
    elif rows is not None:
        new = old.index_copy(0, rows, new)
    return new if columns.all() else torch.where(columns, new, old)
