"""Our time per example beside a peer's, in one process, with all set-up included.

Peers work one example at a time, so they are timed on a sample and ours on the whole job.
"""

import os
from functools import cache, partial

import torch
from torch import nn

from benchmarks import data, models, peers
from benchmarks.record import markdown, timed
from captum_graph import attr

os.environ.setdefault("DGLBACKEND", "pytorch")

PEER_SAMPLE = 16


def per_example(count, function, *args, repeats=2, **kwargs):
    return min(timed(function, *args, **kwargs)[1] for _ in range(repeats)) / count


def gnn_explainer(model, task, inputs, **where):
    return attr.GNNExplainer(model, task=task, steps=100).attribute(inputs, **where)


def molecules(kind):
    model, graphs = models.graph_classifier("BACE", kind)[0], data.classification("BACE")[:512]
    sample = graphs[:: 512 // PEER_SAMPLE]
    return {
        "ours": per_example(512, gnn_explainer, model, "multiclass", graphs),
        "PyG": per_example(len(sample), peers.gnn_explainer_on_graphs, model, sample),
    }


class DGLGCN(nn.Module):
    """The same two layers on DGL. Self-loops are in the graph, as DGL's explainer needs."""

    def __init__(self, model):
        from dgl.nn import GraphConv

        super().__init__()
        self.layers = nn.ModuleList(
            GraphConv(layer.in_channels, layer.out_channels, allow_zero_in_degree=True)
            for layer in model.layers
        )
        for own, layer in zip(self.layers, model.layers):
            own.load_state_dict({"weight": layer.lin.weight.T, "bias": layer.bias})

    def forward(self, graph, feat, eweight=None):
        hidden = self.layers[0](graph, feat, edge_weight=eweight).relu()
        return self.layers[1](graph, hidden, edge_weight=eweight)


@cache
def node_job(name):
    """A trained 2-layer GCN, its graph, and the nodes to explain."""
    torch.manual_seed(0)
    if name == "Cora":
        graph, training, widths, count = data.cora(), [data.cora()], [1433, 16, 7], 256
    else:
        graph, training, widths, count = data.ppi()[-1], data.ppi()[:20], [50, 256, 121], 64
    train = partial(models.fit_nodes, graphs=training, steps=100)
    model = models.trained(f"{name}-plain-GCN", models.NodeEncoder("GCN", widths), train)
    return model, graph, torch.randperm(graph.num_nodes, generator=torch.manual_seed(1))[:count]


def nodes(name):
    import dgl

    model, graph, index = node_job(name)
    twin, looped = DGLGCN(model), dgl.graph(tuple(graph.edge_index)).add_self_loop()
    looped.ndata["feat"] = graph.x
    sample, explain = index[:PEER_SAMPLE].tolist(), peers.gnn_explainer_on_node(model)
    on_dgl = dgl.nn.GNNExplainer(twin, 2, num_epochs=100, log=False)

    def each(function, chosen):
        return per_example(len(chosen), lambda: [function(node) for node in chosen], repeats=1)

    return {
        "ours": per_example(len(index), gnn_explainer, model, "multiclass", graph, index=index),
        "ours on DGL": per_example(
            len(index), gnn_explainer, twin, "multiclass", looped, index=index
        ),
        "PyG": each(lambda node: explain(graph.x, graph.edge_index, node), sample[:2]),
        "PyG on k_hop_subgraph": each(lambda node: explain(*peers.crop(graph, node, 2)[0]), sample),
        "DGL": each(lambda node: on_dgl.explain_node(node, looped, graph.x), sample),
    }


JOBS = {
    **{
        ("GNNExplainer", "512 molecules", kind): partial(molecules, kind)
        for kind in ("GCN", "GIN", "GAT")
    },
    ("GNNExplainer", "256 Cora nodes", "GCN"): partial(nodes, "Cora"),
    ("GNNExplainer", "64 PPI nodes", "GCN"): partial(nodes, "PPI"),
}


def run(record):
    for key, job in JOBS.items():
        record.measure(key, job)


def report(rows):
    lines = [
        [
            *key,
            f"{row['ours'] * 1e3:.3g}",
            peer,
            f"{seconds * 1e3:.4g}",
            f"{seconds / row['ours']:.3g}x",
        ]
        for key, row in rows.items()
        for peer, seconds in row.items()
        if peer != "ours"
    ]
    return markdown(["Method", "Input", "Model", "Ours (ms)", "Beside", "Its (ms)", "Ratio"], lines)
