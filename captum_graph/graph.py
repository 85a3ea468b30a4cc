"""The library-neutral graph that backends read into and build from.

Unions, crops and deletions are written once, on this form. Nodes and edges are stored type by
type, and their *flat* ids run through the types in that order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from captum_graph._ragged import sort_keys, starts_of

EdgeType = tuple[str, str, str]
Fields = dict[str, Tensor]
Side = Literal["node", "edge"]
SIDES: tuple[Side, Side] = ("node", "edge")


class Field(NamedTuple):
    """Names a tensor that has a row per node, or per edge, of one type."""

    side: Side
    type: int
    name: str


@dataclass(frozen=True)
class Schema:
    """What all the graphs of one call have in common.

    Attributes:
        node_types: Sorted, so that flat ids agree between backends. So are ``edge_types``.
        fields: The tensors that follow crops and deletions.
        others: All else on the graph, each as its node or edge type, or ``None``, and its name.
            The backend takes these from ``Graph.origins``. Where it cannot, it sets each to
            ``object()``, so that a model that uses one fails.
        details: Anything more that the backend needs to build a graph.
        collated: Whether the ``others`` of a lone graph take the form that they have in a batch.
    """

    node_types: tuple[str, ...]
    edge_types: tuple[EdgeType, ...]
    heterogeneous: bool
    fields: tuple[Field, ...]
    others: tuple[tuple[Any, str], ...] = ()
    details: Any = None
    collated: bool = False

    @cached_property
    def end_types(self) -> list[tuple[int, int]]:
        """The node types at the source and the destination of each edge type."""
        position = self.node_types.index
        return [(position(source), position(target)) for source, _, target in self.edge_types]

    def types(self, side: Side) -> Sequence[Any]:
        return self.node_types if side == "node" else self.edge_types

    def label(self, field: Field) -> str:
        """The field's name, as an error message shows it."""
        owner = f" of {self.types(field.side)[field.type]!r}" if self.heterogeneous else ""
        return f"{field.name!r}{owner}"


