"""PyG's and DGL's explainers, with the settings that their documentation gives."""

from inspect import signature

import torch
from torch_geometric import explain
from torch_geometric.utils import k_hop_subgraph

MODES = {
    "multiclass": "multiclass_classification",
    "binary": "binary_classification",
    "regression": "regression",
}


def pyg_explainer(model, algorithm, level, task="multiclass", kind="model"):
    config = {"mode": MODES[task], "task_level": level, "return_type": "raw"}
    return explain.Explainer(model, algorithm, kind, config, edge_mask_type="object")


def predicted(outputs, task):
    return outputs.argmax(-1) if task == "multiclass" else (outputs > 0).long().view(-1)


def gnn_explainer_on_graphs(model, graphs, steps=100):
    explainer = pyg_explainer(model, explain.GNNExplainer(epochs=steps), "graph")
    bonds = "edge_attr" in signature(model.forward).parameters
    return [
        explainer(g.x, g.edge_index, **({"edge_attr": g.edge_attr} if bonds else {})).edge_mask
        for g in graphs
    ]


def fit_pg_explainer(model, examples, level="graph", task="multiclass", epochs=30):
    """``examples`` are ``(x, edge_index, index)``. Returns a function of the same three."""
    algorithm = explain.PGExplainer(epochs=epochs, lr=0.003)
    explainer = pyg_explainer(model, algorithm, level, task, "phenomenon")

    @torch.no_grad()
    def target(x, edge_index):
        return predicted(model(x, edge_index), task)

    targets = [target(x, edge_index) for x, edge_index, _ in examples]
    for epoch in range(epochs):
        for (x, edge_index, index), own in zip(examples, targets):
            algorithm.train(epoch, model, x, edge_index, target=own, index=index)
    # Explaining needs a target, but does not use it.
    return lambda x, edge_index, index: (
        explainer(x, edge_index, target=targets[0], index=index).edge_mask
    )


def crop(graph, node, hops):
    """The example on its ``k_hop_subgraph``, and which edges that has."""
    nodes, edge_index, position, kept = k_hop_subgraph(
        int(node), hops, graph.edge_index, relabel_nodes=True, num_nodes=graph.num_nodes
    )
    return (graph.x[nodes], edge_index, int(position)), kept


def on_crops(explain_one, graph, nodes, hops):
    scores = torch.zeros(len(nodes), graph.num_edges)
    for row, node in zip(scores, nodes):
        example, kept = crop(graph, node, hops)
        row[kept] = explain_one(*example)
    return scores


def gnn_explainer_on_node(model, task="multiclass", steps=100):
    explainer = pyg_explainer(model, explain.GNNExplainer(epochs=steps), "node", task)
    return lambda x, edge_index, index: explainer(x, edge_index, index=index).edge_mask
