"""Our time per example beside a peer's, in one process, with all set-up included.

Peers work one example at a time, so they are timed on a sample and ours on the whole job.
"""

from functools import cache, partial
from unittest.mock import patch

import dgl
import numpy as np
import torch

from benchmarks import data, encoders, models, peers, twins
from benchmarks.record import best_of, markdown, timed
from captum_graph import attr

PEER_SAMPLE = 16


def per_example(count, function, *args, repeats=2, **kwargs):
    return best_of(repeats, function, *args, **kwargs) / count


def gnn_explainer(model, task, inputs, **where):
    return attr.GNNExplainer(model, task=task, steps=100).attribute(inputs, **where)


def molecules(kind):
    model, graphs = models.graph_classifier("BACE", kind)[0], data.classification("BACE")[:512]
    sample = graphs[:: 512 // PEER_SAMPLE]
    times = {
        "ours": per_example(512, gnn_explainer, model, "multiclass", graphs, repeats=4),
        "PyG": per_example(len(sample), peers.gnn_explainer_on_graphs, model, sample, repeats=4),
    }
    if kind == "GCN":
        twin, others = dgl_molecules(512)
        times["ours on DGL"] = per_example(
            512, gnn_explainer, twin, "multiclass", others, repeats=4
        )
    return times


def pretrained_molecules():
    model = encoders.MoleculeModel(encoders.PublicGCN(), models.head(300, 2)).eval()
    graphs = data.labelled(data.table("moleculenet/bace.csv.gz")[:512], "codes")
    sample = graphs[::64]
    ours = partial(per_example, 512, gnn_explainer, model, "multiclass", graphs, repeats=1)
    row = {"ours": ours()}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # Elsewhere, it is not used.
        with torch.backends.mkldnn.flags(enabled=False):
            row["ours without oneDNN"] = ours()
    row["PyG"] = per_example(len(sample), peers.gnn_explainer_on_graphs, model, sample, repeats=1)
    return row


@cache
def node_job(name):
    """A trained 2-layer GCN, its graph, and the nodes to explain."""
    torch.manual_seed(0)
    if name == "Cora":
        graph, training, widths, count = data.cora(), [data.cora()], [1433, 16, 7], 256
    else:
        graph, training, widths, count = data.ppi()[-1], data.ppi()[:20], [50, 256, 121], 64
    train = partial(models.fit_nodes, graphs=training, steps=100)
    model = models.trained(f"{name}-plain-GCN", models.NodeEncoder("GCN", widths), train)
    return model, graph, torch.randperm(graph.num_nodes, generator=torch.manual_seed(1))[:count]


def nodes(name):
    model, graph, index = node_job(name)
    twin, looped = twins.NodeEncoder(model), twins.graph_of(graph)
    # Neighbourhoods differ a lot in size, so the sample takes even quantiles of it.
    sizes = torch.tensor([peers.crop(graph, node, 2)[0][1].shape[1] for node in index])
    sample = index[sizes.argsort()][len(index) // 16 :: len(index) // 8].tolist()
    explain = peers.gnn_explainer_on_node(model)
    on_dgl = dgl.nn.GNNExplainer(twin, 2, num_epochs=100, log=False)

    def each(function, chosen):
        return per_example(len(chosen), lambda: [function(node) for node in chosen], repeats=1)

    return {
        "ours": per_example(len(index), gnn_explainer, model, "multiclass", graph, index=index),
        "ours on DGL": per_example(
            len(index), gnn_explainer, twin, "multiclass", looped, index=index
        ),
        "PyG": each(lambda node: explain(graph.x, graph.edge_index, node), sample[:1]),
        "PyG on k_hop_subgraph": each(lambda node: explain(*peers.crop(graph, node, 2)[0]), sample),
        "DGL": each(lambda node: on_dgl.explain_node(node, looped, graph.x), sample),
    }


def every_task():
    """LinearTAGE on 512 ToxCast molecules and a GIN of width 300. Weights do not affect time."""
    graphs = data.molecules("toxcast")[:512]
    model = models.GraphModel("GIN", graphs[0].num_features, 617, width=300, depth=5)
    explainer = attr.LinearTAGE(model.encoder, steps=8).fit(graphs)
    explain = partial(explainer.attribute, graphs, head=model.head, task="multilabel")
    return {
        "ours": per_example(512, explain, target="all", repeats=3),
        "ours for one task": per_example(512, explain, target=0, repeats=3),
    }


def pg_explainer_fit():
    """Per example seen: ours in a default fit, and PyG's in 4 epochs of 128."""
    model, graphs, *_ = models.graph_classifier("BACE", "GCN")
    seen = []

    class Counting(attr.PGExplainer):
        def _train(self, network, course, viewer):
            sizes = [sum(view.chunk.size for view in batch) for batch in course.batches]
            seen.append(course.steps * sum(sizes) / len(sizes))
            super()._train(network, course, viewer)

    seconds = timed(Counting(model, task="multiclass").fit, graphs)[1]
    examples = [(graph.x, graph.edge_index, None) for graph in graphs[:128]]
    peer = per_example(512, peers.fit_pg_explainer, model, examples, epochs=4)
    return {"ours": seconds / seen[0], "PyG": peer}


def dgl_molecules(count):
    model = twins.Model(models.graph_classifier("BACE", "GCN")[0])
    return model, [twins.graph_of(graph) for graph in data.classification("BACE")[:count]]


def subgraph_x():
    """Equal roll-outs, children, samples and subgraph size, on one DGL model."""
    model, graphs = dgl_molecules(64)
    peer = dgl.nn.SubgraphX(model, 3, num_child=8, num_rollouts=4, node_min=4, shapley_steps=3)
    # DGL's takes int() of a one-element array, which current NumPy refuses.
    with patch("numpy.where", np.flatnonzero):
        theirs = per_example(
            2, lambda: [peer.explain_graph(g, g.ndata["feat"], 1) for g in graphs[::32]], repeats=1
        )
    ours = attr.SubgraphX(
        model, task="multiclass", rollouts=4, children=8, n_samples=3, max_nodes=4
    )
    return {"ours": per_example(64, ours.attribute, graphs, 1, repeats=1), "DGL": theirs}


JOBS = {
    **{("GNNExplainer", "512 molecules", kind): partial(molecules, kind) for kind in models.KINDS},
    ("GNNExplainer", "512 molecules", "Pretrained GCN 5 x 300"): pretrained_molecules,
    ("GNNExplainer", "256 Cora nodes", "GCN"): partial(nodes, "Cora"),
    ("GNNExplainer", "64 PPI nodes", "GCN"): partial(nodes, "PPI"),
    ("LinearTAGE, 617 tasks", "512 molecules", "GIN 5 x 300"): every_task,
    ("PGExplainer.fit", "BACE", "GCN"): pg_explainer_fit,
    ("SubgraphX", "64 molecules", "GCN on DGL"): subgraph_x,
}


def run(record):
    for key, job in JOBS.items():
        record.measure(key, job)


def report(rows):
    lines = [
        [
            *key,
            f"{row['ours'] * 1e3:.3g}",
            peer,
            f"{seconds * 1e3:.4g}",
            f"{seconds / row['ours']:.3g}x",
        ]
        for key, row in rows.items()
        for peer, seconds in row.items()
        if peer != "ours"
    ]
    return markdown(["Method", "Input", "Model", "Ours (ms)", "Beside", "Its (ms)", "Ratio"], lines)
