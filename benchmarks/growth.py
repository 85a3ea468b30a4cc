"""What ten times the work costs, in time and in memory."""

from functools import partial

import torch
from torch_geometric.data import Data

from benchmarks import data, models
from benchmarks.record import best_of, markdown, peak_growth
from captum_graph import attr

METHODS = {
    "Saliency": lambda model: attr.Saliency(model).attribute,
    "GNNExplainer": lambda model: attr.GNNExplainer(model, task="multiclass", steps=20).attribute,
    "Occlusion": lambda model: attr.Occlusion(model).attribute,
}


def graphs(explain, times):
    """The same graphs several times over, so that the mix of sizes stays the same."""
    model, dataset = models.graph_classifier("Mutagenicity", "GCN")[0], data.tu("Mutagenicity")
    return lambda: explain(model)(dataset[:2000] * times)


def targets(explain, times):
    model, _, graph = models.node_classifier("Cora", "GCN")
    return lambda: explain(model)(graph, index=torch.arange(2700).repeat(times))


def edges(explain, times):
    torch.manual_seed(0)
    pairs = torch.randint(4000 * times, (2, 10_000 * times))
    graph = Data(x=torch.randn(4000 * times, 14), edge_index=torch.cat([pairs, pairs.flip(0)], 1))
    return lambda: explain(models.graph_classifier("Mutagenicity", "GCN")[0])(graph)


SIZES = {"2,000 graphs": graphs, "2,700 targets": targets, "20,000 edges in one graph": edges}


def measure(job):
    row = {}
    for times in (1, 10):
        row[f"seconds {times}"], row[f"MiB {times}"] = peak_growth(best_of, 3, job(times))
    return row


def run(record):
    for size, job in SIZES.items():
        for method, explain in METHODS.items():
            record.measure((method, size), measure, partial(job, explain))


def report(rows):
    lines = [
        [
            *key,
            f"{row['seconds 1']:.2f}",
            f"{row['seconds 10'] / row['seconds 1']:.1f}x",
            *(f"{row[f'MiB {times}']:.0f}" for times in (1, 10)),
        ]
        for key, row in rows.items()
    ]
    header = ["Method", "Input", "Seconds", "At ten times", "Peak (MiB)", "At ten times"]
    return markdown(header, lines)
