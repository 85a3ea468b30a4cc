"""SAGPool and the encoders, on PyG's convolutions. ``captum_graph.nn`` documents them."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from captum_graph import nn as neutral
from captum_graph._replay.product import Pattern, aggregate
from captum_graph.errors import InputError
from captum_graph.nn.structure import is_unwatched


class _GCNConv(gnn.GCNConv):
    """Takes edges that are already normalised, so that layers can share that work."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, normalize=False)

    def forward(self, x: Tensor, edges: Tensor | Pattern, weights: Tensor) -> Tensor:
        if isinstance(edges, Pattern):
            return aggregate(edges, self.lin(x), weights) + self.bias
        return super().forward(x, edges, weights)


class _Structure(neutral.Structure):
    gcn, gine = _GCNConv, gnn.GINEConv

    def __init__(self, edge_index: Tensor, batch: Tensor, num_graphs: int) -> None:
        self.edge_index, self.batch, self.num_graphs = edge_index, batch, num_graphs
        self._normalised: tuple = ()

    @classmethod
    def of(cls, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> _Structure:
        if edge_index.layout != torch.strided:
            raise InputError("pass a [2, E] edge_index, not a sparse matrix")
        if batch is None:
            return cls(edge_index, torch.zeros(len(x), dtype=torch.long, device=x.device), 1)
        return cls(edge_index, batch, int(batch.max()) + 1 if len(batch) else 1)

    def convolve(self, layer: nn.Module, x: Tensor, *edge_features: Tensor) -> Tensor:
        if not isinstance(layer, _GCNConv):
            return layer(x, self.edge_index, *edge_features)
        if not self._normalised:
            edges, weights = gcn_norm(self.edge_index.long(), None, len(x), dtype=x.dtype)
            self._normalised = (edges, weights)
            if is_unwatched(x) and not layer.explain:  # PyG's own masks need its messages.
                self._normalised = (Pattern(edges[1], edges[0], len(x), len(x), heads=1), weights)
        return layer(x, *self._normalised)

    def among(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The edges between ``nodes``, renumbered, and which those are."""
        numbers = torch.arange(len(nodes), device=nodes.device)
        ends = torch.full_like(self.batch, -1).index_copy_(0, nodes, numbers)[self.edge_index]
        kept = (ends >= 0).all(0)
        return ends[:, kept], kept

    def subgraph(self, nodes: Tensor) -> _Structure:
        return _Structure(self.among(nodes)[0], self.batch[nodes], self.num_graphs)

    def with_edges(self, edge_index: Tensor) -> _Structure:
        return _Structure(edge_index, self.batch, self.num_graphs)


class SAGPool(neutral.SAGPool):
    __doc__, structure = neutral.SAGPool.__doc__, _Structure

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        """As ``SAGPooling``: the four arguments pooled, then the kept nodes and their scores."""
        if edge_attr is not None and len(edge_attr) != edge_index.shape[1]:
            raise InputError(
                f"edge_attr has {len(edge_attr)} rows for {edge_index.shape[1]} edges; "
                "if it is the batch, pass batch="
            )
        graphs = _Structure.of(x, edge_index, batch)
        x, nodes, scores = self.pool(x, graphs)
        edge_index, kept = graphs.among(nodes)
        edge_attr = None if edge_attr is None else edge_attr[kept]
        return x, edge_index, edge_attr, graphs.batch[nodes], nodes, scores


class SAGPoolNet(neutral.SAGPoolNet):
    __doc__, structure, pooling = neutral.SAGPoolNet.__doc__, _Structure, SAGPool

    def encode(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        """A row per graph, for ``head`` or a TAGE."""
        return self._encode(x, _Structure.of(x, edge_index, batch))

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        return self.head(self.encode(x, edge_index, batch))


class GCNEncoder(neutral.GCNEncoder):
    __doc__, structure = neutral.GCNEncoder.__doc__, _Structure

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self._encode(x, _Structure.of(x, edge_index))


class GINEncoder(neutral.GINEncoder):
    __doc__, structure = neutral.GINEncoder.__doc__, _Structure

    def embed_nodes(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        return self._embed_nodes(x, edge_attr, _Structure.of(x, edge_index))

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor | None = None
    ) -> Tensor:
        return self._encode(x, edge_attr, _Structure.of(x, edge_index, batch))
