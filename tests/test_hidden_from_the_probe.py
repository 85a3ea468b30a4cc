"""Models that behave otherwise on the user's graphs than on those that a self-check picks."""

import dgl
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import degree, scatter

from captum_graph import MaskedModel
from captum_graph.attr import GNNExplainer, IntegratedGradients, Occlusion, PGExplainer, Saliency
from captum_graph.errors import UnsupportedModelError
from helpers import FEATURES as D
from zoo import make_graph

pytestmark = pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")
FORTH, BACK = ("a", "to", "b"), ("b", "to", "a")
total = gnn.SimpleConv()


def crowded(values):
    """Zero unless a node has far more neighbours than any on the probe."""
    return (values - 7).relu()


def dense_edges(nodes):
    return torch.randint(nodes, (2, 16 * nodes))


def drops(output, edge_index):
    """By really deleting each edge."""
    edges = torch.arange(edge_index.shape[1])
    with torch.no_grad():
        return output(edge_index) - torch.stack([output(edge_index[:, edges != e]) for e in edges])


def two_types(edges):
    graph = HeteroData()
    graph["a"].x, graph["b"].x = torch.rand(2, 5, D)
    graph[FORTH].edge_index, graph[BACK].edge_index = torch.randint(5, (2, 2, edges))
    return graph


def assert_relations_are_occluded(model, graph, **where):
    scores = Occlusion(model, undirected=False).attribute(graph, 0, **where)
    for relation in (FORTH, BACK):

        def output(edge_index, relation=relation):
            result = model(graph.x_dict, graph.edge_index_dict | {relation: edge_index})
            return result["a"][1, 0] if where else result[0]

        expected = drops(output, graph[relation].edge_index)
        assert expected.any()
        assert_close(scores[relation], expected)


def test_an_output_that_saturates_on_the_probe():
    def model(x_dict, edge_index_dict):
        sums = [total((x_dict[key[0]], x_dict[key[2]]), e) for key, e in edge_index_dict.items()]
        return (torch.cat(sums).sum(0) / 10).tanh()

    assert_relations_are_occluded(model, two_types(8))


@pytest.mark.parametrize("level", ["graph", "node", "node with a global norm"])
def test_a_relation_behind_a_threshold(level):
    def model(x_dict, edge_index_dict):
        a, b = x_dict["a"], x_dict["b"]
        b = b + crowded(total((a, b), edge_index_dict[FORTH]))
        a = total((b, a), edge_index_dict[BACK])
        if level == "graph":
            return a.sum(0)
        return {"a": a if level == "node" else a / a.mean()}

    where = {} if level == "graph" else {"index": ("a", 1)}
    assert_relations_are_occluded(model, two_types(100), **where)


def test_a_relation_that_cannot_matter_still_scores_nothing():
    def model(x_dict, edge_index_dict):
        return total((x_dict["b"], x_dict["a"]), edge_index_dict[BACK]).sum(0)

    scores = GNNExplainer(model, task="multiclass", steps=2).attribute(two_types(20))
    assert scores[BACK].all() and not scores[FORTH].any()


@pytest.mark.parametrize("hidden", ["one hop", "two hops", "the other direction"])
def test_messages_behind_a_threshold(hidden):
    def model(x, edge_index):
        if hidden == "the other direction":
            return total(x, edge_index) + crowded(total(x, edge_index.flip(0)))
        for _ in range(1 if hidden == "one hop" else 2):
            x = x + crowded(total(x, edge_index)).tanh()
        return total(x, edge_index)

    graph = Data(x=torch.rand(40, D), edge_index=dense_edges(40))
    scores = Occlusion(model, undirected=False).attribute(graph, 0, index=3)
    assert_close(scores, drops(lambda edges: model(graph.x, edges)[3, 0], graph.edge_index))


