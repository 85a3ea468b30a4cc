"""Targets on cropped neighbourhoods score as they do on the whole graph."""

from functools import cache

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import k_hop_subgraph, to_undirected

from captum_graph import MaskedModel
from captum_graph._engine import job, memory
from captum_graph._engine.neighbourhoods import Context
from captum_graph.attr import GNNExplainer, InputXGradient, IntegratedGradients, Saliency
from captum_graph.errors import InputError, SlowPathWarning, TooLargeError
from captum_graph.metrics import fidelity
from captum_graph.testing import graphs
from helpers import FEATURES as D
from helpers import dense
from zoo import LAYERS, METHODS, ON_ENCODERS, NodeNet, explainer, make_dataset, make_graph, path

CLOSE = {"atol": 1e-6, "rtol": 0}
pytestmark = pytest.mark.filterwarnings("ignore:the model's output does not depend")


class Propagated(nn.Module):
    def __init__(self, inputs, outputs, steps):
        super().__init__()
        self.linear, self.propagate = nn.Linear(inputs, outputs), gnn.APPNP(steps, 0.1)

    def forward(self, x, edge_index):
        return self.propagate(self.linear(x), edge_index)


MULTI_HOP = {
    "APPNP": lambda i, o: Propagated(i, o, 4),
    "SG": lambda i, o: gnn.SGConv(i, o, K=4),
    "Cheb": lambda i, o: gnn.ChebConv(i, o, K=5),
    "TAG": lambda i, o: gnn.TAGConv(i, o, K=4),
}
MODELS = {name: (layer, 2, 2) for name, layer in LAYERS.items()} | {
    name: (layer, 1, 4) for name, layer in MULTI_HOP.items()
}


@cache
def node_model(name):
    layer, depth, hops = MODELS[name]
    return NodeNet(layer, depth=depth).eval(), hops


def in_reach(graph, nodes, hops):
    return k_hop_subgraph(nodes, hops, graph.edge_index, num_nodes=graph.num_nodes, directed=True)[
        3
    ]


@pytest.mark.parametrize("name", MODELS)
@given(graph=graphs(max_nodes=14), data=st.data())
def test_a_crop_equals_the_whole_graph(name, graph, data):
    model, hops = node_model(name)
    nodes = data.draw(st.lists(st.integers(0, graph.num_nodes - 1), min_size=1, max_size=3))
    scores = IntegratedGradients(model, undirected=False).attribute(
        graph, target=0, index=nodes, n_steps=6
    )
    assert scores.is_sparse
    assert scores.shape == (len(nodes), graph.num_edges)
    for node, row in zip(nodes, scores.to_dense()):
        baseline, ones = (~in_reach(graph, node, hops)).double(), torch.ones(1, graph.num_edges)
        whole = IntegratedGradients(MaskedModel(model, graph, node))
        assert_close(row, whole.attribute(ones, baseline, target=0, n_steps=6)[0], **CLOSE)


@pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")
@pytest.mark.parametrize("context", [Context.RIM, Context.WHOLE])
@pytest.mark.parametrize("kind", ["undirected", "messy"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_alike_in_any_context(method, kind, context, monkeypatch):
    model, graph, nodes = NodeNet(), make_graph(40, 60, kind=kind), [3, 17, 3, 30]
    cropped = explainer(method, model, graph, "node")
    alone = torch.stack([cropped(graph, index=node) for node in nodes])
    assert_close(cropped(graph, index=nodes, internal_batch_size=3).to_dense(), alone, **CLOSE)
    measure = job.measure_reach
    monkeypatch.setattr(job, "measure_reach", lambda *args: (measure(*args)[0], context))
    wider = cropped(graph, index=nodes, additional_forward_args=())
    fresh = Data(
        x=graph.x, edge_index=graph.edge_index, node_weight=torch.ones(40)
    )  # A new schema.
    assert_close(cropped(fresh, index=nodes).to_dense(), wider.to_dense(), **CLOSE)


@pytest.mark.parametrize("name", MODELS)
def test_the_reach_is_measured(name):
    (model, hops), graph = node_model(name), path(30)
    scores = GNNExplainer(model, task="multiclass", steps=2, undirected=False).attribute(
        graph, index=15
    )
    assert torch.equal(scores != 0, in_reach(graph, 15, hops))


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (lambda i, o: gnn.GCNConv(i, o, flow="target_to_source"), [0]),
        (lambda i, o: gnn.DirGNNConv(gnn.GCNConv(i, o)), [0, 1]),
    ],
)
def test_the_direction_of_messages_is_measured(layer, rows):
    graph = make_graph(30, 60, kind="directed")
    scores = Saliency(NodeNet(layer, depth=1)).attribute(graph, index=4)
    assert torch.equal(scores != 0, (graph.edge_index[rows] == 4).any(0))


def test_tied_edges_enter_the_reach_together():
    graph = path(30)
    scores = Saliency(node_model("GCN")[0]).attribute(graph, index=15)
    assert torch.equal(scores != 0, ((graph.edge_index - 15).abs() <= 2).all(0))


