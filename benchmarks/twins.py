"""The benchmarks' GCN models and graphs on DGL, with the same weights."""

import dgl
from dgl.nn import GraphConv
from dgl.ops import segment_reduce
from torch import nn


def graph_of(graph, loops=True):
    """DGL's own explainers need self-loops in the graph. Else the model adds them, as in PyG."""
    twin = dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_nodes)
    twin = twin.add_self_loop() if loops else twin
    twin.ndata["feat"] = graph.x
    return twin


class NodeEncoder(nn.Module):
    def __init__(self, encoder, adds_loops=False):
        super().__init__()
        self.adds_loops = adds_loops
        self.layers = nn.ModuleList(
            GraphConv(layer.in_channels, layer.out_channels, allow_zero_in_degree=True)
            for layer in encoder.layers
        )
        for own, layer in zip(self.layers, encoder.layers):
            own.load_state_dict({"weight": layer.lin.weight.T, "bias": layer.bias})

    def forward(self, graph, feat, eweight=None):
        graph = graph.add_self_loop() if self.adds_loops else graph
        for layer in self.layers[:-1]:
            feat = layer(graph, feat, edge_weight=eweight).relu()
        return self.layers[-1](graph, feat, edge_weight=eweight)


class GraphEncoder(NodeEncoder):
    def forward(self, graph, feat):
        return segment_reduce(graph.batch_num_nodes(), super().forward(graph, feat).relu(), "mean")


class Model(nn.Module):
    def __init__(self, model, adds_loops=False):
        super().__init__()
        pooled = type(model.encoder).__name__ == "GraphEncoder"
        self.encoder = (GraphEncoder if pooled else NodeEncoder)(model.encoder, adds_loops)
        self.head = model.head

    def forward(self, graph, feat):
        return self.head(self.encoder(graph, feat))
