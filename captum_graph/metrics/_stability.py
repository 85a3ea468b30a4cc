"""Stability: whether an explanation survives a small change of the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.inputs import Inputs, read_one
from captum_graph._engine.noise import Noise
from captum_graph._engine.tasks import check_positive, check_share
from captum_graph._engine.ties import find_partners
from captum_graph._ragged import rank_within, sum_by
from captum_graph.graph import Graph


def stability(
    explain: Callable[[Any], Any],
    inputs: Any,
    *,
    rate: float = 0.05,
    n_samples: int = 5,
    seed: int = 0,
    undirected: bool | None = None,
) -> Tensor:
    """Per example, how alike the scores stay when random edges are really deleted.

    The measure is the correlation over the edges that remain, averaged over ``n_samples`` draws
    that each delete an edge with probability ``rate``. It is NaN where the scores are constant.

    Args:
        explain: Maps inputs to edge scores. Fix its ``target``, since the prediction may change.

    Example:
        >>> explainer = Saliency(model)
        >>> result = stability(lambda graphs: explainer.attribute(graphs, target=1), dataset)
    """
    check_share("rate", rate)
    check_positive("n_samples", n_samples)
    stream = Inputs(inputs)
    natives = list(stream.natives())
    read = [read_one(native) for native in natives]

    def scored(graphs: list[Any]) -> list[Any]:
        return [explain(graphs[0])] if stream.single else _by_item(explain(graphs), read)

    before, total = scored(natives), torch.zeros((), device="cpu")
    for sample in range(n_samples):
        kept = [_survivors(flat, rate, seed * n_samples + sample, undirected) for _, flat in read]
        changed = [backend.export(flat.keep_edges(k)) for (backend, flat), k in zip(read, kept)]
        pairs = zip(read, kept, before, scored(changed))
        total = total + torch.cat([_correlation(flat, *rest) for (_, flat), *rest in pairs])
    return total / n_samples


def _by_item(scores: list[Any], read: list[tuple[Any, Graph]]) -> list[Any]:
    """Scores come per graph, but an item of a loader is a batch."""
    remaining = iter(scores)
    groups = [[next(remaining) for _ in range(flat.num_graphs)] for _, flat in read]
    return [
        {key: torch.cat([part[key] for part in group]) for key in group[0]}
        if isinstance(group[0], Mapping)
        else torch.cat(group)
        for group in groups
    ]


def _survivors(graph: Graph, rate: float, seed: int, undirected: bool | None) -> Tensor:
    source, target = graph.ends
    place = rank_within(graph.node_graph[source], graph.num_graphs)
    draws = Noise(seed, place, torch.float32).uniform(range(1))[0]
    leader = torch.minimum(
        find_partners(graph, undirected), torch.arange(len(place), device=graph.device)
    )
    return (draws[leader] >= rate) | (source == target)


def _correlation(graph: Graph, kept: Tensor, before: Any, after: Any) -> Tensor:
    old, new = (torch.cat(graph.edge_parts(scores), dim=-1) for scores in (before, after))
    old = old.index_select(-1, kept.nonzero().squeeze(1))
    if old.is_sparse:  # A row per target, over the edges in its reach before or after.
        both = (old + 0 * new).coalesce()
        owner, size = both.indices()[0], len(old)
        old, new = both.values(), (new + 0 * old).coalesce().values()
    else:
        owner, size = graph.node_graph[graph.ends[0, kept]], graph.num_graphs
    counts = owner.bincount(minlength=size)
    old, new = (values - (sum_by(owner, values, size) / counts)[owner] for values in (old, new))
    cross, first, second = (sum_by(owner, v, size) for v in (old * new, old.square(), new.square()))
    return cross / (first.sqrt() * second.sqrt())
