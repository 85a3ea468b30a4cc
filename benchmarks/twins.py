"""The benchmarks' GCN models and graphs on DGL, with the same weights."""

import dgl
from dgl.nn import GraphConv
from dgl.ops import segment_reduce
from torch import nn


def graph_of(graph):
    """Self-loops are in the graph, as DGL's layers and explainers expect."""
    twin = dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_nodes).add_self_loop()
    twin.ndata["feat"] = graph.x
    return twin


class NodeEncoder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.layers = nn.ModuleList(
            GraphConv(layer.in_channels, layer.out_channels, allow_zero_in_degree=True)
            for layer in encoder.layers
        )
        for own, layer in zip(self.layers, encoder.layers):
            own.load_state_dict({"weight": layer.lin.weight.T, "bias": layer.bias})

    def forward(self, graph, feat, eweight=None):
        for layer in self.layers[:-1]:
            feat = layer(graph, feat, edge_weight=eweight).relu()
        return self.layers[-1](graph, feat, edge_weight=eweight)


class GraphEncoder(NodeEncoder):
    def forward(self, graph, feat):
        return segment_reduce(graph.batch_num_nodes(), super().forward(graph, feat).relu(), "mean")


class Model(nn.Module):
    def __init__(self, model):
        super().__init__()
        pooled = type(model.encoder).__name__ == "GraphEncoder"
        self.encoder = (GraphEncoder if pooled else NodeEncoder)(model.encoder)
        self.head = model.head

    def forward(self, graph, feat):
        return self.head(self.encoder(graph, feat))
