"""The TAGE paper's timing table: every node of PPI, for one task and for 121, fitting included.

Fits are timed in full. Explaining is timed on a sample of nodes, and scaled to all 56,944.
"""

from functools import cache, partial

import torch

from benchmarks import data, encoders, models, peers
from benchmarks.record import markdown, timed
from captum_graph import attr

TASKS, OUR_SAMPLE = 121, 96


@cache
def sample(count):
    """``(graph, node)`` at even quantiles of the size of the neighbourhood, over all 24 graphs."""
    sizes = []
    for graph in data.ppi():
        source, target = graph.edge_index
        degrees = target.bincount(minlength=graph.num_nodes)
        sizes.append(degrees.index_add(0, target, degrees[source]))
    pairs = [(graph, node) for graph in data.ppi() for node in range(graph.num_nodes)]
    order = torch.cat(sizes).argsort(stable=True)
    return [pairs[order[(2 * i + 1) * len(order) // (2 * count)]] for i in range(count)]


def nodes():
    return sum(graph.num_nodes for graph in data.ppi())


def model(outputs):
    """The heads' weights do not affect time."""
    return encoders.NodeModel(
        encoders.pretrained("PPI"), models.head(encoders.WIDTH, outputs)
    ).eval()


def ours(method):
    """Timed on one graph, and scaled by the edges in reach. Results are dropped as they come."""
    explainer = getattr(attr, method)(encoders.pretrained("PPI"), level="node")
    fit = timed(explainer.fit, data.ppi()[:20])[1]
    edges = [peers.crop(graph, node, 2)[0][1].shape[1] for graph, node in sample(256)]
    graph, row = data.ppi()[22], {"fit": fit}
    index = torch.randperm(graph.num_nodes, generator=torch.manual_seed(0))[:OUR_SAMPLE]
    own = sum(peers.crop(graph, node, 2)[0][1].shape[1] for node in index)
    scale = nodes() * sum(edges) / len(edges) / own
    for name, outputs, per_call in (("one", 1, OUR_SAMPLE), ("all", TASKS, 32)):
        explain = partial(
            explainer.attribute,
            graph,
            "all" if outputs > 1 else 0,
            head=model(outputs).head,
            task="multilabel",
        )
        row[name] = fit + scale * sum(
            timed(explain, index=part)[1] for part in index.split(per_call)
        )
    return row


def peer(method, cropped):
    """Each task needs an explainer, or a run, of its own."""
    net, fit, count = model(1), 0, 8 if cropped else 2

    def example(graph, node):
        return peers.crop(graph, node, 2)[0] if cropped else (graph.x, graph.edge_index, node)

    explain = peers.gnn_explainer_on_node(net, "binary")
    if method == "PGExplainer":
        examples, count = [example(*pair) for pair in sample(32)], 32
        explain, seconds = timed(peers.fit_pg_explainer, net, examples, "node", "binary", epochs=1)
        fit = seconds * 30 * 2  # The quality suite's budget: 30 epochs on 64 nodes.
    seconds = timed(lambda: [explain(*example(*pair)) for pair in sample(count)])[1]
    one = fit + seconds * nodes() / count
    return {"fit": fit, "one": one, "all": TASKS * one}


JOBS = {
    "TAGE": partial(ours, "TAGE"),
    "LinearTAGE": partial(ours, "LinearTAGE"),
    **{
        f"PyG {method} {label}": partial(peer, method, cropped)
        for method in ("GNNExplainer", "PGExplainer")
        for label, cropped in (("as documented", False), ("on k_hop_subgraph", True))
    },
}


def run(record):
    for name, job in JOBS.items():
        record.measure([name], job)


def report(rows):
    best = min((row["all"] for (name,), row in rows.items() if "TAGE" in name), default=torch.nan)
    lines = [
        [name, *(f"{row[v]:,.0f}" for v in ("fit", "one", "all")), f"{row['all'] / best:,.1f}x"]
        for (name,), row in rows.items()
    ]
    return markdown(
        ["Estimated seconds", "One fit", "1 task", "121 tasks", "Beside our faster"], lines
    )
