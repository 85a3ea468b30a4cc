"""SAGPool and the encoders, on DGL's convolutions. ``captum_graph.nn`` documents them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import dgl
import torch
from dgl.nn import GINEConv, GraphConv
from torch import Tensor, nn

from captum_graph import nn as neutral
from captum_graph.errors import InputError
from captum_graph.masking.primitives import unfollowed


class _GCNConv(GraphConv):
    """Takes weights that are already normalised, for the edges and for a loop on each node."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, "none", False, allow_zero_in_degree=True)
        self.lin = nn.Linear(in_channels, out_channels, bias=False)
        nn.init.xavier_uniform_(self.lin.weight)

    def forward(self, graph: Any, feat: Tensor, weights: Tensor, loops: Tensor) -> Tensor:
        feat = self.lin(feat)
        neighbours = super().forward(graph, feat, edge_weight=weights.to(feat.dtype))
        return neighbours + loops * feat


class _GINEConv(GINEConv):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.nn = mlp

    def forward(self, graph: Any, feat: Tensor, edge_feat: Tensor) -> Tensor:
        return self.nn(super().forward(graph, feat, edge_feat))


class _Structure(neutral.Structure):
    gcn, gine = _GCNConv, _GINEConv

    def __init__(self, graph: Any, batch: Tensor | None = None, num_graphs: int = 0) -> None:
        if not graph.is_homogeneous:
            raise InputError("pass a graph with one type of node and edge: see dgl.to_homogeneous")
        self.graph, self.num_graphs = graph, num_graphs or graph.batch_size
        self.batch = (
            torch.repeat_interleave(graph.batch_num_nodes().long()) if batch is None else batch
        )
        self._normalised: tuple[Tensor, ...] = ()

    @cached_property
    def edge_index(self) -> Tensor:  # type: ignore[override]
        return torch.stack(self.graph.edges()).long()

    def convolve(self, layer: nn.Module, x: Tensor, *edge_features: Tensor) -> Tensor:
        if not isinstance(layer, _GCNConv):
            return layer(self.graph, x, *edge_features)
        if not self._normalised:
            # As in PyG: in-degrees at both ends, and one loop per node in place of stored ones.
            source, target = self.edge_index
            counted = (source != target).to(x.dtype)
            scale = (x.new_zeros(len(x)).index_add(0, target, counted) + 1).rsqrt()
            self._normalised = (scale[source] * counted * scale[target], scale.square()[:, None])
        return layer(self.graph, x, *self._normalised)

    def subgraph(self, nodes: Tensor) -> _Structure:
        graph = dgl.node_subgraph(self.graph, nodes.to(self.graph.idtype), store_ids=False)
        return _Structure(graph, self.batch[nodes], self.num_graphs)

    def with_edges(self, edge_index: Tensor) -> _Structure:
        graph = dgl.graph(tuple(edge_index), num_nodes=len(self.batch))
        return _Structure(graph, self.batch, self.num_graphs)

    def batched(self) -> Any:
        """The graph, with the sizes that DGL's readouts and ``dgl.unbatch`` need."""
        graph = self.graph
        sources = unfollowed(self.edge_index[0])  # Edges count here whatever their masks.
        for assign, owner in (
            (graph.set_batch_num_nodes, self.batch),
            (graph.set_batch_num_edges, self.batch[sources]),
        ):
            assign(owner.bincount(minlength=self.num_graphs).to(graph.idtype))
        return graph


class SAGPool(neutral.SAGPool):
    __doc__, structure = neutral.SAGPool.__doc__, _Structure

    def forward(self, graph: Any, feat: Tensor) -> tuple[Any, Tensor, Tensor, Tensor]:
        """The pooled graph and its features, then the kept nodes and their scores."""
        graphs = _Structure(graph)
        feat, nodes, scores = self.pool(feat, graphs)
        return graphs.subgraph(nodes).batched(), feat, nodes, scores


class SAGPoolNet(neutral.SAGPoolNet):
    __doc__, structure, pooling = neutral.SAGPoolNet.__doc__, _Structure, SAGPool

    def encode(self, graph: Any, feat: Tensor) -> Tensor:
        """A row per graph, for ``head`` or a TAGE."""
        return self._encode(feat, _Structure(graph))

    def forward(self, graph: Any, feat: Tensor) -> Tensor:
        return self.head(self.encode(graph, feat))


class GCNEncoder(neutral.GCNEncoder):
    __doc__, structure = neutral.GCNEncoder.__doc__, _Structure

    def forward(self, graph: Any, feat: Tensor) -> Tensor:
        return self._encode(feat, _Structure(graph))


class GINEncoder(neutral.GINEncoder):
    __doc__, structure = neutral.GINEncoder.__doc__, _Structure

    def embed_nodes(self, graph: Any, feat: Tensor, edge_feat: Tensor | None = None) -> Tensor:
        return self._embed_nodes(feat, _bonds(graph, edge_feat), _Structure(graph))

    def forward(self, graph: Any, feat: Tensor, edge_feat: Tensor | None = None) -> Tensor:
        """The bond codes are by default ``graph.edata["feat"]``."""
        return self._encode(feat, _bonds(graph, edge_feat), _Structure(graph))


def _bonds(graph: Any, given: Tensor | None) -> Tensor | None:
    return graph.edata.get("feat") if given is None else given
