"""Papers' classes and authorship links on ACM, with the same weights on both backends."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn

from benchmarks import data, models
from benchmarks.record import markdown
from captum_graph.attr import GNNExplainer, IntegratedGradients
from captum_graph.metrics import compare

WRITES = ("author", "from_author", "paper")
WIDTH, EXAMPLES = 32, 50


class Net(nn.Module):
    def __init__(self, relations, features, make, combine):
        super().__init__()
        self.inputs, self.classes = nn.Linear(features, WIDTH), nn.Linear(WIDTH, 3)
        self.layers = nn.ModuleList(combine({r: make() for r in relations}) for _ in range(2))

    def embed(self, graph):
        on_dgl = hasattr(graph, "ndata")
        hidden = {
            k: self.inputs(20 * x)
            for k, x in (graph.ndata["x"] if on_dgl else graph.x_dict).items()
        }
        for layer in self.layers:
            hidden = {kind: rows.relu() for kind, rows in hidden.items()}
            hidden = layer(graph, hidden) if on_dgl else layer(hidden, graph.edge_index_dict)
        return hidden

    def classify(self, graph):
        return self.classes(self.embed(graph)["paper"])

    def score(self, graph, pairs):
        z = self.embed(graph)
        return (z["author"][pairs[0]] * z["paper"][pairs[1]]).sum(1)


def train(net, graph):
    optimiser, real = torch.optim.Adam(net.parameters(), lr=0.01), graph[WRITES].edge_index
    for _ in range(60):
        z = net.embed(graph)
        papers = torch.stack([real[1], torch.randint_like(real[1], len(z["paper"]))])
        scores = (z["author"][real[0]] * z["paper"][papers]).sum(-1)
        loss = F.softplus(-scores[0]).mean() + F.softplus(scores[1]).mean()
        loss += F.cross_entropy(net.classes(z["paper"][::2]), graph["paper"].y[::2])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def on_pyg():
    torch.manual_seed(0)
    graph = data.acm()
    net = Net(graph.edge_types, 1902, lambda: gnn.SAGEConv(WIDTH, WIDTH), gnn.HeteroConv)
    return models.trained("ACM", net, lambda m: train(m, graph)), graph


def on_dgl():
    import dgl

    net, graph = on_pyg()
    twin = dgl.heterograph({r: tuple(graph[r].edge_index) for r in graph.edge_types})
    twin.ndata["x"] = graph.x_dict
    copy = Net(
        twin.etypes, 1902, lambda: dgl.nn.SAGEConv(WIDTH, WIDTH, "mean"), dgl.nn.HeteroGraphConv
    )
    copy.inputs, copy.classes = net.inputs, net.classes
    for own, layer in zip(copy.layers, net.layers):
        for relation, conv in layer.convs.items():
            weights = conv.lin_l.weight, conv.lin_r.weight, conv.lin_l.bias
            names = "fc_neigh.weight", "fc_self.weight", "fc_self.bias"
            own.mods[relation[1]].load_state_dict(dict(zip(names, weights)))
    return copy, twin


def measure(level, backend):
    net, graph = {"PyG": on_pyg, "DGL": on_dgl}[backend]()
    if level == "papers":  # The odd ones were not trained on.
        model, task, where = (
            net.classify,
            "multiclass",
            {"index": ("paper", range(1, 80 * EXAMPLES, 80))},
        )
    else:
        links = data.acm()[WRITES].edge_index[:, ::250][:, :EXAMPLES]
        model, task, where = net.score, "binary", {"links": (WRITES, links)}
    explainers = [IntegratedGradients(model, task=task), GNNExplainer(model, task=task)]
    table = compare(model, graph, explainers, task=task, **where)
    return {name: row["fidelity+"] for name, row in table.rows.items()}


def run(record):
    for level in ("papers", "authorships"):
        for backend in ("PyG", "DGL"):
            record.measure((level, backend), measure, level, backend)


def report(rows):
    lines = [[", ".join(key), *(f"{v:.3f}" for v in row.values())] for key, row in rows.items()]
    return markdown(["Fidelity+", *next(iter(rows.values()))], lines)
