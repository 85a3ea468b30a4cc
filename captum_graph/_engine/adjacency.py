"""Indexes a graph's edges, after which a neighbourhood costs what it holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from captum_graph._engine.ties import find_partners
from captum_graph._ragged import Groups
from captum_graph.graph import Graph


@dataclass(frozen=True)
class Reach:
    """Which edges an output depends on.

    Attributes:
        hops: ``None`` if every edge of the graph can matter.
        receivers: The rows of ``edge_index`` at which a message arrives.
        dead_relations: The edge types that cannot affect the output.
    """

    hops: int | None
    receivers: tuple[int, ...] = (1,)
    dead_relations: tuple[int, ...] = ()

    def live_edges(self, graph: Graph) -> Tensor | None:
        """Which edges belong to a relation that can matter; ``None`` if all do."""
        if not self.dead_relations:
            return None
        return ~torch.isin(graph.edge_type, graph.edge_type.new_tensor(self.dead_relations))


class Adjacency:
    """It holds none of the user's tensors, so it can outlast a call."""

    def __init__(self, graph: Graph, reach: Reach, undirected: bool | None) -> None:
        self.live = reach.live_edges(graph)
        self.partner = find_partners(graph, undirected, self.live)
        self._ends = graph.ends.clone(memory_format=torch.contiguous_format)
        self._batch = None if graph.batch is None else graph.batch.clone()
        self._outline = _outline(graph, reach, undirected)
        self._nodes, self._edge_counts = graph.num_nodes, list(graph.edge_counts)
        self._touching: dict[int, Groups] = {}
        self._walks: dict[tuple[int, tuple[int, ...]], Tensor] = {}

    def serves(self, graph: Graph, reach: Reach, undirected: bool | None) -> bool:
        """Whether the same arguments would make this very index."""
        return (
            _outline(graph, reach, undirected) == self._outline
            and torch.equal(graph.ends, self._ends)
            and (self._batch is None or torch.equal(graph.node_graph, self._batch))
        )

    def edges_at(self, row: int) -> Groups:
        """The live edges, by their source (0) or their destination (1)."""
        if row not in self._touching:
            edges = None if self.live is None else self.live.nonzero().squeeze(1)
            ends = self._ends[row] if edges is None else self._ends[row, edges]
            self._touching[row] = Groups(ends, self._nodes, edges)
        return self._touching[row]

    @cached_property
    def loops(self) -> Groups:
        source, target = self._ends
        loops = (source == target).nonzero().squeeze(1)
        return Groups(source[loops], self._nodes, loops)

    @cached_property
    def degrees(self) -> list[list[Tensor]]:
        """For each relation and each of its ends, the degree of every node."""
        return [
            [row.bincount(minlength=self._nodes) for row in ends]
            for ends in self._ends.split(self._edge_counts, dim=1)
        ]

    def walks(self, hops: int, receivers: tuple[int, ...]) -> Tensor:
        """Per node, how many walks of up to ``hops`` edges end there, or else the graph's size."""
        if (hops, receivers) not in self._walks:
            ends, walks = self._ends, self._ends.new_zeros(self._nodes)
            for _ in range(hops):
                longer = torch.zeros_like(walks)
                for row in receivers:
                    longer.index_add_(0, ends[row], walks.index_select(0, ends[1 - row]) + 1)
                walks = longer.clamp(max=self._nodes + ends.shape[1])
            self._walks[hops, receivers] = walks
        return self._walks[hops, receivers]


def _outline(graph: Graph, reach: Reach, undirected: bool | None) -> tuple:
    sizes = graph.node_counts, graph.edge_counts, graph.batch is None
    return sizes, graph.device, reach.dead_relations, undirected