@pytest.mark.parametrize("kind", ["vectors", "codes", "behind a threshold"])
def test_a_first_layer_that_reads_edge_features_alone(kind):
    chain = torch.tensor([[1, 2], [0, 1]])
    edge_index = torch.cat([chain, dense_edges(4) + torch.tensor([[3], [1]])], dim=1)
    table, codes = torch.rand(9, 2) / 2 + 0.5, torch.randint(9, (edge_index.shape[1],))
    graph = Data(x=torch.rand(7, 2), edge_index=edge_index)
    graph.edge_attr = codes if kind == "codes" else table[codes]

    def model(x, edge_index, edge_attr):
        rows = table[edge_attr] if kind == "codes" else edge_attr
        start = scatter(rows, edge_index[1], dim_size=len(x))
        return total(x + (crowded(start) if "threshold" in kind else start), edge_index)

    def output(kept):
        return model(graph.x, edge_index[:, kept[0]], graph.edge_attr[kept[0]])[0, 0]

    expected = drops(output, torch.arange(len(codes))[None])
    assert expected[2:].any()
    assert_close(Occlusion(model, undirected=False).attribute(graph, 0, index=0), expected)


def test_a_hop_behind_a_threshold_with_a_parameter_per_node():
    table = nn.Embedding(60, D)

    def model(x, edge_index):
        return total(table.weight + crowded(total(x, edge_index)), edge_index)

    graph = Data(x=torch.rand(60, D), edge_index=dense_edges(60))
    scores = Occlusion(model, undirected=False).attribute(graph, 0, index=3)
    assert_close(scores, drops(lambda edges: model(graph.x, edges)[3, 0], graph.edge_index))


def test_a_saturated_first_graph_vouches_for_no_mask():
    def model(x, edge_index):
        unfollowed = torch.tensor(edge_index.tolist(), dtype=torch.long)
        return (x + total(x, edge_index) + total(x, unfollowed)).mean(0).tanh()

    method = Saliency(model)
    graph = make_graph()
    method.attribute(Data(x=graph.x + 100, edge_index=graph.edge_index), 0)
    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        method.attribute(graph, 0)


def ring(nodes, hub=False):
    steps = torch.arange(nodes)
    pairs = torch.stack([steps, 0 * steps if hub else steps.roll(1)])[:, int(hub) :]
    x = torch.eye(D)[steps % D] * (3 if hub else 1)
    return Data(
        x=x, edge_index=torch.cat([pairs, pairs.flip(0)], 1), charge=torch.tensor([1.0 * hub])
    )


def alike_but_one():
    return [ring(nodes, hub=nodes == 24) for nodes in range(12, 25)]


def by_degree(graph):
    return graph.x / degree(graph.edge_index[1], graph.num_nodes).max()


@pytest.mark.parametrize(
    "kind", ["largest degree", "largest feature", "Cheb", "optional charge", "branch", "size"]
)
def test_one_graph_that_is_unlike_the_others(kind):
    cheb = gnn.ChebConv(D, D, 2, normalization=None)
    features = {
        "largest degree": by_degree,
        "largest feature": lambda g: g.x / g.x.max(),
        "Cheb": lambda g: cheb(g.x, g.edge_index),
        "optional charge": lambda g: g.x + (g.charge[g.batch, None] if "charge" in g else 0),
        "branch": lambda g: g.x * (2 if g.charge.any() else 1),
        "size": lambda g: g.x * (2 if g.num_nodes > 100 else 1),
    }[kind]

    def model(g):
        return gnn.global_add_pool(total(features(g), g.edge_index).tanh(), g.batch)

    dataset = alike_but_one()
    scores = Occlusion(model, undirected=False).attribute(dataset, 0)
    for graph, own in zip(dataset, scores):
        batch = Batch.from_data_list([graph])
        expected = drops(
            lambda e, g=batch: model(g.update({"edge_index": e}))[0, 0], graph.edge_index
        )
        assert_close(own, expected)


