"""Models that take their batch apart, or read what its library has collated."""

import pickle

import dgl
import dgl.function as fn
import pytest
import torch
import torch_geometric.nn as gnn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.utils import unbatch, unbatch_edge_index

from captum_graph.attr import IntegratedGradients, Occlusion, Saliency
from captum_graph.errors import UnsupportedModelError
from captum_graph.metrics import subgraph
from helpers import FEATURES as D
from helpers import assert_gradients_match_differences, assert_masks_delete

total = gnn.SimpleConv()
FORTH = ("a", "to", "b")


def plain(nodes):
    edges = torch.randint(nodes, (2, 2 * nodes))
    return Data(torch.randn(nodes, D), edges, root_index=torch.tensor([1]), name="C" * nodes)


def typed(nodes):
    graph = HeteroData(scale=torch.rand(1))
    graph["a"].x, graph["b"].x = torch.randn(nodes, D), torch.randn(3, D)
    graph[FORTH].edge_index = torch.stack([torch.arange(nodes), torch.randint(3, (nodes,))])
    return graph


def summed(x, edge_index, weights=None):
    return total(x, edge_index, weights).tanh().sum(0)


def one_plain(g, weights=None):
    return summed(g.x - g.x[g.root_index], g.edge_index, weights)


def one_typed(g, weights=None):
    return summed((g["a"].x, g["b"].x), g[FORTH].edge_index, weights) * g.scale


def unbatched(g):
    shifted = g.x - g.x[g.root_index][g.batch]
    parts = unbatch(shifted, g.batch), unbatch_edge_index(g.edge_index, g.batch, g.num_graphs)
    return torch.stack(list(map(summed, *parts)))


MODELS = {
    "list": (plain, one_plain, lambda g: torch.stack(list(map(one_plain, g.to_data_list())))),
    "items": (plain, one_plain, lambda g: torch.stack([one_plain(g[i]) for i in range(len(g))])),
    "unbatch": (plain, one_plain, unbatched),
    "typed": (typed, one_typed, lambda g: torch.stack(list(map(one_typed, g.to_data_list())))),
}


def flat(scores):
    return scores[FORTH] if isinstance(scores, dict) else scores


