"""Fidelity at 10% of edges, on held-out examples, with every method's defaults."""

from collections import defaultdict
from itertools import product
from statistics import mean

import torch

from benchmarks import models, peers
from benchmarks.record import markdown, timed
from captum_graph import attr
from captum_graph.metrics import fidelity

EXAMPLES = 200
PPI_EXAMPLES = 24
"""Per model. A PPI node has thousands of edges in reach, and the 12 models still give 288."""

GRAPH_SETS, NODE_SETS = ("Mutagenicity", "BACE", "BBBP"), ("Cora", "PPI")
PEERS = ("PyG GNNExplainer", "PyG PGExplainer")
METHODS = ("Random", *PEERS, *(name for name in attr.__all__ if name != "PoolingAttention"))


def our_scores(method, model, task, training, inputs, seed, level="graph", settings=(), **where):
    kind = getattr(attr, method)
    options = {"seed": seed} if "seed" in kind.__init__.__code__.co_varnames else {}
    options |= dict(settings)
    if "TAGE" in method:
        explainer = kind(model.encoder, level=level, **options).fit(training)
        return explainer.attribute(inputs, head=model.head, task=task, **where)
    if hasattr(kind, "fit"):
        return (
            kind(model, task=task, level=level, **options).fit(training).attribute(inputs, **where)
        )
    where |= {"n_samples": 200} if method == "ShapleyValues" else {}
    return kind(model, task=task, **options).attribute(inputs, **where)


def graph_scores(method, model, training, graphs, seed):
    if method == "Random":
        return [torch.rand(graph.num_edges) for graph in graphs]
    if method == "PyG GNNExplainer":
        return peers.gnn_explainer_on_graphs(model, graphs)
    if method == "PyG PGExplainer":
        explain = peers.fit_pg_explainer(model, [(g.x, g.edge_index, None) for g in training[:128]])
        return [explain(graph.x, graph.edge_index, None) for graph in graphs]
    return our_scores(method, model, "multiclass", training, graphs, seed)


def node_scores(method, model, task, training, graph, nodes, seed):
    if method == "Random":
        return torch.rand(len(nodes), graph.num_edges)
    if method == "PyG GNNExplainer":
        return peers.on_crops(peers.gnn_explainer_on_node(model, task), graph, nodes, 2)
    if method == "PyG PGExplainer":
        chosen = torch.randperm(training[0].num_nodes)[:64]
        examples = [peers.crop(training[0], node, 2)[0] for node in chosen]
        return peers.on_crops(
            peers.fit_pg_explainer(model, examples, "node", task), graph, nodes, 2
        )
    return our_scores(method, model, task, training, graph, seed, "node", index=nodes)


def summary(result, seconds):
    return {"plus": result.plus.mean(), "minus": result.minus.mean(), "seconds": seconds}


def on_graphs(dataset, kind, seed, method):
    model, training, _, held_out = models.graph_classifier(dataset, kind, seed)
    graphs = both_classes(held_out)
    torch.manual_seed(seed)
    scores, seconds = timed(graph_scores, method, model, training, graphs, seed)
    return summary(fidelity(model, graphs, scores, task="multiclass"), seconds)


def both_classes(graphs):
    """The first examples, which come in random order and so hold both classes."""
    chosen = graphs[:EXAMPLES]
    assert len({int(graph.y) for graph in chosen}) == 2
    return chosen


def on_nodes(dataset, kind, seed, method):
    model, training, graph = models.node_classifier(dataset, kind, seed)
    task = "multiclass" if dataset == "Cora" else "binary"
    torch.manual_seed(seed)
    nodes = torch.randperm(graph.num_nodes)
    nodes = nodes[graph.test_mask[nodes]][:EXAMPLES] if dataset == "Cora" else nodes[:PPI_EXAMPLES]
    scores, seconds = timed(node_scores, method, model, task, training, graph, nodes, seed)
    return summary(fidelity(model, graph, scores, task=task, index=nodes), seconds)


def run(record):
    for datasets, measure in ((GRAPH_SETS, on_graphs), (NODE_SETS, on_nodes)):
        for seed, dataset, kind, method in product(range(3), datasets, models.KINDS, METHODS):
            key = (dataset, kind, seed, method)
            if (dataset, method) == ("PPI", "SubgraphX"):  # Its search takes seconds per node.
                continue
            record.measure(key, measure, *key)


def report(rows):
    cells = defaultdict(list)
    for (dataset, kind, seed, method), row in rows.items():
        cells[method].append({"set": dataset, "kind": kind, "seed": seed, **row})

    def average(method, value, datasets):
        own = [c[value] for c in cells[method] if c["set"] in datasets]
        return mean(own) if own else None

    def cell(method, datasets):
        plus, minus = (average(method, value, datasets) for value in ("plus", "minus"))
        return "not run" if plus is None else f"{plus:.3f} / {minus:.3f}"

    def beats_random(method, datasets):
        own = [c for c in cells[method] if c["set"] in datasets]
        wins = (c["plus"] > rows[c["set"], c["kind"], c["seed"], "Random"]["plus"] for c in own)
        return f"{sum(wins)} of {len(own)}"

    def table(datasets, groups):
        methods = [m for m in METHODS if any(c["set"] in datasets for c in cells[m])]
        lines = [
            [
                method,
                *(cell(method, group) for group in groups.values()),
                "" if method == "Random" else beats_random(method, datasets),
            ]
            for method in sorted(
                methods,
                key=lambda m: -average(m, "plus", datasets if datasets is GRAPH_SETS else ["Cora"]),
            )
        ]
        return markdown(["Fidelity+ / fidelity-", *groups, "Models above random"], lines)

    return "\n".join(
        [
            table(GRAPH_SETS, {name: [name] for name in GRAPH_SETS} | {"Mean": GRAPH_SETS}),
            table(NODE_SETS, {name: [name] for name in NODE_SETS}),
        ]
    )
