"""The fastest correct way to do each job with PyG alone: on batches made by hand.

A target node's example is its 3-hop subgraph, the least on which a 2-layer GCN's output is right.
"""

import torch
from torch import nn
from torch_geometric import explain
from torch_geometric.data import Batch, Data
from torch_geometric.nn.pool.select.topk import topk

from benchmarks import peers

ROWS = {"cpu": 20_000, "cuda": 2_000_000}
"""Nodes and edges per batch, at which PyG was fastest on the CPU. The GPU's is not tuned."""


def examples(inputs, index):
    if index is None:
        return inputs if isinstance(inputs, list) else [inputs]
    crops = (peers.crop(inputs, node, 3)[0] for node in index)
    return [Data(x, edges, target_index=edges.new_tensor([at])) for x, edges, at in crops]


def batches(inputs, index):
    if index is None and not isinstance(inputs, list):
        yield inputs
        return
    pending, rows = [], 0
    for graph in examples(inputs, index):
        pending.append(graph)
        rows += graph.x.shape[0] + graph.edge_index.shape[1]
        if rows >= ROWS[graph.x.device.type]:
            yield Batch.from_data_list(pending)
            pending, rows = [], 0
    if pending:
        yield Batch.from_data_list(pending)


class PerExample(nn.Module):
    """A row per graph or target. ``summed`` adds up one class, so that Captum takes a batch."""

    def __init__(self, model, summed=False):
        super().__init__()
        self.model, self.summed = model, summed

    def forward(self, x, edge_index, graph):
        if "target_index" in graph:
            rows = self.model(x, edge_index)[graph.target_index]
        else:
            rows = self.model(x, edge_index, graph.batch)
        return rows[:, 1].sum().view(1, 1) if self.summed else rows


def owners(batch):
    return (
        torch.zeros_like(batch.edge_index[0])
        if batch.batch is None
        else batch.batch[batch.edge_index[0]]
    )


def captum(method, model):
    algorithm = explain.CaptumExplainer(method)
    explainer = peers.pyg_explainer(PerExample(model, True), algorithm, "graph", "regression")
    return lambda *given: [explainer(b.x, b.edge_index, graph=b) for b in batches(*given)]


def pairs(batch):
    """Each edge's number among its example's undirected edges."""
    low, high = batch.edge_index.sort(0).values
    pair = (low * batch.num_nodes + high).unique(return_inverse=True)[1]
    owner = owners(batch)
    first = pair.new_zeros(int(owner.max()) + 1).scatter_reduce(
        0, owner, pair, "amin", include_self=False
    )
    return pair - first[owner]


def occlusion(model):
    model = PerExample(model)

    @torch.no_grad()
    def run(*given):
        for batch in batches(*given):
            pair = pairs(batch)
            for turn in range(pair.max() + 2):
                model(batch.x, batch.edge_index[:, pair != turn], batch)

    return run


def kernel_shap(model, coalitions):
    """Real deletions for all of a batch's examples at once, then a regression for each."""
    model = PerExample(model)

    @torch.no_grad()
    def run(*given):
        for batch in batches(*given):
            pair = pairs(batch)
            design = torch.rand(coalitions, int(pair.max()) + 1, device=pair.device) < 0.5
            values = torch.stack(
                [model(batch.x, batch.edge_index[:, d[pair]], batch) for d in design]
            )
            players = pair.new_zeros(values.shape[1]).scatter_reduce(
                0, owners(batch), pair + 1, "amax"
            )
            for count, own in zip(players.tolist(), values[..., 1:2].unbind(1)):
                torch.linalg.lstsq(design[:, :count].float(), own)

    return run


def fidelity(model):
    model = PerExample(model)

    @torch.no_grad()
    def run(*given):
        for batch in batches(*given):
            scores = torch.rand(batch.num_edges, device=batch.x.device)
            best = torch.zeros_like(scores, dtype=torch.bool)
            best[topk(scores, 0.1, owners(batch))] = True
            for kept in (slice(None), best, ~best):
                model(batch.x, batch.edge_index[:, kept], batch).softmax(1)

    return run


def gnn_explainer(model, sample):
    """PyG merges the losses of a batch, so this runs one example at a time, on a sample."""
    explainer = peers.pyg_explainer(PerExample(model), explain.GNNExplainer(), "graph")

    def run(*given):
        graphs = examples(*given)
        chosen = graphs[:: max(len(graphs) // sample, 1)]
        for graph in chosen:
            explainer(graph.x, graph.edge_index, graph=graph)
        return len(chosen) / len(graphs)

    return run


def pg_explainer(model):
    """Returns ``(fit, attribute)``. Whole graphs only: PyG takes one target node per call."""
    algorithm = explain.PGExplainer(epochs=1)
    algorithm.to(next(model.parameters()).device)
    explainer = peers.pyg_explainer(PerExample(model), algorithm, "graph", kind="phenomenon")

    def arguments(batch):
        return {
            "graph": batch,
            "target": explainer.get_prediction(batch.x, batch.edge_index, graph=batch).argmax(1),
        }

    def fit(graphs, steps, batch_size):
        starts = range(0, len(graphs), batch_size)
        prepared = [Batch.from_data_list(graphs[i : i + batch_size]) for i in starts]
        prepared = [(batch, arguments(batch)) for batch in prepared]
        for step in range(steps):
            batch, named = prepared[step % len(prepared)]
            algorithm.train(0, explainer.model, batch.x, batch.edge_index, **named)

    @torch.no_grad()
    def attribute(*given):
        unused = torch.zeros(1, dtype=torch.long)
        return [explainer(b.x, b.edge_index, graph=b, target=unused) for b in batches(*given)]

    return fit, attribute
