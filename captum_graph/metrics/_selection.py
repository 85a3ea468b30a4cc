"""From scores to a subgraph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.inputs import read_one
from captum_graph._engine.ties import find_partners
from captum_graph.errors import InputError
from captum_graph.graph import Graph
from captum_graph.metrics._trials import Budget, Ranking


def select_edges(
    graph: Any,
    scores: Any,
    *,
    fraction: float = 0.1,
    k: int | None = None,
    threshold: float | None = None,
    undirected: bool | None = None,
) -> Any:
    """A boolean per edge, shaped like the scores: the best edges of each graph, by fidelity's rule.

    With ``threshold``, it is instead the edges that score at least that. ``fraction`` refers to
    all the graph's edges, so for a node or link pass ``k``, or its row of the sparse result.
    """
    _, flat = read_one(graph)
    return flat.typed_edges(_select(flat, scores, Budget(fraction, k), threshold, undirected))


def subgraph(
    graph: Any,
    scores: Any,
    *,
    fraction: float = 0.1,
    k: int | None = None,
    threshold: float | None = None,
    undirected: bool | None = None,
) -> Any:
    """A copy of the graph with all its nodes, and only the edges of :func:`select_edges`."""
    backend, flat = read_one(graph)
    kept = _select(flat, scores, Budget(fraction, k), threshold, undirected)
    return backend.export(flat.keep_edges(kept))


def _select(
    graph: Graph, scores: Any, budget: Budget, threshold: float | None, undirected: bool | None
) -> Tensor:
    parts = [part.to(graph.device) for part in graph.edge_parts(scores)]
    if [tuple(part.shape) for part in parts] != [(count,) for count in graph.edge_counts]:
        shapes = [list(part.shape) for part in parts]
        raise InputError(f"scores have shape {shapes}, but there are {graph.edge_counts} edges")
    values, partner = (
        torch.cat([part.to_dense() for part in parts]),
        find_partners(graph, undirected),
    )
    values = (values + values[partner]) / 2
    edges, (source, target) = torch.arange(graph.num_edges, device=graph.device), graph.ends
    candidates = (edges <= partner) & (source != target) & torch.cat(list(map(_stored, parts)))
    ranking = Ranking(values, candidates, graph.node_graph[source], graph.num_graphs)
    selected = ranking.top(budget) if threshold is None else candidates & (values >= threshold)
    return selected | selected[partner]


def _stored(scores: Tensor) -> Tensor:
    """The edges in reach: those that a sparse result holds."""
    stored = torch.full(scores.shape, not scores.is_sparse, device=scores.device)
    return (
        stored.index_fill(0, scores.coalesce().indices()[0], True) if scores.is_sparse else stored
    )
