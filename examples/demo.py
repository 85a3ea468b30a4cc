"""One encoder, three heads, one TAGE: explained, measured and drawn.

The molecules ship with RDKit: a ChEMBL series with measured activities, and some of the NCI set.
"""

import csv
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import pyplot
from rdkit import Chem, RDConfig
from rdkit.Chem import Crippen
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_mean_pool

from captum_graph.attr import TAGE
from captum_graph.datasets import from_smiles
from captum_graph.datasets.molecules import ATOM_FEATURES, parse
from captum_graph.metrics import fidelity
from captum_graph.viz import draw_molecule

WIDTH = 64
TASKS = {"potent (measured)": "binary", "has an amide": "binary", "logP (computed)": "regression"}
AMIDE = Chem.MolFromSmarts("[CX3](=O)[NX3]")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = GIN(ATOM_FEATURES, WIDTH, num_layers=3)

    def forward(self, x, edge_index, batch):
        return global_mean_pool(self.layers(x, edge_index).relu(), batch)


def load_molecules():
    """Graphs with a label per task. Only the ChEMBL series has a measured activity."""
    series = Path(RDConfig.RDContribDir) / "FreeWilson" / "data"
    with (series / "CHEMBL2321810_act.csv").open() as file:
        activity = {row["Name"]: float(row["Act"]) for row in csv.DictReader(file)}
    median = sorted(activity.values())[len(activity) // 2]
    rows = [line.split() for line in (series / "CHEMBL2321810.smi").read_text().splitlines()]
    potent = {smiles: float(activity[name] > median) for smiles, name in rows}
    nci = (Path(RDConfig.RDDataDir) / "NCI" / "first_5K.smi").read_text().splitlines()
    graphs = []
    for smiles in [*potent, *(line.split()[0] for line in nci[:2000])]:
        if (molecule := parse(smiles)) is not None:
            graph = from_smiles(smiles)
            labels = molecule.HasSubstructMatch(AMIDE), Crippen.MolLogP(molecule)
            graph.y, graph.smiles = torch.tensor([[potent.get(smiles, torch.nan), *labels]]), smiles
            graphs.append(graph)
    return [graphs[position] for position in torch.randperm(len(graphs))]


def train(encoder, heads, graphs, epochs=40):
    batches = list(DataLoader(graphs, batch_size=64))
    optimiser = torch.optim.Adam([*encoder.parameters(), *heads.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, epochs * len(batches))
    for batch in batches * epochs:
        embeddings, loss = encoder(batch.x, batch.edge_index, batch.batch), 0
        for head, task, labels in zip(heads, TASKS.values(), batch.y.T):
            known = ~labels.isnan()
            error = F.binary_cross_entropy_with_logits if task == "binary" else F.smooth_l1_loss
            loss += error(head(embeddings)[known, 0], labels[known], reduction="sum") / len(batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


def main(picture):
    torch.manual_seed(0)
    graphs = load_molecules()
    held_out, training = graphs[:600], graphs[600:]
    encoder = Encoder()
    heads = nn.ModuleList(
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1)) for _ in TASKS
    )
    print(f"Training an encoder and {len(heads)} heads on {len(training)} molecules ...")
    train(encoder, heads, training)
    print("Fitting one TAGE on the encoder, without heads or labels ...")
    tage = TAGE(encoder).fit(training)

    shown = next(graph for graph in held_out if graph.y[0, :2].eq(1).all())
    figure, axes = pyplot.subplots(1, len(TASKS), figsize=(16, 4), layout="constrained")
    print("\nFidelity+ on held-out molecules: the change when the top 10% of bonds are deleted")
    print(f"{'task':<20}{'molecules':>10}{'TAGE':>8}{'random':>8}")
    for column, ((name, task), head, ax) in enumerate(zip(TASKS.items(), heads, axes)):
        labelled = [graph for graph in held_out if not graph.y[0, column].isnan()]

        def model(x, edge_index, batch, head=head):
            return head(encoder(x, edge_index, batch))

        scores = tage.attribute(labelled, head=head, task=task)
        ours, random = (
            fidelity(model, labelled, ranking, task=task).plus.mean()
            for ranking in (scores, [torch.rand_like(each) for each in scores])
        )
        print(f"{name:<20}{len(labelled):>10}{ours:>8.2f}{random:>8.2f}")
        draw_molecule(shown.smiles, tage.attribute(shown, head=head, task=task), title=name, ax=ax)
    figure.savefig(picture, dpi=110)
    print(f"\nWrote {picture}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "demo.png")