def test_an_optional_attribute_of_a_dgl_graph():
    def model(g):
        g.update_all(dgl.function.copy_u("feat", "m"), dgl.function.sum("m", "h"))
        return dgl.sum_nodes(g, "h") * (1 + getattr(g, "charge", 0.0))

    dataset = []
    for source in alike_but_one():
        dataset.append(graph := dgl.graph(tuple(source.edge_index)))
        graph.ndata["feat"], graph.charge = source.x, float(source.charge)
    for graph, own in zip(dataset, Saliency(model, undirected=False).attribute(dataset, 0)):
        assert_close(own, graph.ndata["feat"][graph.edges()[0], 0] * (1 + graph.charge))


def test_a_chunk_that_is_done_again_has_one_delta_per_graph():
    def model(g):
        return gnn.global_add_pool(total(g.x, g.edge_index), g.batch) * (1 + g.charge.any())

    dataset = alike_but_one()
    scores, delta = IntegratedGradients(model).attribute(dataset, 0, return_convergence_delta=True)
    expected = [model(Batch.from_data_list([graph]))[0, 0] for graph in dataset]
    assert_close([each.sum() for each in scores], expected)
    assert_close(delta, torch.zeros(len(dataset)))


@pytest.mark.filterwarnings("error::captum_graph.errors.SlowPathWarning")
def test_one_graph_that_differs_in_a_batch_is_outvoted():
    def model(g):
        sizes = g.ptr.diff()[:, None]
        tipped = (sizes == 18) & (g.num_graphs > 1)
        return gnn.global_add_pool(total(g.x, g.edge_index), g.batch) + tipped

    assert len(Saliency(model).attribute(alike_but_one(), 0)) == 13


class Switching(nn.Module):
    """Past some size, or by an option, it aggregates in a way that masks cannot follow."""

    def __init__(self):
        super().__init__()
        self.options = {"from": 24}
        self.layer = gnn.GraphConv(D, 64)

    def forward(self, x, edge_index, batch):
        sums = self.layer(x, edge_index).tanh()
        large = batch.bincount() >= self.options["from"]
        if large.any():
            unfollowed = torch.tensor(edge_index.tolist(), dtype=torch.long)
            sums = sums + total(sums, unfollowed) * large[batch, None]
        return gnn.global_add_pool(sums, batch)


def large_last():
    return [ring(12 + number % 11) for number in range(60)] + [ring(24, hub=True)]


@pytest.mark.parametrize("internal_batch_size", [None, 1, 16])
def test_edges_that_only_a_later_graph_hides_from_masks(internal_batch_size):
    model, dataset = Switching(), large_last()
    size = {"internal_batch_size": internal_batch_size}
    scores = Occlusion(model, undirected=False).attribute(dataset, 0, **size)
    for graph, own in zip(dataset[-2:], scores[-2:]):
        batch = torch.zeros(graph.num_nodes, dtype=torch.long)
        expected = drops(lambda e, x=graph.x, b=batch: model(x, e, b)[0, 0], graph.edge_index)
        assert_close(own, expected, atol=1e-4, rtol=1e-4)
    method = Saliency(model)
    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        method.attribute(dataset, 0, **size)
    assert len(method.attribute(dataset[:-1], 0, **size)) == 60


def test_an_option_that_hides_edges_from_masks_after_the_checks():
    model, graph = Switching(), ring(12)
    method, masked = Saliency(model), MaskedModel(model, graph)
    method.attribute(graph, 0)
    model.options["from"] = 0
    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        method.attribute(graph, 0)
    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        masked(torch.ones(1, graph.num_edges))


def test_no_explainer_is_fitted_on_masks_that_a_later_graph_hides_from():
    method = PGExplainer(Switching(), task="multiclass", steps=64, batch_size=4)
    Saliency(method.forward_func).attribute(large_last()[:-1], 0)
    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        method.fit(large_last())
    assert method.network is None
