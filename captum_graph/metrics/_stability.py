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
from captum_graph.errors import InputError
from captum_graph.graph import Graph, Schema, join, union

_UNTYPED = Schema(("node",), (("node", "to", "node"),), False, ())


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
    if not read:
        raise InputError("there are no examples to measure")
    joined = union([_outline(flat) for _, flat in read])
    edges = torch.arange(joined.num_edges, device=joined.device)
    leaders = torch.minimum(find_partners(joined, undirected), edges)
    place = rank_within(joined.edge_graph, joined.num_graphs)[leaders]
    loops, counts = joined.ends[0] == joined.ends[1], [flat.num_edges for _, flat in read]

    def scored(graphs: list[Any]) -> Tensor:
        items = [explain(graphs[0])] if stream.single else _by_item(explain(graphs), read)
        parts = (flat.edge_parts(scores) for (_, flat), scores in zip(read, items))
        return torch.cat([part for own in parts for part in own], dim=-1).to(joined.device)

    before, correlations = scored(natives), []
    for sample in range(n_samples):
        draws = Noise(seed * n_samples + sample, place, torch.float32).uniform(range(1))[0]
        kept = (draws >= rate) | loops
        pairs = zip(read, kept.split(counts))
        changed = [backend.export(flat.keep_edges(own)) for (backend, flat), own in pairs]
        correlations.append(_correlation(joined, kept, before, scored(changed)))
    return torch.stack(correlations).mean(0)


def _outline(graph: Graph) -> Graph:
    """Its edges alone, by flat id, so that graphs of any schemas can be joined."""
    return Graph(_UNTYPED, (graph.num_nodes,), (graph.ends,), {}, graph.origins, graph.batch)


def _by_item(scores: list[Any], read: list[tuple[Any, Graph]]) -> list[Any]:
    """Scores come per graph, but an item of a loader is a batch."""
    remaining = iter(scores)
    groups = [[next(remaining) for _ in range(flat.num_graphs)] for _, flat in read]
    return [
        {key: join([part[key] for part in group], -1) for key in group[0]}
        if isinstance(group[0], Mapping)
        else join(group, -1)
        for group in groups
    ]


def _correlation(graph: Graph, kept: Tensor, old: Tensor, new: Tensor) -> Tensor:
    old = old.index_select(-1, kept.nonzero().squeeze(1))
    if old.is_sparse:  # A row per target, over the edges in its reach before or after.
        both = (old + 0 * new).coalesce()
        owner, size = both.indices()[0], len(old)
        old, new = both.values(), (new + 0 * old).coalesce().values()
    else:
        owner, size = graph.edge_graph[kept], graph.num_graphs
    counts = owner.bincount(minlength=size)
    old, new = (
        values - (sum_by(owner, values, size) / counts)[..., owner] for values in (old, new)
    )
    cross, first, second = (sum_by(owner, v, size) for v in (old * new, old.square(), new.square()))
    return cross / (first.sqrt() * second.sqrt())
