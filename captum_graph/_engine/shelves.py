"""Builds unions straight from a backend's shelf, without reading each graph."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from captum_graph._engine.examples import consecutive
from captum_graph._engine.validation import in_range
from captum_graph._ragged import starts_of
from captum_graph.backend import Shelf
from captum_graph.graph import Graph, Schema


def unions_from(shelf: Shelf, schema: Schema, budget: int) -> Iterator[tuple[range, Graph | None]]:
    """Runs of about ``budget`` nodes and edges, each with its union: ``None`` if one is broken."""
    for run in consecutive(shelf.node_counts + shelf.edge_counts, budget, len(shelf.node_counts)):
        numbers = range(int(run[0]), int(run[-1]) + 1)
        yield numbers, _union(shelf, schema, slice(numbers.start, numbers.stop))


@torch.no_grad()
def _union(shelf: Shelf, schema: Schema, run: slice) -> Graph | None:
    try:
        local, fields = shelf.take(run)
    except Exception:
        return None
    if local.is_floating_point() or local.dim() != 2 or len(local) != 2:
        return None
    nodes, edges = (counts[run].to(local.device) for counts in shelf[:2])
    owner = torch.repeat_interleave(edges)
    if not in_range(local, nodes.index_select(0, owner)):
        return None
    ends, batch = local + starts_of(nodes).index_select(0, owner), torch.repeat_interleave(nodes)
    return Graph(schema, (len(batch),), (ends,), fields, [(None, 0)] * len(nodes), batch, True)
