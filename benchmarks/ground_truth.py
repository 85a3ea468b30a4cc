"""Edge AUC against planted or known motifs, under both maskings."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

from benchmarks import data, models
from benchmarks.quality import EXAMPLES, our_scores
from benchmarks.record import markdown
from captum_graph.datasets import from_smiles
from captum_graph.metrics import fidelity, ground_truth

NODES = {
    "BA-Shapes": range(400, 700, 5),
    "BA-Community": range(400, 700, 5),
    "Tree-Cycles": range(511, 871, 6),
    "Tree-Grid": range(511, 800),
}
SETS = (*NODES, "BA-2motifs", "Mutagenicity", "Benzene")
METHODS = (
    "Saliency",
    "Occlusion",
    "IntegratedGradients",
    "GNNExplainer",
    "PGExplainer",
    "TAGE",
    "LinearTAGE",
)
VARIANTS = {
    "Random": ("Saliency", {}),
    **{
        f"{m} by {masking}": (m, {"masking": masking})
        for m in METHODS
        for masking in ("delete", "message")
    },
    "Occlusion absolute": ("Occlusion", {}),
    "TAGE signed": ("TAGE", {"floor": None}),
    "TAGE JSE": ("TAGE", {"objective": "jse"}),
}
PUBLISHED = {
    "PGExplainer, its paper": (0.963, 0.945, 0.987, 0.907, 0.926, 0.873),
    "PGExplainer, Holdijk et al.": (0.999, 0.825, 0.760, 0.679, 0.133, 0.843),
    "GNNExplainer, Holdijk et al.": (0.742, 0.708, 0.540, 0.714, 0.499, 0.587),
}


class Encoder(nn.Module):
    """After the PGExplainer paper: three summing layers of width 20, normalised and joined."""

    def __init__(self, features, pooled):
        super().__init__()
        self.layers = nn.ModuleList(gnn.GraphConv(inputs, 20) for inputs in (features, 20, 20))
        self.pooled = pooled

    def forward(self, x, edge_index, batch=None):
        stages = []
        for layer in self.layers:
            stages.append(x := F.normalize(layer(x, edge_index)).relu())
        return gnn.global_max_pool(x, batch) if self.pooled else torch.cat(stages, dim=1)


class Model(nn.Module):
    def __init__(self, features, classes, pooled):
        super().__init__()
        self.encoder, self.head = (
            Encoder(features, pooled),
            nn.Linear(20 if pooled else 60, classes),
        )

    def forward(self, x, edge_index, batch=None):
        return self.head(self.encoder(x, edge_index, batch))


def benzene():
    rows = data.table("groundtruth/benzene.csv.gz")[:4000]
    graphs = from_smiles(row["smiles"] for row in rows)
    for graph, row in zip(graphs, rows):
        rings = [list(map(int, ring.split())) for ring in row["gt_alternatives"].split("|")]
        within = [torch.isin(graph.edge_index, torch.tensor(ring)).all(0) for ring in rings]
        graph.y, graph.edge_truth = torch.tensor([int(row["label"])]), torch.stack(within).any(0)
    return graphs


@cache
def setting(name):
    """The model, its accuracy, the graphs to fit on, the inputs, the nodes and the truth."""
    torch.manual_seed(0)
    if name in NODES:
        file = data.arrays(f"groundtruth/{name.lower().replace('-', '_')}.npz")
        x, edges, y = file["x"].float(), file["edge_index"].long(), file["y"].long()
        graph = Data(x=x, edge_index=edges, y=y, train_mask=file["train_mask"])
        model = Model(x.shape[1], int(y.max()) + 1, pooled=False)
        model = models.trained(name, model, lambda m: models.fit_nodes(m, [graph], 1000, 5e-3))
        accuracy = (model(x, edges).argmax(1) == y)[~graph.train_mask].float().mean()
        return model, accuracy, graph, graph, {"index": list(NODES[name])}, file["edge_gt"]
    if name == "Mutagenicity":
        model, training, *held_out = models.graph_classifier(name, "GCN")
        test = held_out[0] + held_out[1]
        shown = [graph for graph in test if graph.y == 0 and graph.edge_truth.any()]
    elif name == "Benzene":
        training, _, test = data.split(benzene())
        model = models.GraphModel("GCN", training[0].num_features)
        model = models.trained(name, model, lambda m: models.fit_graphs(m, training, 500))
        shown = [graph for graph in test if graph.y == 1]
    else:
        file = data.arrays("groundtruth/ba_2motifs.npz")
        parts = file["x"].float(), file["edge_index"].long(), file["graph_id"].long()
        graphs = data.split_graphs(*parts, file["y"].long(), file["edge_gt"])
        shown = test = graphs[:100] + graphs[500:600]
        training = [graph for pair in zip(graphs[100:500], graphs[600:]) for graph in pair]
        model = models.trained(
            name, Model(10, 2, pooled=True), lambda m: models.fit_graphs(m, training)
        )
    batch, shown = Batch.from_data_list(test), shown[:EXAMPLES]
    accuracy = (model(batch.x, batch.edge_index, batch.batch).argmax(1) == batch.y).float().mean()
    return model, accuracy, training, shown, {}, [graph.edge_truth for graph in shown]


def measure(name, variant):
    model, accuracy, training, inputs, where, truth = setting(name)
    level, (method, settings) = "node" if where else "graph", VARIANTS[variant]
    scores = our_scores(method, model, "multiclass", training, inputs, 0, level, settings, **where)
    if variant == "Random":
        for each in [scores.values()] if where else scores:
            each.uniform_(generator=torch.default_generator)
    if variant == "Occlusion absolute":
        scores = scores.abs() if where else [each.abs() for each in scores]
    agreement = ground_truth(scores, truth)
    return {
        "pooled": agreement.pooled_auc,
        "plus": fidelity(model, inputs, scores, task="multiclass", **where).plus.mean(),
        "accuracy": accuracy.detach(),
    }


def run(record):
    for name in SETS:
        for variant in VARIANTS:
            # A model that only sums its messages is masked alike in both ways.
            if name in ("Mutagenicity", "Benzene") or "message" not in variant:
                record.measure((name, variant), measure, name, variant)


def report(rows):
    def line(label, variant, form):
        return [
            label,
            *(form.format(**rows[s, variant]) if (s, variant) in rows else "same" for s in SETS),
        ]

    lines = [line("The model's accuracy", "Random", "{accuracy:.2f}")]
    lines += [line(variant, variant, "{pooled:.2f} / {plus:.2f}") for variant in VARIANTS]
    lines += [[label, *(f"{v:.2f}" for v in values), ""] for label, values in PUBLISHED.items()]
    return markdown(["Pooled AUC / fidelity+", *SETS], lines)