def test_weighted_degrees_at_the_rim_are_kept():
    layers, graph = [gnn.GCNConv(D, D), gnn.GCNConv(D, 2)], make_graph(60, 120)
    graph.edge_weight = torch.rand(graph.num_edges) + 0.2

    def model(x, edge_index, edge_weight):
        return layers[1](layers[0](x, edge_index, edge_weight).tanh(), edge_index, edge_weight)

    scores = InputXGradient(model, undirected=False).attribute(graph, 0, index=7)
    whole = InputXGradient(MaskedModel(model, graph, 7)).attribute(torch.ones(1, 240), 0)
    assert_close(scores, whole[0] * in_reach(graph, 7, 2))


@pytest.mark.parametrize("mixer", ["attention", "norm"])
def test_a_model_that_sees_everything_is_not_cropped(mixer):
    net, graph = NodeNet(outputs=4), make_graph(60, 80)
    mix = gnn.GPSConv(4, None).eval() if mixer == "attention" else gnn.GraphNorm(4)

    def model(x, edge_index, batch):
        hidden = net(x, edge_index)
        return mix(hidden, edge_index, batch) if mixer == "attention" else mix(hidden, batch)

    with pytest.warns(SlowPathWarning, match="whole graph"):
        scores = Saliency(model, undirected=False).attribute(graph, index=[5, 9]).to_dense()
    for node, row in zip((5, 9), scores):
        assert_close(
            row, Saliency(MaskedModel(model, graph, node)).attribute(torch.ones(1, 160))[0]
        )


@pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")
def test_a_parameter_per_node_keeps_its_numbering():
    net, table, graph = NodeNet(), nn.Embedding(60, D), path(60)
    expected = Saliency(net).attribute(
        Data(x=table.weight, edge_index=graph.edge_index), index=[9, 40]
    )
    bare = Data(edge_index=graph.edge_index, num_nodes=60)
    scores = Saliency(lambda g: net(table.weight, g.edge_index)).attribute(bare, index=[9, 40])
    assert_close(scores.to_dense(), expected.to_dense())


def test_passes_cost_what_the_neighbourhood_costs():
    net, sizes = NodeNet(), []

    def model(x, edge_index):
        sizes.append(edge_index.shape[1])
        return net(x, edge_index) * float(x.sum() * 0 + edge_index.shape[0])

    method, graph = GNNExplainer(model, task="multiclass", steps=4), path(200)
    method.attribute(graph, index=100)
    sizes.clear()
    method.attribute(graph, index=50)
    assert max(sizes) <= 12
    graph.x[0] += 1
    method.attribute(graph, index=50)
    assert sizes.count(398) == 1  # To check the crop against.


@pytest.mark.parametrize("change", ["weights", "features", "edges"])
def test_a_change_that_torch_cannot_see_is_still_explained(change):
    """The last call's output on the whole graph is kept, and ``.data`` hides a write."""
    net, graph = NodeNet(), make_graph(30, 45)
    method = Saliency(net)
    before = method.attribute(graph, index=3)
    if change == "edges":
        graph.edge_index.data.copy_((graph.edge_index + 1) % 30)
    else:
        (net.layers[0].lin.weight if change == "weights" else graph.x).data.mul_(-2)
    after = method.attribute(graph, index=3)
    assert_close(after, Saliency(net).attribute(graph, index=3))
    assert not torch.allclose(after, before)


def test_nodes_of_a_batch():
    net, dataset = NodeNet(), make_dataset(2)
    scores = Saliency(net).attribute(Batch.from_data_list(dataset), index=dataset[0].num_nodes + 1)
    assert_close(scores[dataset[0].num_edges :], Saliency(net).attribute(dataset[1], index=1))


def test_a_model_written_for_neighbour_sampling():
    net, graph = gnn.GraphSAGE(D, 8, 2, 3), path(30)
    order = k_hop_subgraph([0, 1], 2, graph.edge_index, directed=True)[1]
    sampled = Data(x=graph.x[:4], edge_index=order[:, order[1].argsort(stable=True)])
    expected = Saliency(net).attribute(sampled, index=[0, 1]).to_dense()
    sampled.update({"batch_size": 2, "num_sampled_nodes": [2, 1, 1], "num_sampled_edges": [3, 2]})

    def model(batch):
        hops = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        return net(batch.x, batch.edge_index, **hops)[: batch.batch_size]

    assert_close(Saliency(model).attribute(sampled, index=[0, 1]).to_dense(), expected)


def test_node_features_of_many_targets():
    model, graph = NodeNet().eval(), make_graph(30, 40)
    scores = InputXGradient(model).attribute(graph, "all", index=[2, 8], wrt="node_features")
    jacobian = torch.autograd.functional.jacobian(lambda x: model(x, graph.edge_index), graph.x)
    assert_close(scores.to_dense(), jacobian[[2, 8]].transpose(0, 1) * graph.x)


