"""Reads the public data in the folder that CAPTUM_GRAPH_DATA names (see docs/benchmarks.md)."""

import csv
import gzip
import os
import zipfile
from collections import defaultdict
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from captum_graph.datasets import from_smiles
from captum_graph.datasets.molecules import parse


def path(name):
    folder = os.environ.get("CAPTUM_GRAPH_DATA")
    if not folder or not (Path(folder) / name).exists():
        raise SystemExit(f"Set CAPTUM_GRAPH_DATA to a folder with {name}: see docs/benchmarks.md")
    return Path(folder) / name


def arrays(name):
    with np.load(path(name), allow_pickle=False) as file:
        return {key: torch.from_numpy(v) for key, v in file.items() if v.dtype.kind in "biuf"}


def table(name, wanted=lambda number, row: True):
    """The rows of a CSV file whose molecule RDKit can parse."""
    with gzip.open(path(name), "rt", encoding="utf-8-sig", newline="") as file:
        rows = (row for number, row in enumerate(csv.DictReader(file)) if wanted(number, row))
        return [row for row in rows if parse(row["smiles"]) is not None]


def labelled(rows, features="vectors"):
    """``y`` is ``[1, tasks]``, with NaN for missing labels."""
    graphs = from_smiles((row["smiles"] for row in rows), features=features)
    for graph, row in zip(graphs, rows):
        graph.y = torch.tensor([[float(v or "nan") for key, v in row.items() if key != "smiles"]])
    return graphs


@cache
def molecules(name):
    return labelled(table(f"moleculenet/{name}.csv.gz"))


@cache
def zinc(count, features="vectors", start=0):
    with gzip.open(path("zinc/zinc250k.smi.gz"), "rt") as file:
        return from_smiles(islice(file, start, start + count), features=features)


@cache
def by_scaffold(name):
    """A MoleculeNet set as codes: four fifths to train on, and the rarest scaffolds held out.

    Of HIV's 39,684 inactive molecules, every tenth is kept.
    """
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    rows = table(
        f"moleculenet/{name}.csv.gz", lambda n, row: row.get("HIV_active") != "0" or n % 10 == 0
    )
    groups = defaultdict(list)
    for graph, row in zip(labelled(rows, "codes"), rows):
        graph.smiles = row["smiles"]
        groups[MurckoScaffoldSmiles(mol=parse(graph.smiles))].append(graph)
    ordered = list(groups.values())
    ordered = [
        ordered[i] for i in torch.randperm(len(ordered), generator=torch.Generator().manual_seed(0))
    ]
    training, held_out = [], []
    for group in sorted(ordered, key=len, reverse=True):
        (training if len(training) + len(group) <= 0.8 * len(rows) else held_out).extend(group)
    return training, held_out


@cache
def tu(name):
    """A TU set, with one-hot node labels, and ``truth`` per edge where the set has it."""
    with zipfile.ZipFile(path(f"tu/{name}.zip")) as archive:

        def column(part):
            member = f"{name}/{name}_{part}.txt"
            if member not in archive.namelist():
                return None
            return torch.from_numpy(np.loadtxt(archive.open(member), np.int64, delimiter=","))

        edges, owner = column("A").T - 1, column("graph_indicator") - 1
        kinds, labels, truth = column("node_labels"), column("graph_labels"), column("edge_gt")
    kinds = torch.zeros_like(owner) if kinds is None else kinds - kinds.min()
    x = torch.nn.functional.one_hot(kinds).float()
    return split_graphs(x, edges, owner, labels.unique(return_inverse=True)[1], truth)


def split_graphs(x, edges, owner, labels, truth=None):
    sizes = owner.bincount()
    starts, edge_owner = sizes.cumsum(0) - sizes, owner[edges[0]]
    groups = edge_owner.argsort(stable=True).split(
        edge_owner.bincount(minlength=len(sizes)).tolist()
    )
    graphs = []
    for start, rows, own, label in zip(starts, x.split(sizes.tolist()), groups, labels):
        graphs.append(Data(x=rows.clone(), edge_index=edges[:, own] - start, y=label[None]))
        if truth is not None:
            graphs[-1].edge_truth = truth[own].bool()
    return graphs


def classification(name):
    """Graphs with a class in ``y``."""
    if name == "Mutagenicity":
        return tu(name)
    return [Data(x=g.x, edge_index=g.edge_index, y=g.y[0].long()) for g in molecules(name.lower())]


def cora():
    data = arrays("planetoid/cora.npz")
    return Data(
        x=data["x"].float(),
        edge_index=data["edge_index"].long(),
        y=data["y"].long(),
        train_mask=data["train_mask"],
        val_mask=data["val_mask"],
        test_mask=data["test_mask"],
    )


@cache
def ppi():
    """The 24 tissue graphs: 20 to train on, 2 to validate and 2 to test."""
    data = arrays("ppi/ppi_rebuilt.npz")
    owner = data["graph_id"].long() - data["graph_id"].min()
    graphs = split_graphs(data["x"].float(), data["edge_index"].long(), owner, owner.unique())
    for graph, labels in zip(graphs, data["y"].float().split(owner.bincount().tolist())):
        graph.y = labels
    return graphs


def acm():
    data, graph = arrays("hetero/acm.npz"), HeteroData()
    graph["paper"].x, graph["paper"].y = data["paper_x"].float(), data["paper_y"].long()
    for kind in ("author", "subject"):
        index = data[f"paper_{kind}"].long()
        # These nodes have no features, so they take the mean of their papers'.
        graph[kind].x = torch.zeros(int(data[f"num_{kind}"]), graph["paper"].x.shape[1])
        graph[kind].x.index_add_(0, index[1], graph["paper"].x[index[0]])
        graph[kind].x /= index[1].bincount(minlength=len(graph[kind].x)).clamp(min=1)[:, None]
        graph["paper", f"to_{kind}", kind].edge_index = index
        graph[kind, f"from_{kind}", "paper"].edge_index = index.flip(0)
    return graph


def acm_as_one_type():
    """Papers come first, then authors. An author's class is the commonest among their papers."""
    graph = acm()
    author, paper = graph["author", "from_author", "paper"].edge_index
    votes = torch.zeros(graph["author"].num_nodes, 3)
    votes.index_add_(0, author, torch.eye(3)[graph["paper"].y[paper]])
    labels = {"paper": graph["paper"].y, "author": votes.argmax(1)}
    graph = graph.to_homogeneous(node_attrs=["x"], add_edge_type=False)
    # Rows sum to 1 over 1,902 words, which is too faint for the layers' initial scale.
    return Data(x=torch.nn.functional.normalize(graph.x), edge_index=graph.edge_index), labels


def split(graphs, seed=0):
    """Four fifths to train on, a tenth to tune on, and a tenth to report on."""
    order = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(seed)).tolist()
    held = max(len(graphs) // 10, 200)
    parts = order[2 * held :], order[held : 2 * held], order[:held]
    return [[graphs[i] for i in part] for part in parts]
