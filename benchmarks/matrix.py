"""Every method, fit and metric, on both backends and seven kinds of input, with peak memory.

One small graph or node is timed from its third call. All else includes making the explainer, its
self-checks, and the batching.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from benchmarks import batched_peers, data, models, twins
from benchmarks.record import best_time, markdown, peak_growth
from captum_graph import attr, metrics

TASK = {"task": "multiclass"}
SCENES = (
    "1 molecule",
    "512 molecules",
    "128 Cora nodes",
    "8 DD graphs",
    "118 DD graphs",
    "1 Cora node",
    "1 of 170,000 nodes",
)
METHODS = attr.__all__
LEARNED = [name for name in METHODS if hasattr(getattr(attr, name), "fit")]
METRICS = (
    "fidelity",
    "fidelity_curve",
    "robust_fidelity",
    "node_removal_fidelity",
    "stability",
    "ground_truth",
)
PLAIN = "The model alone"
VARIANTS = {
    "GNNExplainer, message masks": ({"masking": "message"}, {}),
    "GNNExplainer, node masks": ({}, {"wrt": "nodes"}),
}
"""Keywords for the constructor, and for the call."""
JOBS = (PLAIN, *METHODS, *VARIANTS, *(f"{name}.fit" for name in LEARNED), *METRICS)
SHORT = [*(name for name in METHODS if getattr(attr, name).single_pass), "fidelity"]
COALITIONS, FIT_STEPS = 200, 200


@dataclass
class Scene:
    model: Any
    inputs: Any
    index: Any = None

    @property
    def level(self):
        return "graph" if self.index is None else "node"


@cache
def scene(name, backend):
    if backend == "DGL":
        on, convert = scene(name, "PyG"), partial(twins.graph_of, loops=False)
        inputs = (
            list(map(convert, on.inputs)) if isinstance(on.inputs, list) else convert(on.inputs)
        )
        return Scene(twins.Model(on.model, adds_loops=True).eval(), inputs, on.index)
    torch.manual_seed(0)
    if "Cora" in name:
        model, _, graph = models.node_classifier("Cora", "GCN")
        return Scene(model, graph, torch.randperm(graph.num_nodes)[: int(name.split()[0])])
    if "170,000" in name:  # As large as ogbn-arxiv.
        edges = to_undirected(torch.randint(170_000, (2, 1_100_000)))
        graph = Data(x=torch.randn(170_000, 128), edge_index=edges)
        return Scene(models.NodeModel("GCN", 128, 64, 40).eval(), graph, torch.tensor([0]))
    if "DD" in name:  # Weights do not affect time.
        graphs = data.tu("DD")[:: 10 if "118" in name else 150]
        return Scene(models.GraphModel("GCN", graphs[0].num_features).eval(), graphs)
    model, graphs, *_ = models.graph_classifier("Mutagenicity", "GCN")
    return Scene(model, graphs[:512] if "512" in name else graphs[1])


def fitted(method, on, steps):
    kind = getattr(attr, method)
    if "TAGE" in method:
        return kind(on.model.encoder, level=on.level, steps=steps).fit(on.inputs)
    return kind(on.model, level=on.level, steps=steps, **TASK).fit(on.inputs)


def ours(job, on, warm):
    """A function that does the job."""
    where = {"index": on.index}
    if job == PLAIN:
        graph = on.inputs
        given = (graph.x, graph.edge_index) if hasattr(graph, "x") else (graph, graph.ndata["feat"])
        return torch.no_grad()(partial(on.model, *given))
    if job.endswith(".fit"):
        return partial(fitted, job.removesuffix(".fit"), on, FIT_STEPS)
    if job == "stability":
        first = None if on.index is None else on.index[0]  # It takes one node at a time.
        explain = partial(attr.Saliency(on.model).attribute, target=1, index=first)
        return partial(metrics.stability, explain, on.inputs)
    if job in METRICS:
        scores = attr.Saliency(on.model).attribute(on.inputs, **where)
        if job == "ground_truth":
            many = isinstance(scores, list)
            truth = [s > s.mean() for s in scores] if many else torch.rand(scores.shape[-1]) < 0.1
            return partial(metrics.ground_truth, scores, truth)
        return partial(getattr(metrics, job), on.model, on.inputs, scores, **TASK, **where)
    if job in LEARNED:
        where |= {"head": on.model.head, **TASK} if "TAGE" in job else {}
        return partial(fitted(job, on, 4).attribute, on.inputs, **where)
    where |= {"n_samples": COALITIONS} if job == "ShapleyValues" else {}
    settings, call = VARIANTS.get(job, ({}, {}))
    make = partial(getattr(attr, job.partition(",")[0]), on.model, **TASK, **settings)
    make = cache(make) if warm else make
    return lambda: make().attribute(on.inputs, **where, **call)


def peer(job, on):
    """A function that does the job, and may return the share of it that it did; or ``None``."""
    model, run = deepcopy(on.model), None  # PyG's explainers leave state on a model.
    if job in ("Saliency", "InputXGradient", "GuidedBackprop", "IntegratedGradients"):
        run = batched_peers.captum(job, model)
    elif job == "GNNExplainer":
        run = batched_peers.gnn_explainer(model, sample=4)
    elif job == "Occlusion" and on.index is None:
        run = batched_peers.occlusion(model)
    elif job == "ShapleyValues":
        run = batched_peers.kernel_shap(model, COALITIONS)
        if on.index is not None:  # Timed on every eighth node.
            return lambda: run(on.inputs, on.index[::8]) or 1 / 8
    elif job == "fidelity":
        run = batched_peers.fidelity(model)
    elif job.startswith("PGExplainer") and on.index is None:
        fit, run = batched_peers.pg_explainer(model)
        graphs = batched_peers.examples(on.inputs, None)
        if job.endswith(".fit"):
            return partial(fit, graphs, FIT_STEPS, 32)
        fit(graphs[:1], 1, 1)
    return run and partial(run, on.inputs, on.index)


def with_sag_pool(on, backend):
    first = on.inputs[0] if isinstance(on.inputs, list) else on.inputs
    features = first.num_features if backend == "PyG" else first.ndata["feat"].shape[1]
    return Scene(
        import_module(f"captum_graph_{backend.lower()}").SAGPoolNet(features, 64, 2), on.inputs
    )


def measure(job, name):
    row = {}
    for backend in ("PyG", "DGL"):
        on = scene(name, backend)
        on = with_sag_pool(on, backend) if job == "PoolingAttention" else on
        share = 1
        if job == "SubgraphX" and isinstance(on.inputs, list):  # Timed on every eighth graph.
            on, share = Scene(on.model, on.inputs[::8]), 1 / 8
        warm = name.startswith("1 ")
        (_, seconds), growth = peak_growth(partial(best_time, warm=warm), ours(job, on, warm))
        row[backend] = seconds / share
        row["MiB"] = max(row.get("MiB", 0), growth)
    if run := peer(job, scene(name, "PyG")):
        row["peer"], row["peer MiB"] = peak_growth(peer_time, run)
    return row


def peer_time(run):
    share, seconds = best_time(run)
    return seconds / (share if isinstance(share, float) else 1)


def jobs_on(name):
    if name == "118 DD graphs":  # Eight are enough for the longer jobs.
        return SHORT
    if name in ("1 Cora node", "1 of 170,000 nodes"):
        return ["TAGE", "GNNExplainer", "IntegratedGradients", "Occlusion", "Saliency", "fidelity"]
    if name == "1 molecule":
        return [job for job in JOBS if not job.endswith(".fit")]
    return [
        job for job in JOBS if job != PLAIN and (job != "PoolingAttention" or "Cora" not in name)
    ]


def run(record):
    for name in SCENES:
        for job in jobs_on(name):
            record.measure((job, name), measure, job, name)


def report(rows):
    def milliseconds(seconds):
        return f"{1e3 * seconds:.1f}" if seconds < 0.1 else f"{1e3 * seconds:,.0f}"

    def line(job, row):
        cells = [job, milliseconds(row["PyG"]), milliseconds(row["DGL"]), f"{row['MiB']:.0f}"]
        if "peer" not in row:
            return [*cells, "", "", ""]
        ratio = f"{row['peer'] / row['PyG']:.3g}x"
        return [*cells, milliseconds(row["peer"]), f"{row['peer MiB']:.0f}", ratio]

    header = ["On PyG (ms)", "On DGL (ms)", "Peak (MiB)", "Peer (ms)", "Its peak", "Ratio"]
    return "\n".join(
        markdown(
            [name, *header], [line(job, rows[job, name]) for job in JOBS if (job, name) in rows]
        )
        for name in SCENES
    )