def dot(z, pairs):
    return (z[pairs[0]] * z[pairs[1]]).sum(1)


@pytest.mark.parametrize("method", METHODS)
def test_links_in_every_method(method):
    net, graph, links = NodeNet(), path(40), torch.tensor([[3, 20, 9], [30, 21, 9]])
    model = (
        net
        if method in ON_ENCODERS
        else lambda x, edge_index, pairs: dot(net(x, edge_index), pairs)
    )
    head = {"head": dot} if method in ON_ENCODERS else {}
    attribute = explainer(method, model, graph, "link", "binary")
    scores = attribute(graph, links=links, **head).to_dense()
    for pair, row in zip(links.T, scores):
        assert_close(attribute(graph, links=pair[:, None], **head).to_dense()[0], row, **CLOSE)
        near = (graph.edge_index[:, :, None] - pair).abs().le(2).all(0).any(1)
        assert not row[~near].any()
        assert row[near].all() or method == "GradCam"  # Its heat is clipped at 0.


def test_ways_to_take_links():
    net, graph, links = NodeNet(), make_graph(30, 50, kind="directed"), [[3, 20], [7, 21]]
    weight = torch.ones(1, 50)
    models = (
        lambda x, edge_label_index, edge_index: dot(net(x, edge_index), edge_label_index),
        lambda x, edge_index, pairs: dot(net(x, edge_index), pairs),
        lambda x, edge_index, pairs=None: dot(net(x, edge_index), pairs),
        lambda g, pairs: dot(net(g.x, g.edge_index), pairs),
        lambda g: dot(net(g.x, g.edge_index), g.edge_label_index),
    )
    whole = MaskedModel(lambda g: dot(net(g.x, g.edge_index), torch.tensor([[20], [21]])), graph)
    expected = InputXGradient(whole).attribute(weight, 0)[0] * in_reach(graph, [20, 21], 2)
    for model in models:
        assert_close(dense(InputXGradient(model).attribute(graph, links=links))[1], expected)


@pytest.mark.parametrize("level", ["node", "link"])
def test_fidelity_equals_deletion_from_the_whole_graph(level):
    net, graph = NodeNet(outputs=1 if level == "node" else 3), make_graph(40, 90, kind="directed")
    targets = torch.tensor([[4, 11, 25]] if level == "node" else [[4, 11, 25], [9, 2, 30]])
    where = {"index": targets[0]} if level == "node" else {"links": targets}
    model = net if level == "node" else lambda g, pairs: dot(net(g.x, g.edge_index), pairs)
    scores = torch.rand(3, 90)
    result = fidelity(model, graph, scores.to_sparse(), task="binary", target=1, k=2, **where)
    for number, nodes in enumerate(targets.T):

        def probability(kept, nodes=nodes):
            z = net(graph.x, graph.edge_index[:, kept])
            return (z[nodes[0], 0] if level == "node" else dot(z, nodes[:, None])[0]).sigmoid()

        reach, top = in_reach(graph, nodes, 2), torch.zeros(90, dtype=torch.bool)
        top[(scores[number] + reach).topk(min(2, int(reach.sum()))).indices] = True
        whole = probability(reach | ~reach)
        assert_close(result.plus[number], whole - probability(~top))
        assert_close(result.minus[number], whole - probability(top | ~reach))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"index": [0, 9]}, "node 9"),
        ({"index": -1}, "node -1"),
        ({"index": [[0], [1]]}, "1-D"),
        ({"index": torch.ones(9, dtype=torch.bool)}, "not a mask"),
        ({"index": []}, "empty"),
        ({"index": 0, "links": [[0], [1]]}, "not both"),
        ({"index": ("paper", 0)}, "'paper'"),
    ],
)
def test_bad_targets(where, message):
    with pytest.raises(InputError, match=message):
        Saliency(NodeNet()).attribute(make_graph(), **where)


def test_a_hub_or_a_result_too_large_for_memory(monkeypatch):
    leaves = torch.arange(1, 300_000)
    star = Data(
        x=torch.randn(300_000, D), edge_index=to_undirected(torch.stack([leaves, 0 * leaves]))
    )
    method = GNNExplainer(NodeNet(), task="multiclass", steps=10**9)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda device: 2**28)
        with pytest.raises(TooLargeError, match=r"neighbourhood of target.*sample"):
            method.attribute(star, index=[5, 0])
    monkeypatch.setattr(memory, "free_memory", lambda device: 2**30)
    with pytest.raises(TooLargeError, match="fewer"):
        method.attribute(star, index=torch.arange(10_000))


def test_a_graph_made_in_inference_mode():
    net, graph = NodeNet(), make_graph(30, 45)
    with torch.inference_mode():
        frozen = graph.clone()
    method = Saliency(net)
    for node in (3, 4):
        assert_close(
            method.attribute(frozen, index=node), Saliency(net).attribute(graph, index=node)
        )
