"""Crops the neighbourhoods of many nodes or links out of one graph, all at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from captum_graph._engine.adjacency import Adjacency, Reach
from captum_graph._engine.examples import Examples, whole_graphs
from captum_graph._engine.ties import number_units
from captum_graph._ragged import Groups, inverse, starts_of
from captum_graph.graph import Graph


class Context(IntEnum):
    """What a crop holds beside the edges in reach, from the cheapest to the safest."""

    NONE = 0
    STAND_INS = 1
    """One weighted edge per node, relation and direction, which keeps the node's degrees."""
    RIM = 2
    """Every edge that touches the crop."""
    WHOLE = 3


class Neighbourhoods:
    """The neighbourhoods in one graph. Without an ``adjacency``, no edges are tied.

    Pairs of an example and a node or edge are kept as sorted keys ``example * total + id``.
    """

    def __init__(
        self,
        graph: Graph,
        focus_types: tuple[int, ...],
        reach: Reach,
        adjacency: Adjacency | None = None,
    ) -> None:
        self.graph, self.focus_types, self.reach = graph, focus_types, reach
        self._adjacency = adjacency or Adjacency(graph, reach, undirected=False)
        self._partner = self._adjacency.partner
        self._node_total, self._edge_total = graph.num_nodes, max(graph.num_edges, 1)

    def costs(self, focus: Tensor, context: Context) -> Tensor:
        """A bound on the nodes and edges of each crop, from the number of walks."""
        whole = self.graph.num_nodes + self.graph.num_edges
        if context is Context.WHOLE or self.reach.hops is None:
            return focus.new_full((focus.shape[1],), whole)
        hops = self.reach.hops + (context is Context.RIM)
        walks = self._adjacency.walks(hops, self.reach.receivers)
        return (3 * walks[focus].sum(0) + 2).clamp(max=whole)

    def size(self, focus: Tensor) -> int:
        """The nodes and edges in reach."""
        return sum(map(len, self._search(focus)))

    def _search(self, focus: Tensor) -> tuple[Tensor, Tensor]:
        """The keys of the nodes and the edges in reach, tied reverses included."""
        owners = torch.arange(focus.shape[1], device=focus.device)
        nodes = frontier = (owners * self._node_total + focus).unique()
        edges = [nodes[:0]]
        for _ in range(self.reach.hops or 0):
            reached = []
            for row in self.reach.receivers:
                owner, edge = self._incident(self._adjacency.edges_at(row), frontier)
                edges += [owner * self._edge_total + found for found in (edge, self._partner[edge])]
                reached.append(owner * self._node_total + self.graph.ends[1 - row, edge])
            found = torch.cat(reached).unique()
            frontier = found[~torch.isin(found, nodes, assume_unique=True)]
            nodes = torch.cat([nodes, frontier])
        return nodes.sort().values, torch.cat(edges).unique()

    def _incident(self, groups: Groups, node_keys: Tensor) -> tuple[Tensor, Tensor]:
        position, edge = groups.members(node_keys % self._node_total)
        return (node_keys // self._node_total)[position], edge

    def crop(self, focus: Tensor, context: Context) -> Examples:
        """The union of the neighbourhoods of ``focus``, ``[1 or 2, targets]`` flat node ids."""
        if context is Context.WHOLE or self.reach.hops is None:
            return self._copies(focus)
        graph, size = self.graph, focus.shape[1]
        reached, explained = self._search(focus)
        around = [self._adjacency.loops] if context is Context.STAND_INS else []
        if context is Context.RIM:
            around = [self._adjacency.edges_at(row) for row in (0, 1)]
        extra = [self._incident(groups, reached) for groups in around]
        edge_keys = torch.cat([explained, *(o * self._edge_total + e for o, e in extra)]).unique()
        owner, edges = edge_keys // self._edge_total, edge_keys % self._edge_total
        end_keys = owner * self._node_total + graph.ends[:, edges]
        node_keys = reached
        if context is Context.RIM:
            node_keys = torch.cat([reached, end_keys.flatten()]).unique()
        is_explained = torch.isin(edge_keys, explained, assume_unique=True)
        partner = torch.searchsorted(edge_keys, owner * self._edge_total + self._partner[edges])
        itself = torch.arange(len(edges), device=graph.device)
        place = number_units(torch.where(is_explained, partner, itself), owner, size, is_explained)
        crop = _Crop(
            owner=node_keys // self._node_total,
            nodes=node_keys % self._node_total,
            reached=torch.isin(node_keys, reached, assume_unique=True),
            edges=edges,
            ends=torch.searchsorted(node_keys, end_keys),
            place=place,
        )
        if context is Context.STAND_INS:
            crop = self._with_stand_ins(crop, size)
        owners = torch.arange(size, device=focus.device)
        return self._assemble(
            crop, torch.searchsorted(node_keys, owners * self._node_total + focus)
        )

    def _with_stand_ins(self, crop: _Crop, size: int) -> _Crop:
        """Join nodes that lack edges to a spare node, by one edge that counts for all of them."""
        graph, count = self.graph, len(crop.nodes)
        firsts = [start for start, n in zip(graph.offsets("node"), graph.node_counts) if n]
        spare_of_type = starts_of(crop.nodes.new_tensor(graph.node_counts).clamp(max=1)) * size
        relation = graph.type_of("edge", crop.edges)
        edges, ends, weights = [crop.edges], [crop.ends], [torch.ones_like(crop.edges)]
        for t, end_types in enumerate(graph.schema.end_types):
            for row in (0, 1):
                present = crop.ends[row, relation == t].bincount(minlength=count)
                missing = self._adjacency.degrees[t][row][crop.nodes] - present
                lacking = missing.nonzero().squeeze(1)
                spare = count + spare_of_type[end_types[1 - row]] + crop.owner[lacking]
                edges.append(torch.full_like(lacking, graph.offsets("edge")[t]))
                ends.append(torch.stack([spare, lacking] if row else [lacking, spare]))
                weights.append(missing[lacking])
        spares = crop.nodes.new_tensor(firsts).repeat_interleave(size)
        added = sum(map(len, edges[1:]))
        return _Crop(
            owner=torch.cat([crop.owner, torch.arange(len(spares), device=graph.device) % size]),
            nodes=torch.cat([crop.nodes, spares]),
            reached=torch.cat([crop.reached, torch.zeros_like(spares, dtype=torch.bool)]),
            edges=torch.cat(edges),
            ends=torch.cat(ends, dim=1),
            place=torch.cat([crop.place, crop.place.new_full((added,), -1)]),
            multiplicity=torch.cat(weights),
        )

    def _assemble(self, crop: _Crop, focus: Tensor) -> Examples:
        """Put nodes and edges in order of type, then of example, and copy their features."""
        graph, size = self.graph, focus.shape[1]
        order = (graph.type_of("node", crop.nodes) * size + crop.owner).argsort(stable=True)
        edge_key = graph.type_of("edge", crop.edges) * size + crop.owner[crop.ends[0]]
        edge_order = edge_key.argsort(stable=True)
        new_id, owner = inverse(order), crop.owner[order]
        nodes, edges, place = crop.nodes[order], crop.edges[edge_order], crop.place[edge_order]
        ends = new_id[crop.ends[:, edge_order]]
        return Examples(
            graph.take(nodes, edges, ends, owner, [graph.origins[0]] * size),
            size,
            owner,
            torch.where(crop.reached[order], nodes, -1),
            torch.where(place >= 0, edges, -1),
            place,
            new_id[focus],
            None if crop.multiplicity is None else crop.multiplicity[edge_order],
            self.focus_types,
            graph,
        )

    def _copies(self, focus: Tensor) -> Examples:
        """The whole graph once per target."""
        size = focus.shape[1]
        whole = whole_graphs(self.graph, torch.zeros_like(self._partner), as_one=True)
        copies = whole.repeat(size)
        node_keys = copies.node_owner * self._node_total + copies.node_source
        edge_keys = copies.edge_owner * self._edge_total + copies.edge_source
        live = self._adjacency.live
        explained = None if live is None else live[copies.edge_source]
        node_source = copies.node_source
        if self.reach.hops is not None:
            reached, in_reach = self._search(focus)
            explained = torch.isin(edge_keys, in_reach)
            node_source = torch.where(torch.isin(node_keys, reached), node_source, -1)
        partner_keys = copies.edge_owner * self._edge_total + self._partner[copies.edge_source]
        partner = edge_keys.argsort()[partner_keys]
        place = number_units(partner, copies.edge_owner, size, explained)
        owners = torch.arange(size, device=focus.device)
        return replace(
            copies,
            node_source=node_source,
            edge_source=torch.where(place >= 0, copies.edge_source, -1),
            edge_place=place,
            focus=node_keys.argsort()[owners * self._node_total + focus],
            focus_types=self.focus_types,
            whole=self.graph,
        )


@dataclass
class _Crop:
    """Nodes and edges as flat ids in the whole graph; ``ends`` are positions in ``nodes``."""

    owner: Tensor
    nodes: Tensor
    reached: Tensor
    edges: Tensor
    ends: Tensor
    place: Tensor
    multiplicity: Tensor | None = None
