"""Pairs edges with their reverses."""

from __future__ import annotations

import torch
from torch import Tensor

from captum_graph._ragged import rank_within, sort_keys
from captum_graph.graph import Graph


def find_partners(graph: Graph, undirected: bool | None, live: Tensor | None = None) -> Tensor:
    """Each edge's tied reverse, or the edge itself.

    Among parallel edges, the k-th one way pairs with the k-th the other way. With
    ``undirected=None``, a graph in which any edge lacks a reverse has no ties. Edges that are not
    ``live`` have none either.
    """
    edges = torch.arange(graph.num_edges, device=graph.device)
    if undirected is False or graph.num_edges == 0:
        return edges
    source, target = graph.ends
    keys, order = graph.sorted_edges
    reverse_keys, reverse_order = sort_keys(
        source.add(target, alpha=graph.num_nodes), graph.num_nodes**2
    )
    if torch.equal(keys, reverse_keys):
        partner = edges.index_copy(0, reverse_order, order)
    else:
        rank = edges - torch.searchsorted(reverse_keys, reverse_keys)
        found = torch.searchsorted(keys, reverse_keys) + rank
        has_reverse = found < torch.searchsorted(keys, reverse_keys, right=True)
        if undirected is None:
            owner = graph.edge_graph[reverse_order]
            directed = owner[~has_reverse].bincount(minlength=graph.num_graphs) > 0
            has_reverse &= ~directed[owner]
        partners = torch.where(has_reverse, order[found * has_reverse], reverse_order)
        partner = edges.index_copy(0, reverse_order, partners)
    return partner if live is None else torch.where(live & live[partner], partner, edges)


def number_units(partner: Tensor, owner: Tensor, size: int, explained: Tensor | None) -> Tensor:
    """Each edge's unit within its example, in order of the unit's first edge; -1 if unexplained."""
    edges = torch.arange(len(partner), device=partner.device)
    leads = edges <= partner if explained is None else (edges <= partner) & explained
    if size == 1:
        place = leads.cumsum(0) - 1
    else:
        leaders = leads.nonzero().squeeze(1)
        place = edges.index_copy(0, leaders, rank_within(owner.index_select(0, leaders), size))
    if explained is not None:
        place = torch.where(leads, place, -1)
    return place.index_select(0, torch.minimum(edges, partner))
