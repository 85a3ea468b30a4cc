"""Several examples as one graph. An example is a graph, or the neighbourhood of a node or link."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from captum_graph._ragged import Groups, inverse, starts_of
from captum_graph.graph import Graph, Side


@dataclass(frozen=True)
class Examples:
    """A disjoint union, and how its parts map back to the user's input.

    A *unit* is what one mask value controls: an edge, or an edge and its tied reverse.

    Attributes:
        node_owner: The example of each node. ``edge_owner`` likewise.
        node_source: Each node's flat id in the input, or -1 if it is only there as context.
            ``edge_source`` likewise.
        edge_place: The number of each edge's unit within its example, or -1 for context.
        focus: ``[1, size]`` target nodes or ``[2, size]`` ends of target links, as flat ids.
        multiplicity: How many of the input's edges each edge stands for; ``None`` if always one.
        focus_types: The node type of each row of ``focus``.
        whole: The graph that the neighbourhoods were cropped from.
        has_context: ``False`` if every node and edge is known to be explained.
    """

    graph: Graph
    size: int
    node_owner: Tensor
    node_source: Tensor
    edge_source: Tensor
    edge_place: Tensor
    focus: Tensor | None = None
    multiplicity: Tensor | None = None
    focus_types: tuple[int, ...] = ()
    whole: Graph | None = None
    has_context: bool = True

    @cached_property
    def edge_owner(self) -> Tensor:
        if self.node_owner is self.graph.node_graph:
            return self.graph.edge_graph
        return self.node_owner.index_select(0, self.graph.ends[0])

    def remember(self, outputs: Tensor) -> None:
        """Keep the model's outputs on these examples as they are, to save a pass later."""
        vars(self)["known_outputs"] = outputs.detach()

    @cached_property
    def known_outputs(self) -> Tensor | None:
        return None

    def owner(self, side: Side) -> Tensor:
        return self.node_owner if side == "node" else self.edge_owner

    def source(self, side: Side) -> Tensor:
        return self.node_source if side == "node" else self.edge_source

    @cached_property
    def unit_counts(self) -> Tensor:
        counts = self.edge_place.new_zeros(self.size)
        return counts.scatter_reduce_(0, self.edge_owner, self.edge_place + 1, "amax")

    @cached_property
    def unit_owner(self) -> Tensor:
        if self.size == 1:
            return self.edge_place.new_zeros(self.num_units)
        return torch.repeat_interleave(self.unit_counts)

    @cached_property
    def num_units(self) -> int:
        return int(self.unit_counts.sum())

    @cached_property
    def edge_unit(self) -> Tensor:
        """Each edge's unit, numbered example by example. Context gets ``num_units``."""
        unit = self.edge_place
        if self.size > 1:
            unit = unit + starts_of(self.unit_counts).index_select(0, self.edge_owner)
        return torch.where(self.edge_place < 0, self.num_units, unit) if self.has_context else unit

    @cached_property
    def unit_edge(self) -> Tensor:
        """The first edge of each unit."""
        edges = torch.arange(self.graph.num_edges, device=self.graph.device)
        first = edges.new_zeros(self.num_units + 1)
        return first.scatter_reduce(0, self.edge_unit, edges, "amin", include_self=False)[:-1]

    @cached_property
    def unit_sizes(self) -> Tensor:
        return self.edge_unit.bincount(minlength=self.num_units + 1)[:-1]

    @cached_property
    def unit_is_loop(self) -> Tensor:
        source, target = self.graph.ends[:, self.unit_edge]
        return source == target

    def on_edges(self, unit_values: Tensor, context: float) -> Tensor:
        """Spread ``[..., units]`` values over the edges."""
        if self.has_context:
            filler = unit_values.new_full((*unit_values.shape[:-1], 1), context)
            unit_values = torch.cat([unit_values, filler], dim=-1)
        return unit_values.index_select(-1, self.edge_unit)

    def without(self, deleted: Tensor) -> Examples:
        """Really delete the edges where ``deleted`` is true."""
        kept = (~deleted).nonzero().squeeze(1)
        counts = self.multiplicity
        return replace(
            self,
            graph=self.graph.keep_edges(~deleted),
            edge_source=self.edge_source.index_select(0, kept),
            edge_place=self.edge_place.index_select(0, kept),
            multiplicity=None if counts is None else counts.index_select(0, kept),
        )

    @cached_property
    def _members(self) -> dict[Side, Groups]:
        return {
            "node": Groups(self.node_owner, self.size),
            "edge": Groups(self.edge_owner, self.size),
        }

    def select(self, chosen: Tensor) -> Examples:
        """The union of the chosen examples, which may repeat."""
        if self.size == len(chosen) == 1:
            return self
        graph, by_owner = self.graph, self._members["node"]
        node_owner, nodes = by_owner.members(chosen)
        edge_owner, edges = self._members["edge"].members(chosen)
        # A node's new id follows from its rank within its example.
        first = starts_of(by_owner.counts[chosen])
        ends = first[edge_owner] + self._node_rank[graph.ends[:, edges]]
        focus = None if self.focus is None else first + self._node_rank[self.focus[:, chosen]]
        if graph.schema.heterogeneous:
            order = graph.type_of("node", nodes).argsort(stable=True)
            edge_order = graph.type_of("edge", edges).argsort(stable=True)
            new_id = inverse(order)
            nodes, node_owner, edges = nodes[order], node_owner[order], edges[edge_order]
            ends, focus = new_id[ends[:, edge_order]], None if focus is None else new_id[focus]
        origins = [graph.origins[example] for example in chosen.tolist()]
        return Examples(
            graph.take(nodes, edges, ends, node_owner, origins),
            len(chosen),
            node_owner,
            self.node_source[nodes],
            self.edge_source[edges],
            self.edge_place[edges],
            focus,
            None if self.multiplicity is None else self.multiplicity[edges],
            self.focus_types,
            self.whole,
            self.has_context,
        )

    @cached_property
    def _node_rank(self) -> Tensor:
        by_owner = self._members["node"]
        return inverse(by_owner.elements) - by_owner.starts.index_select(0, self.node_owner)

    def repeat(self, copies: int) -> Examples:
        """All the examples, then all of them again, and so on."""
        if copies == 1:
            return self
        return self.select(torch.arange(self.size, device=self.graph.device).repeat(copies))

    @property
    def cost(self) -> int:
        """The rows that a layer works on."""
        return self.graph.num_nodes + self.graph.num_edges

    def split(self, budget: int, most: int) -> Iterator[Examples]:
        """Consecutive chunks of about ``budget`` rows, and at most ``most`` examples."""
        if self.size == 1 or (self.cost < 1.5 * budget and self.size <= most):
            yield self
            return
        costs = self._members["node"].counts + self._members["edge"].counts
        for chosen in consecutive(costs, budget, most):
            yield self.select(chosen)


def consecutive(costs: Tensor, budget: int, most: int) -> Iterator[Tensor]:
    """Runs of positions, of even cost near ``budget``, none longer than ``most``."""
    total = int(costs.sum())
    even = total / max(1, round(total / budget))
    _, lengths = (starts_of(costs).double() / max(even, 1)).long().unique(return_counts=True)
    for run in torch.arange(len(costs), device=costs.device).split(lengths.tolist()):
        yield from run.split(most)


def whole_graphs(
    graph: Graph, edge_place: Tensor, as_one: bool = False, has_context: bool = True
) -> Examples:
    """Each graph of a union as an example, or all of them together ``as_one``."""
    nodes = torch.arange(graph.num_nodes, device=graph.device)
    edges = torch.arange(graph.num_edges, device=graph.device)
    return Examples(
        graph,
        1 if as_one else graph.num_graphs,
        torch.zeros_like(nodes) if as_one else graph.node_graph,
        nodes,
        torch.where(edge_place < 0, -1, edges) if has_context else edges,
        edge_place,
        has_context=has_context,
    )
