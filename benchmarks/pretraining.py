"""A linear probe on each pretrained encoder, beside the same encoder untrained."""

from collections import defaultdict
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks import data, encoders
from benchmarks.record import markdown
from captum_graph.nn import embed

MOLECULES = ("bace", "hiv", "bbbp", "sider")
PROBES = {
    **{("Context prediction", "ZINC", name): 1 for name in MOLECULES},
    ("GRACE", "Cora", "Cora"): 3,
    ("GRACE", "PPI", "PPI"): 1,
    ("Autoencoder", "ACM", "ACM"): 1,
}
"""By method, pretraining set and probed set: the number of seeds."""


def splits(encoder, name):
    """Embeddings and labels to train on, to choose the penalty on, and to report on."""
    if name in MOLECULES:
        training, test = data.by_scaffold(name)
        parts = training[: len(training) * 4 // 5], training[len(training) * 4 // 5 :], test
    elif name == "PPI":
        parts = data.ppi()[:4], data.ppi()[20:22], data.ppi()[22:]
    else:
        graph, masks = data.cora(), data.arrays("planetoid/cora.npz")
        labels = graph.y
        if name == "ACM":
            (graph, labels), masks = data.acm_as_one_type(), data.arrays("hetero/acm.npz")
            labels = labels["paper"]
        z = F.normalize(embed(encoder, graph))[: len(labels)]
        chosen = [
            next(v for k, v in masks.items() if part in k) for part in ("train", "val", "test")
        ]
        return [(z[mask], labels[mask]) for mask in chosen]
    rows = [embed(encoder, part) for part in parts]
    rows = [(z - rows[0].mean(0)) / (rows[0].std(0) + 1e-6) for z in rows]
    return [(z, torch.cat([graph.y for graph in part])[:, :27]) for z, part in zip(rows, parts)]


def score(penalty, training, shown):
    """Accuracy for classes, and else the mean ROC-AUC of the labels."""
    (x, y), (other_x, other_y) = ([part.numpy() for part in pair] for pair in (training, shown))
    model = LogisticRegression(C=penalty, max_iter=300)
    if y.ndim == 1:
        return model.fit(x, y).score(other_x, other_y)
    return np.mean(
        [
            roc_auc_score(truth, model.fit(x, own).decision_function(other_x))
            for own, truth in zip(y.T, other_y.T)
            if 0 < own.mean() < 1 and 0 < truth.mean() < 1
        ]
    )


def probe(encoder, name):
    training, validation, test = splits(encoder, name)
    penalties = (0.1, 1, 10) if training[1].dim() == 1 else (0.001, 0.01, 0.1)
    return score(max(penalties, key=lambda c: score(c, training, validation)), training, test)


def measure(source, name, seed):
    return {
        "pretrained": probe(encoders.pretrained(source, seed), name),
        "untrained": probe(encoders.untrained(source, seed), name),
    }


def run(record):
    for key, seeds in PROBES.items():
        for seed in range(seeds):
            record.measure((*key, seed), measure, *key[1:], seed)


def report(rows):
    seeds = defaultdict(list)
    for (method, _, name, _), row in rows.items():
        seeds[method, name.upper() if name in MOLECULES else name].append(row)
    lines = [
        [
            *key,
            len(own),
            *(f"{mean(row[v] for row in own):.3f}" for v in ("untrained", "pretrained")),
        ]
        for key, own in seeds.items()
    ]
    return markdown(["Pretraining", "Probed on", "Seeds", "Untrained", "Pretrained"], lines)
