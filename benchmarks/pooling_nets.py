"""The baselines of the SAGPool paper, and SAGPool's own two nets, all from PyG's layers."""

from itertools import pairwise

import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import subgraph, to_dense_adj, to_dense_batch

WIDTH = 64


def mlp(inputs, classes):
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(WIDTH, WIDTH // 2),
        nn.ReLU(),
        nn.Linear(WIDTH // 2, classes),
    )


def convolutions(features, kind=gnn.GCNConv):
    return nn.ModuleList(kind(*pair) for pair in pairwise([features, WIDTH, WIDTH, WIDTH]))


def max_and_mean(x, batch):
    return torch.cat([gnn.global_max_pool(x, batch), gnn.global_mean_pool(x, batch)], dim=1)


def sag_pooling(width):
    return gnn.SAGPooling(width, 0.5, GNN=gnn.GCNConv)


class Hierarchical(nn.Module):
    def __init__(self, features, pool):
        super().__init__()
        self.convs, self.head = convolutions(features), mlp(2 * WIDTH, 2)
        self.pools = nn.ModuleList(pool(WIDTH) for _ in self.convs)

    def forward(self, x, edge_index, batch):
        total = 0
        for conv, pool in zip(self.convs, self.pools):
            x, edge_index, _, batch, *_ = pool(conv(x, edge_index).relu(), edge_index, batch=batch)
            total = total + max_and_mean(x, batch)
        return self.head(total)


class Global(nn.Module):
    """``readout`` is an aggregation that gives ``outputs`` columns, or else a pooling layer."""

    def __init__(self, features, readout, outputs):
        super().__init__()
        self.convs, self.readout, self.head = convolutions(features), readout, mlp(outputs, 2)

    def forward(self, x, edge_index, batch):
        layers = [x := conv(x, edge_index).relu() for conv in self.convs]
        x = torch.cat(layers, dim=1)
        if isinstance(self.readout, gnn.Aggregation):
            return self.head(self.readout(x, batch))
        x, _, _, batch, *_ = self.readout(x, edge_index, batch=batch)
        return self.head(max_and_mean(x, batch))


class DiffPool(nn.Module):
    """The hierarchical net with soft clusters: half of a mean graph's nodes, then half again."""

    def __init__(self, features, nodes):
        super().__init__()
        self.first, self.assign_first = gnn.GCNConv(features, WIDTH), gnn.GCNConv(WIDTH, nodes // 2)
        self.convs = nn.ModuleList(gnn.DenseGCNConv(WIDTH, WIDTH) for _ in range(2))
        self.assign = nn.ModuleList(gnn.DenseGCNConv(WIDTH, nodes // n) for n in (4, 8))
        self.head, self.penalty = mlp(2 * WIDTH, 2), 0

    def forward(self, x, edge_index, batch):
        x = self.first(x, edge_index).relu()
        clusters = self.assign_first(x, edge_index)
        # Padding every graph to the largest is slow, so like sizes go together.
        size_class, parts = batch.bincount().log2().ceil().clamp(min=5), []
        for each in size_class.unique():
            own = (size_class == each)[batch]
            owner = batch[own].unique(return_inverse=True)[1]
            edges = to_dense_adj(subgraph(own, edge_index, relabel_nodes=True)[0], owner)
            dense, mask = to_dense_batch(clusters[own], owner)
            parts.append(gnn.dense_diff_pool(to_dense_batch(x[own], owner)[0], edges, dense, mask))
        x, adjacency, *losses = zip(*parts)
        order = size_class.argsort(stable=True).argsort()
        x, adjacency = torch.cat(x)[order], torch.cat(adjacency)[order]
        losses = [sum(each) / len(each) for each in losses]
        total = torch.cat([x.amax(1), x.mean(1)], dim=1)
        for conv, assign in zip(self.convs, self.assign):
            x = conv(x, adjacency).relu()
            x, adjacency, *more = gnn.dense_diff_pool(x, adjacency, assign(x, adjacency))
            total, losses = total + torch.cat([x.amax(1), x.mean(1)], dim=1), losses + more
        self.penalty = sum(losses) / len(losses)
        return self.head(total)
