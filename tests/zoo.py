"""Small PyG models and graphs, and every method behind one call."""

from itertools import pairwise

import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from captum_graph import attr
from helpers import FEATURES as D
from helpers import random_edges

LAYERS = {
    "GCN": gnn.GCNConv,
    "GAT": lambda i, o: gnn.GATConv(i, o, heads=2, concat=False),
    "SAGE": gnn.SAGEConv,
    "GIN": lambda i, o: gnn.GINConv(nn.Linear(i, o)),
}


class NodeNet(nn.Module):
    def __init__(self, layer="GCN", outputs=3, depth=2):
        super().__init__()
        make = LAYERS.get(layer, layer)
        widths = [D, *[6] * (depth - 1), outputs]
        self.layers = nn.ModuleList(make(*pair) for pair in pairwise(widths))

    def forward(self, x, edge_index):
        for layer in self.layers[:-1]:
            x = layer(x, edge_index).tanh()
        return self.layers[-1](x, edge_index)


class GraphNet(nn.Module):
    def __init__(self, layer="GCN", outputs=3):
        super().__init__()
        self.nodes, self.norm = NodeNet(layer, 6), nn.BatchNorm1d(6)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, outputs))

    def forward(self, x, edge_index, batch=None):
        return self.head(gnn.global_add_pool(self.norm(self.nodes(x, edge_index)).tanh(), batch))


def make_graph(nodes=9, edges=14, seed=0, kind="undirected"):
    x = torch.randn(nodes, D, generator=torch.Generator().manual_seed(seed))
    return Data(x=x, edge_index=random_edges(nodes, edges, seed, kind))


def path(nodes):
    steps = torch.arange(nodes - 1)
    return Data(x=torch.randn(nodes, D), edge_index=to_undirected(torch.stack([steps, steps + 1])))


def make_dataset(count=6):
    kinds = ("undirected", "directed", "messy")
    return [make_graph(5 + i % 7, 6 + i % 5, i, kinds[i % 3]) for i in range(count)]


QUICK = {
    "Saliency": ({}, {}),
    "InputXGradient": ({}, {}),
    "IntegratedGradients": ({}, {"n_steps": 7}),
    "GNNExplainer": ({"steps": 8}, {}),
    "DeepLift": ({}, {}),
    "GuidedBackprop": ({}, {}),
    "GradCam": ({}, {}),
    "Occlusion": ({}, {}),
    "ShapleyValues": ({}, {"n_samples": 32}),
    "SubgraphX": ({"rollouts": 2}, {}),
    "PGExplainer": ({"steps": 6, "width": 8}, {}),
    "LinearTAGE": ({"steps": 6, "width": 8}, {}),
    "TAGE": ({"steps": 6, "width": 8}, {}),
}
"""Per method, the keywords of a quick run: for the constructor, and for ``attribute``."""

METHODS = list(QUICK)
ON_ENCODERS = {"TAGE", "LinearTAGE"}


def explainer(name, model, training=None, level="graph", task="multiclass", fit=(), **options):
    """``attribute`` of any method. A TAGE takes the model as its encoder, under a plain head."""
    settings, arguments = QUICK[name]
    settings = settings | options
    if hasattr(getattr(attr, name), "fit"):
        settings["level"] = level
    if name in ON_ENCODERS:
        arguments = arguments | {"head": lambda z: z, "task": task}
    else:
        settings["task"] = task
    method = getattr(attr, name)(model, **settings)
    if hasattr(method, "fit"):
        method.fit(make_dataset() if training is None else training, **dict(fit))
    return lambda *args, **kwargs: method.attribute(*args, **arguments | kwargs)