@dataclass(eq=False)  # Not frozen, which would double the cost of reading a small graph.
class Graph:
    """One graph, or a disjoint union of several.

    Attributes:
        edge_indices: One ``[2, E]`` int64 tensor per edge type, numbered within node types.
        origins: For each graph in the union, the user's object and its position there.
        batch: The graph of each node, by flat id; ``None`` for a single graph.
        copied: Whether the fields are our own copies, and not the user's tensors.
    """

    schema: Schema
    node_counts: tuple[int, ...]
    edge_indices: tuple[Tensor, ...]
    fields: dict[Field, Tensor]
    origins: Sequence[tuple[Any, int]]
    batch: Tensor | None = None
    copied: bool = False
    edge_counts: tuple[int, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.edge_counts = tuple([index.shape[1] for index in self.edge_indices])

    @property
    def num_graphs(self) -> int:
        return len(self.origins)

    @property
    def num_nodes(self) -> int:
        return sum(self.node_counts)

    @property
    def num_edges(self) -> int:
        return sum(self.edge_counts)

    @property
    def device(self) -> torch.device:
        return self.edge_indices[0].device

    def counts(self, side: Side) -> tuple[int, ...]:
        return self.node_counts if side == "node" else self.edge_counts

    def offsets(self, side: Side) -> list[int]:
        """The first flat id of each type, then the total."""
        return [0, *accumulate(self.counts(side))]

    def shift(self, edge_type: int) -> Tensor:
        """What turns an edge type's ``[2, E]`` index into flat node ids."""
        offsets = self.offsets("node")
        ends = self.schema.end_types[edge_type]
        return torch.tensor([[offsets[end]] for end in ends], device=self.device)

    @cached_property
    def ends(self) -> Tensor:
        """``[2, E]``: the flat source and destination of every edge."""
        if len(self.node_counts) == 1:
            return join(self.edge_indices, dim=1)
        return join([index + self.shift(t) for t, index in enumerate(self.edge_indices)], dim=1)

    @cached_property
    def sorted_edges(self) -> tuple[Tensor, Tensor]:
        """Each ``source * nodes + destination`` in ascending order, and its edge."""
        source, target = self.ends
        return sort_keys(target.add(source, alpha=self.num_nodes), self.num_nodes**2)

    @cached_property
    def edge_graph(self) -> Tensor:
        """The graph that each edge belongs to."""
        return self.node_graph.index_select(0, self.ends[0])

    @cached_property
    def node_graph(self) -> Tensor:
        """The graph that each node belongs to."""
        if self.batch is not None:
            return self.batch
        return torch.zeros(self.num_nodes, dtype=torch.long, device=self.device)

    @cached_property
    def in_degrees(self) -> Tensor:
        return self.ends[1].bincount(minlength=self.num_nodes)

    @cached_property
    def node_type(self) -> Tensor:
        return self.type_of("node", torch.arange(self.num_nodes, device=self.device))

    @cached_property
    def edge_type(self) -> Tensor:
        return self.type_of("edge", torch.arange(self.num_edges, device=self.device))

    def of_type(self, side: Side, type: int, values: Tensor) -> Tensor:
        """One type's part of a value per node or edge."""
        offsets = self.offsets(side)
        return values if len(offsets) == 2 else values[offsets[type] : offsets[type + 1]]

    def typed_edges(self, values: Tensor) -> Any:
        """A value per edge in the user's form: a dict by edge type, if there are types."""
        if not self.schema.heterogeneous:
            return values
        return dict(zip(self.schema.edge_types, values.split(list(self.edge_counts))))

    def edge_parts(self, values: Any) -> list[Tensor]:
        """Values in the user's form, as one tensor per edge type in flat order."""
        if isinstance(values, Mapping):
            return [values[edge_type] for edge_type in self.schema.edge_types]
        return [values]

    def by_type(self, side: Side, ids: Tensor) -> list[Tensor]:
        """Split flat ids, which come in order of type, into ids within each type."""
        offsets = self.offsets(side)
        if len(offsets) == 2:
            return [ids]
        sizes = self.type_of(side, ids).bincount(minlength=len(offsets) - 1).tolist()
        return [part - offset for part, offset in zip(ids.split(sizes), offsets)]

    def type_of(self, side: Side, ids: Tensor) -> Tensor:
        return torch.bucketize(ids, ids.new_tensor(self.offsets(side)[1:]), right=True)

    def take(
        self,
        nodes: Tensor,
        edges: Tensor,
        ends: Tensor,
        batch: Tensor | None,
        origins: Sequence[tuple[Any, int]],
    ) -> Graph:
        """A new graph whose rows copy the given flat ids, and whose edges join ``ends``."""
        rows = {"node": self.by_type("node", nodes), "edge": self.by_type("edge", edges)}
        taken = Graph(
            self.schema,
            tuple(map(len, rows["node"])),
            ends.split([len(part) for part in rows["edge"]], dim=1),
            {f: value.index_select(0, rows[f.side][f.type]) for f, value in self.fields.items()},
            origins,
            batch,
            copied=True,
        )
        if len(self.node_counts) == 1:
            return taken
        local = tuple(index - taken.shift(t) for t, index in enumerate(taken.edge_indices))
        return replace(taken, edge_indices=local)

    def keep_edges(self, kept: Tensor) -> Graph:
        """Really delete the edges where ``kept`` is false."""
        rows = self.by_type("edge", kept.nonzero().squeeze(1))
        return replace(
            self,
            edge_indices=tuple(i.index_select(1, r) for i, r in zip(self.edge_indices, rows)),
            fields={
                field: value.index_select(0, rows[field.type]) if field.side == "edge" else value
                for field, value in self.fields.items()
            },
        )

    def to(self, device: torch.device) -> Graph:
        return replace(
            self,
            edge_indices=tuple(index.to(device) for index in self.edge_indices),
            fields={field: value.to(device) for field, value in self.fields.items()},
            batch=None if self.batch is None else self.batch.to(device),
        )

    def ownerless(self) -> Graph:
        """The same graph, without the user's objects that it came from."""
        return replace(self, origins=[(None, 0)] * self.num_graphs)

    def narrowed(self, schema: Schema) -> Graph:
        """The same graph with only the fields that ``schema`` lists."""
        return replace(self, schema=schema, fields={f: self.fields[f] for f in schema.fields})


def join(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """``torch.cat`` that does not copy a lone tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim=dim)


def union(graphs: Sequence[Graph]) -> Graph:
    """The disjoint union of graphs that share a schema."""
    if len(graphs) == 1:
        return graphs[0]
    schema, device = graphs[0].schema, graphs[0].device
    node_counts = torch.tensor([graph.node_counts for graph in graphs], device=device)
    edge_counts = torch.tensor([graph.edge_counts for graph in graphs], device=device)
    starts = starts_of(node_counts).T
    edge_indices = tuple(
        torch.cat([graph.edge_indices[t] for graph in graphs], dim=1)
        + starts[list(ends)].index_select(1, torch.repeat_interleave(edge_counts[:, t]))
        for t, ends in enumerate(schema.end_types)
    )
    sizes = torch.tensor([graph.num_graphs for graph in graphs], device=device)
    batch = torch.cat([starts_of(sizes).repeat_interleave(n) for n in node_counts.T])
    if any(graph.batch is not None for graph in graphs):
        inner = [graph.node_graph.split(list(graph.node_counts)) for graph in graphs]
        batch += torch.cat([part for of_type in zip(*inner) for part in of_type])
    return Graph(
        schema,
        tuple(node_counts.sum(0).tolist()),
        edge_indices,
        {field: torch.cat([graph.fields[field] for graph in graphs]) for field in schema.fields},
        [origin for graph in graphs for origin in graph.origins],
        batch,
        copied=True,
    )
