"""The models that the benchmarks explain, and their training."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch

from benchmarks import data

CACHE = Path(__file__).parent / ".cache"
KINDS = ("GCN", "GAT", "SAGE", "GIN")


def convolution(kind, inputs, outputs):
    if kind == "GIN":
        return gnn.GINConv(
            nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))
        )
    if kind == "GAT":
        heads = 4 if outputs % 4 == 0 else 1
        return gnn.GATConv(inputs, outputs // heads, heads=heads)
    return {"GCN": gnn.GCNConv, "SAGE": gnn.SAGEConv}[kind](inputs, outputs)


class NodeEncoder(nn.Module):
    def __init__(self, kind, widths):
        super().__init__()
        self.layers = nn.ModuleList(convolution(kind, *pair) for pair in zip(widths, widths[1:]))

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