@pytest.mark.parametrize("form", ["list", "batch"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_goes_graph_by_graph(name, form):
    make, one, model = MODELS[name]
    graphs = [make(nodes) for nodes in range(4, 14)]

    def scores(method, **options):
        given = graphs if form == "list" else Batch.from_data_list(graphs)
        found = method(model, undirected=False).attribute(given, target=0, **options)
        return torch.cat(list(map(flat, found))) if form == "list" else flat(found)

    slopes, drops, changes = [], [], []
    for graph in graphs:
        ones = torch.ones(graph.num_edges, requires_grad=True)
        slopes += torch.autograd.grad(whole := one(graph, ones)[0], ones)
        drops += [whole - one(graph, 1 - row)[0] for row in torch.eye(graph.num_edges)]
        changes.append(whole)
    assert_close(scores(Saliency, abs=False), torch.cat(slopes))
    assert_close(scores(Occlusion), torch.stack(drops))
    assert_close(scores(IntegratedGradients).sum(), sum(changes))


def test_a_subgraph_of_a_batch_splits_into_its_graphs():
    batch = Batch.from_data_list([plain(nodes) for nodes in (5, 6, 7)])
    best = subgraph(batch, torch.rand(batch.num_edges), k=2, undirected=False)
    assert [(g.num_edges, g.name) for g in best.to_data_list()] == [(2, n) for n in batch.name]
    assert b"captum_graph" not in pickle.dumps(best)


def test_a_loader_gives_the_model_its_collated_names():
    def model(g):
        lengths = torch.tensor([[len(name)] for name in g.name])
        return gnn.global_add_pool(total(g.x, g.edge_index), g.batch) * lengths

    graphs = [plain(nodes) for nodes in range(4, 24)]
    scores = Saliency(model, undirected=False).attribute(DataLoader(graphs, 2), 0, abs=False)
    assert_close(scores, [g.x[g.edge_index[0], 0] * g.num_nodes for g in graphs])


def test_copies_of_a_graph_do_not_vouch_for_it_alone():
    def model(g):
        edges = g.num_edges if g.num_graphs == 1 else g.batch[g.edge_index[0]].bincount()[:, None]
        return gnn.global_add_pool(total(g.x, g.edge_index), g.batch) / edges

    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        Saliency(model).attribute(plain(9))


def received(g, values):
    return dgl.ops.copy_u_sum(g, values).tanh()


def by_nodes(g, rows=None):
    rows = received(g, g.ndata["feat"]) if rows is None else rows
    return dgl.ops.segment_reduce(g.batch_num_nodes(), rows)


def with_messages(g):
    g.edata["m"] = dgl.ops.u_mul_v(g, received(g, g.ndata["feat"]), g.ndata["feat"])
    return g


def attended(g):
    g.edata["a"] = dgl.softmax_edges(with_messages(g), "m")
    return dgl.sum_edges(g, "m", "a")


def through_the_line_graph(g):
    messages = received(g.line_graph(backtracking=False), g.ndata["feat"][g.edges()[0]])
    return by_nodes(g, dgl.ops.copy_e_sum(g, messages))


def with_a_global_state(g):
    gates = dgl.broadcast_edges(g, by_nodes(g))
    return by_nodes(g, dgl.ops.u_mul_e_sum(g, g.ndata["feat"], gates))


def on_some_edges(g):
    g.ndata["h"] = torch.zeros_like(g.ndata["feat"])
    g.send_and_recv(g.filter_edges(is_light), fn.copy_u("feat", "m"), fn.sum("m", "h"))
    return by_nodes(g, g.ndata["h"].tanh())


def without_some_edges(g):
    return by_nodes(g, received(dgl.remove_edges(g, g.filter_edges(is_light)), g.ndata["feat"]))


def normalised_by_destination(g):
    return by_nodes(g, dgl.ops.u_mul_e_sum(g, g.ndata["feat"], dgl.norm_by_dst(g).double()).tanh())


def along_paths(g):
    reachable = dgl.metapath_reachable_graph(g, ["_E", "_E"])
    return by_nodes(g, received(reachable, g.ndata["feat"]))


def is_light(edges):
    return edges.data["w"] < 0.5


ON_DGL = {
    "unbatch": lambda g: torch.cat(list(map(by_nodes, dgl.unbatch(g)))),
    "slices": lambda g: torch.cat([by_nodes(dgl.slice_batch(g, i)) for i in range(g.batch_size)]),
    "rebatch": lambda g: by_nodes(dgl.batch(list(map(dgl.add_self_loop, dgl.unbatch(g))))),
    "sum of edges": lambda g: dgl.sum_edges(with_messages(g), "m"),
    "mean of edges": lambda g: dgl.mean_edges(with_messages(g), "m"),
    "count of edges": lambda g: by_nodes(g) / (1 + g.batch_num_edges()[:, None]),
    "softmax of edges": attended,
    "broadcast": with_a_global_state,
    "line graph": through_the_line_graph,
    "send and receive": on_some_edges,
    "metapath": along_paths,
    "norm_by_dst": normalised_by_destination,
    "removal": without_some_edges,
}


@pytest.mark.parametrize("name", ON_DGL)
def test_dgl_models_that_use_the_batch(name):
    model, graphs = ON_DGL[name], [dgl.rand_graph(nodes, 2 * nodes) for nodes in range(5, 15)]
    for graph in graphs:
        graph.ndata["feat"] = torch.randn(graph.num_nodes(), D)
        graph.edata["w"] = torch.rand(graph.num_edges())

    def without(kept):
        return model(dgl.edge_subgraph(graphs[4], kept, relabel_nodes=False))

    masked = assert_masks_delete(model, graphs[4], without, graphs[4].num_edges())
    if name != "norm_by_dst":  # It computes in single precision.
        assert_gradients_match_differences(masked)
    explain = IntegratedGradients(model).attribute
    alone = [explain(graph, target=0, n_steps=4, internal_batch_size=1) for graph in graphs]
    assert_close(explain(graphs, target=0, n_steps=4), alone)
