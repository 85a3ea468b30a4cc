"""Cuts out the rings of graph that context prediction learns from."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._engine.adjacency import Reach
from captum_graph._engine.neighbourhoods import Context, Neighbourhoods
from captum_graph.graph import Graph

_WIDTH = 2
"""How many steps a ring reaches beyond its inner rim."""

_NODES_PER_CENTRE = 8
_MOST_ROWS = 2**17


class Contexts(NamedTuple):
    """The union of the rings around ``centres``. ``anchors`` are the nodes of their inner rims."""

    graph: Graph
    centres: Tensor
    anchors: Tensor

    def pool(self, rows: Tensor) -> Tensor:
        """The mean over each ring's anchors."""
        members = F.one_hot(self.graph.node_graph[self.anchors]).T.to(rows.dtype)
        return members @ rows[self.anchors] / members.sum(1, keepdim=True)


def draw_contexts(graph: Graph, hops: int) -> Contexts | None:
    """Rings around random nodes, or ``None`` if fewer than two of them have any."""
    index = Neighbourhoods(graph, (0,), Reach(hops + _WIDTH, (0, 1)))
    centres = torch.randperm(graph.num_nodes, device=graph.device)
    centres = centres[: min(max(graph.num_nodes // _NODES_PER_CENTRE, 16), 512)]
    own_size = 4 * graph.node_graph.bincount()[graph.node_graph[centres]]
    costs = torch.minimum(index.costs(centres[None], Context.NONE), own_size)
    centres = centres[: max(int((costs.cumsum(0) <= _MOST_ROWS).sum()), 2)]
    crop = index.crop(centres[None], Context.NONE)
    assert crop.focus is not None
    distance = torch.full_like(crop.node_owner, hops + 1).index_fill(0, crop.focus[0], 0)
    near, far = torch.cat([crop.graph.ends, crop.graph.ends.flip(0)], dim=1)
    for _ in range(hops):
        distance = distance.scatter_reduce(0, far, distance[near] + 1, "amin")
    inside = distance >= hops
    usable, owner = crop.node_owner[inside].unique(return_inverse=True)
    if len(usable) < 2:
        return None
    nodes = inside.nonzero().squeeze(1)
    edges = inside[crop.graph.ends].all(0).nonzero().squeeze(1)
    ends = (inside.cumsum(0) - 1)[crop.graph.ends[:, edges]]
    rings = crop.graph.take(nodes, edges, ends, owner, [graph.origins[0]] * len(usable))
    return Contexts(rings, centres[usable], (distance[nodes] == hops).nonzero().squeeze(1))
