"""Peak memory on large inputs. Each job gets a process of its own."""

import multiprocessing
import resource

import torch
from torch_geometric.data import Data

from benchmarks import data, models
from benchmarks.record import markdown, timed
from captum_graph import attr


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB.


def hiv():
    """The whole process counts: the libraries, the molecules, the fit and all the scores."""
    model, graphs = models.graph_classifier("BACE", "GIN")[0], data.molecules("hiv")
    before, tage = peak_gib(), attr.TAGE(model.encoder).fit(graphs)
    scores, seconds = timed(tage.attribute, graphs, head=model.head, task="multiclass")
    return {"examples": len(scores), "before": before, "peak": peak_gib(), "seconds": seconds}


def million_nodes():
    """The peak before is that of the model's own forward pass."""
    torch.manual_seed(0)
    pairs = torch.randint(10**6, (2, 5 * 10**6))
    graph = Data(x=torch.randn(10**6, 32), edge_index=torch.cat([pairs, pairs.flip(0)], dim=1))
    model = models.NodeEncoder("GCN", [32, 32, 8]).eval()
    with torch.no_grad():
        model(graph.x, graph.edge_index)
    before, explainer = peak_gib(), attr.GNNExplainer(model, task="multiclass")
    scores, seconds = timed(explainer.attribute, graph, index=torch.randperm(10**6)[:1000])
    return {"examples": len(scores), "before": before, "peak": peak_gib(), "seconds": seconds}


JOBS = {"TAGE on HIV": hiv, "GNNExplainer on 1M nodes and 10M edges": million_nodes}


def apart(job):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(job)


def run(record):
    for name, job in JOBS.items():
        record.measure([name], apart, job)


def report(rows):
    lines = [
        [
            *key,
            f"{row['examples']:,.0f}",
            *(f"{row[v]:.2f}" for v in ("before", "peak")),
            f"{row['seconds']:.0f}",
        ]
        for key, row in rows.items()
    ]
    return markdown(["Job", "Examples", "Peak before (GiB)", "Peak (GiB)", "Seconds"], lines)
