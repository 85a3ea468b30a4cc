"""The models that the benchmarks explain, and their training."""

from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

from benchmarks import data

CACHE = Path(__file__).parent / ".cache"
KINDS = ("GCN", "GAT", "SAGE", "GIN")


def convolution(kind, inputs, outputs):
    if kind == "GIN":
        return gnn.GINConv(
            nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))
        )
    if kind == "SAGE max":
        return gnn.SAGEConv(inputs, outputs, aggr="max")
    if kind == "Edge":
        return gnn.EdgeConv(convolution("GIN", 2 * inputs, outputs).nn, aggr="add")
    if kind == "GatedGraph":
        return gnn.GatedGraphConv(outputs, 1)
    layer = getattr(gnn, f"{kind}Conv")
    if kind in ("GAT", "GATv2", "Transformer"):
        heads = 4 if outputs % 4 == 0 else 1
        return layer(inputs, outputs // heads, heads=heads)
    return layer(inputs, outputs)


class NodeEncoder(nn.Module):
    def __init__(self, kind, widths):
        super().__init__()
        self.layers = nn.ModuleList(convolution(kind, *pair) for pair in pairwise(widths))

    def forward(self, x, edge_index):
        for layer in self.layers[:-1]:
            x = layer(x, edge_index).relu()
        return self.layers[-1](x, edge_index)


class GraphEncoder(NodeEncoder):
    def forward(self, x, edge_index, batch=None):
        return gnn.global_mean_pool(super().forward(x, edge_index).relu(), batch)


def head(width, outputs):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs))


class GraphModel(nn.Module):
    def __init__(self, kind, features, outputs=2, width=64, depth=3):
        super().__init__()
        self.encoder, self.head = (
            GraphEncoder(kind, [features, *[width] * depth]),
            head(width, outputs),
        )

    def forward(self, x, edge_index, batch=None):
        return self.head(self.encoder(x, edge_index, batch))


def trained(name, model, train):
    """Train once, and keep the weights for later runs."""
    file = CACHE / f"{name}.pt"
    if not file.exists():
        train(model.train())
        CACHE.mkdir(exist_ok=True)
        torch.save(model.state_dict(), file.with_suffix(".tmp"))
        file.with_suffix(".tmp").replace(file)
    model.load_state_dict(torch.load(file))
    return model.eval()


def fit_graphs(model, graphs, steps=1500):
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    batches = [Batch.from_data_list(graphs[i : i + 64]) for i in range(0, len(graphs), 64)]
    for choice in torch.randint(len(batches), (steps,)):
        batch = batches[choice]
        optimiser.zero_grad()
        F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimiser.step()
        schedule.step()


def graph_classifier(dataset, kind, seed=0):
    """A trained 3-layer model of width 64, and its training, tuning and test graphs."""
    parts = data.split(data.classification(dataset), seed)
    torch.manual_seed(seed)
    model = GraphModel(kind, parts[0][0].num_features)
    return trained(f"{dataset}-{kind}-{seed}", model, lambda m: fit_graphs(m, parts[0])), *parts


class NodeModel(nn.Module):
    """Two graph layers, then a linear head."""

    def __init__(self, kind, features, width, outputs):
        super().__init__()
        self.encoder = NodeEncoder(kind, [features, width, width])
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(width, outputs))

    def forward(self, x, edge_index):
        return self.head(self.encoder(x, edge_index))


def fit_nodes(model, graphs, steps, lr=0.01, decay=0.0):
    optimiser = torch.optim.Adam(model.parameters(), lr=lr, weight_decay=decay)
    for step in range(steps):
        graph = graphs[step % len(graphs)]
        known = graph.train_mask if "train_mask" in graph else slice(None)
        loss = F.cross_entropy if graph.y.dim() == 1 else F.binary_cross_entropy_with_logits
        optimiser.zero_grad()
        loss(model(graph.x, graph.edge_index)[known], graph.y[known]).backward()
        optimiser.step()


def node_classifier(dataset, kind, seed=0):
    """A trained model of width 64, the graphs to fit explainers on, and the graph to explain.

    On PPI the model predicts one label: the one that is nearest to balanced.
    """
    torch.manual_seed(seed)
    if dataset == "Cora":
        training, shown = [data.cora()], data.cora()
        model, options = NodeModel(kind, shown.num_features, 64, 7), {"steps": 100, "decay": 5e-4}
    else:
        label = (data.ppi()[0].y.mean(0) - 0.5).abs().argmin()
        graphs = [Data(x=g.x, edge_index=g.edge_index, y=g.y[:, [label]]) for g in data.ppi()]
        training, shown = graphs[:20], graphs[-1]
        model, options = NodeModel(kind, shown.num_features, 64, 1), {"steps": 300, "lr": 3e-3}
    name = f"{dataset}-{kind}-{seed}"
    return trained(name, model, lambda m: fit_nodes(m, training, **options)), training, shown
