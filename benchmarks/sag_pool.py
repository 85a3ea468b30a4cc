"""The SAGPool paper's table, by cross-validation, and the time of a training epoch."""

from collections import defaultdict
from statistics import mean, stdev

import torch
import torch.nn.functional as F
from sklearn.model_selection import StratifiedKFold, train_test_split
from torch_geometric import nn as gnn
from torch_geometric.loader import DataLoader

from benchmarks import data
from benchmarks import pooling_nets as nets
from benchmarks.pooling_nets import WIDTH
from benchmarks.record import markdown, timed
from captum_graph_pyg import SAGPoolNet

FOLDS = {"DD": 3, "PROTEINS": 10, "NCI1": 3, "NCI109": 3}
"""How many of the ten folds are run."""

_PROTEINS = {"lr": 5e-3, "weight_decay": 1e-4, "patience": 30}
_COMPOUNDS = {"lr": 2e-3, "weight_decay": 0.0, "patience": 50}
SETTINGS = {"DD": _PROTEINS, "PROTEINS": _PROTEINS, "NCI1": _COMPOUNDS, "NCI109": _COMPOUNDS}
MOST_EPOCHS = 200
SORTED = 22
"""SortPool's nodes: three in five PROTEINS graphs have more, as in the paper."""

OURS = {
    "SAGPool global": lambda f: SAGPoolNet(f, WIDTH, 2, "global"),
    "SAGPool hierarchical": lambda f: SAGPoolNet(f, WIDTH, 2),
}
BASELINES = {
    "Set2Set": lambda f: nets.Global(f, gnn.Set2Set(3 * WIDTH, 4), 6 * WIDTH),
    "SortPool": lambda f: nets.Global(f, gnn.SortAggregation(SORTED), 3 * WIDTH * SORTED),
    "DiffPool": lambda f: nets.DiffPool(f, nodes=40),
    "gPool": lambda f: nets.Hierarchical(f, gnn.TopKPooling),
}
FROM_PYG = {
    "SAGPool global": lambda f: nets.Global(f, nets.sag_pooling(3 * WIDTH), 6 * WIDTH),
    "SAGPool hierarchical": lambda f: nets.Hierarchical(f, nets.sag_pooling),
}
PUBLISHED = {
    "SAGPool global": (76.19, 70.04, 74.18, 74.06),
    "SAGPool hierarchical": (76.45, 71.86, 67.45, 67.86),
    "Set2Set": (71.27, 66.06, 68.55, 69.78),
    "SortPool": (72.53, 66.72, 73.82, 74.02),
    "DiffPool": (66.95, 68.20, 62.32, 61.98),
    "gPool": (75.01, 71.10, 67.02, 66.12),
}


def train_epoch(net, optimiser, batches):
    net.train()
    for batch in batches:
        optimiser.zero_grad()
        loss = F.cross_entropy(net(batch.x, batch.edge_index, batch.batch), batch.y)
        (loss + getattr(net, "penalty", 0)).backward()
        optimiser.step()


@torch.no_grad()
def evaluate(net, batches):
    logits = torch.cat([net.eval()(b.x, b.edge_index, b.batch) for b in batches])
    labels = torch.cat([batch.y for batch in batches])
    return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()


def one_fold(dataset, name, fold):
    """The test fold is looked at once, with the weights of the lowest validation loss."""
    graphs = data.tu(dataset)
    labels = torch.cat([graph.y for graph in graphs]).numpy()
    rest, test = list(StratifiedKFold(10, shuffle=True, random_state=0).split(labels, labels))[fold]
    parts = train_test_split(rest, test_size=0.1, stratify=labels[rest], random_state=fold)
    training, validation, test = ([graphs[i] for i in part] for part in (*parts, test))
    validation, test = (list(DataLoader(part, 128)) for part in (validation, test))
    torch.manual_seed(fold)
    torch.set_flush_denormal(True)  # Weight decay takes unused weights there, which is slow.
    net = (OURS | BASELINES)[name](graphs[0].num_features)
    settings = dict(SETTINGS[dataset])
    patience = settings.pop("patience")
    optimiser = torch.optim.Adam(net.parameters(), **settings, foreach=True)
    loader, lowest, best_epoch = DataLoader(training, 128, shuffle=True), torch.inf, 0
    for epoch in range(MOST_EPOCHS):
        train_epoch(net, optimiser, loader)
        if (loss := evaluate(net, validation)[0]) < lowest:
            lowest, best_epoch = loss, epoch
            best = {key: value.clone() for key, value in net.state_dict().items()}
        elif epoch - best_epoch >= patience:
            break
    net.load_state_dict(best)
    return {"accuracy": 100 * evaluate(net, test)[1], "epochs": epoch + 1}


def epoch_time(dataset, name):
    graphs = data.tu(dataset)
    batches, times = list(DataLoader(graphs, 128, shuffle=True)), {}
    for label, make in (("ours", OURS[name]), ("PyG", FROM_PYG[name])):
        net = make(graphs[0].num_features)
        optimiser = torch.optim.Adam(net.parameters())
        times[label] = min(timed(train_epoch, net, optimiser, batches)[1] for _ in range(3))
    return times


def run(record):
    for dataset, folds in FOLDS.items():
        for name in OURS | BASELINES if dataset == "PROTEINS" else OURS:
            for fold in range(folds):
                record.measure(("accuracy", dataset, name, fold), one_fold, dataset, name, fold)
    for dataset in ("PROTEINS", "DD"):
        for name in OURS:
            record.measure(("epoch", dataset, name), epoch_time, dataset, name)


def report(rows):
    folds, times = defaultdict(list), []
    for (kind, dataset, name, *_), row in rows.items():
        if kind == "accuracy":
            folds[name, dataset].append(row["accuracy"])
        else:
            seconds = (f"{row[who]:.2f}" for who in ("ours", "PyG"))
            times.append([dataset, name, *seconds, f"{row['PyG'] / row['ours']:.1f}x"])

    def cell(values, published):
        if len(values) < 2:
            return f"({published:.1f})"
        return f"{mean(values):.1f} ± {stdev(values) / len(values) ** 0.5:.1f} ({published:.1f})"

    lines = [
        [name, *(cell(folds[name, dataset], value) for dataset, value in zip(FOLDS, published))]
        for name, published in PUBLISHED.items()
    ]
    return "\n".join(
        [
            markdown(["Accuracy ± standard error (the paper's)", *FOLDS], lines),
            markdown(["Epoch on", "Net", "Ours (s)", "From SAGPooling (s)", "Ratio"], times),
        ]
    )
