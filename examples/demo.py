"""One encoder, pretrained without labels; three heads; one explainer. Measured and drawn.

The molecules ship with RDKit: a ChEMBL series with measured activities, and some of the NCI set.
"""

import csv
import sys
from pathlib import Path

import torch
from matplotlib import pyplot
from rdkit import Chem, RDConfig
from rdkit.Chem import Crippen

from captum_graph.attr import LinearTAGE
from captum_graph.datasets import from_smiles
from captum_graph.datasets.molecules import parse
from captum_graph.metrics import fidelity
from captum_graph.nn import embed, pretrain_context_prediction, train_head
from captum_graph.viz import draw_molecule
from captum_graph_pyg import GINEncoder

TASKS = {"potent (measured)": "binary", "has an amide": "binary", "logP (computed)": "regression"}
AMIDE = Chem.MolFromSmarts("[CX3](=O)[NX3]")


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
            graph = from_smiles(smiles, features="codes")
            labels = molecule.HasSubstructMatch(AMIDE), Crippen.MolLogP(molecule)
            graph.y, graph.smiles = torch.tensor([[potent.get(smiles, torch.nan), *labels]]), smiles
            graphs.append(graph)
    return [graphs[position] for position in torch.randperm(len(graphs))]


def main(picture):
    torch.manual_seed(0)
    graphs = load_molecules()
    held_out, training = graphs[:600], graphs[600:]
    print(f"Pretraining an encoder on {len(training)} molecules, without labels ...")
    encoder = pretrain_context_prediction(GINEncoder(64, 2, readout="sum"), training, epochs=3)
    print(f"Training {len(TASKS)} heads on its frozen embeddings ...")
    embeddings, labels = embed(encoder, training), torch.cat([graph.y for graph in training])
    heads = [train_head(embeddings, y, task=task) for y, task in zip(labels.T, TASKS.values())]
    print("Fitting one LinearTAGE on the encoder, without heads or labels ...")
    tage = LinearTAGE(encoder, steps=600).fit(training)

    shown = next(graph for graph in held_out if graph.y[0, :2].eq(1).all())
    figure, axes = pyplot.subplots(1, len(TASKS), figsize=(16, 4), layout="constrained")
    print("\nFidelity+ on held-out molecules: the change when the top 10% of bonds are deleted")
    print(f"{'task':<20}{'molecules':>10}{'LinearTAGE':>12}{'random':>8}")
    for column, ((name, task), head, ax) in enumerate(zip(TASKS.items(), heads, axes)):
        labelled = [graph for graph in held_out if not graph.y[0, column].isnan()]

        def model(x, edge_index, edge_attr, batch, head=head):
            return head(encoder(x, edge_index, edge_attr, batch))

        scores = tage.attribute(labelled, head=head, task=task)
        ours, random = (
            fidelity(model, labelled, ranking, task=task).plus.mean()
            for ranking in (scores, [torch.rand_like(each) for each in scores])
        )
        print(f"{name:<20}{len(labelled):>10}{ours:>12.2f}{random:>8.2f}")
        draw_molecule(shown.smiles, tage.attribute(shown, head=head, task=task), title=name, ax=ax)
    figure.savefig(picture, dpi=110)
    print(f"\nWrote {picture}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "demo.png")
