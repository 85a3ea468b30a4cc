"""Each method against a slow version written from its paper, or against its axiom."""

import itertools
import math

import captum.attr
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import scatter, to_undirected

from captum_graph import MaskedModel
from captum_graph.attr import (
    DeepLift,
    GradCam,
    GuidedBackprop,
    LinearTAGE,
    Occlusion,
    PGExplainer,
    Saliency,
    ShapleyValues,
    SubgraphX,
)
from captum_graph.errors import InputError, UnsupportedModelError
from helpers import FEATURES as D
from test_masks_pyg import FOLLOWED, readout
from test_masks_pyg import make_graph as rich_graph
from zoo import LAYERS, GraphNet, NodeNet, explainer, make_dataset, make_graph


class Opaque(gnn.GraphConv):
    """Masks cannot follow this layer: its edges pass through Python."""

    def forward(self, x, edge_index):
        return super().forward(x, torch.tensor(edge_index.tolist(), dtype=torch.long))


def value_with(model, graph, edges, row=0):
    return model(graph.x, graph.edge_index[:, list(edges)])[row, 1].detach()


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize("layer", ["GCN", "GAT", Opaque])
def test_occlusion_is_deletion_one_by_one(layer, size):
    model, dataset = GraphNet(layer).eval(), make_dataset()
    results = Occlusion(model, undirected=False).attribute(dataset, 1, internal_batch_size=size)
    for graph, scores in zip(dataset, results):
        every = set(range(graph.num_edges))
        drops = [
            value_with(model, graph, every) - value_with(model, graph, every - {e}) for e in every
        ]
        assert_close(scores, torch.stack(drops))


def test_occlusion_of_nodes_and_features():
    model, graph = GraphNet().eval(), make_graph()
    nodes, features = (
        Occlusion(model).attribute(graph, 1, wrt=w) for w in ("nodes", "node_features")
    )
    for score, where in ((nodes[3], 3), (features[3, 2], (3, 2))):
        x = graph.x.clone()
        x[where] = 0
        assert_close(score, (model(graph.x, graph.edge_index) - model(x, graph.edge_index))[0, 1])


@pytest.mark.parametrize("method", [Occlusion, ShapleyValues])
def test_soft_weights_and_baselines_equal_captum(method):
    masked = MaskedModel(GraphNet(), make_graph(5, 4, kind="directed"))
    weights, options = torch.rand(2, 4), {"baselines": 0.2, "target": 1}
    stock = captum.attr.FeatureAblation if method is Occlusion else captum.attr.ShapleyValues
    expected = stock(masked).attribute(weights, **options).double()
    assert_close(method(masked).attribute(weights, **options), expected, atol=1e-6, rtol=0)


def brute_force(value, players):
    scores = torch.zeros(players)
    values = {
        s: value(s) for k in range(players + 1) for s in itertools.combinations(range(players), k)
    }
    for subset, worth in values.items():
        for player in set(range(players)) - set(subset):
            gain = values[tuple(sorted((*subset, player)))] - worth
            scores[player] += gain / (players * math.comb(players - 1, len(subset)))
    return scores


@pytest.mark.parametrize("layer", ["GCN", "GAT", Opaque])
def test_shapley_values_are_exact_on_small_graphs(layer):
    model = GraphNet(layer).eval()
    dataset = [make_graph(5, edges, edges, "directed") for edges in (1, 2, 5, 6, 7)]
    for graph, scores in zip(dataset, ShapleyValues(model).attribute(dataset, target=1)):
        assert_close(
            scores, brute_force(lambda s, g=graph: value_with(model, g, s), graph.num_edges)
        )


def test_sampled_shapley_values_add_up_and_converge():
    model, graph = GraphNet().eval(), make_graph(7, 12, kind="directed")
    method = ShapleyValues(model)
    exact, errors = method.attribute(graph, target=1, n_samples=2**12), []
    for n_samples in (6, 60, 2000):
        scores = method.attribute(graph, target=1, n_samples=n_samples)
        assert_close(
            scores.sum(), value_with(model, graph, range(12)) - value_with(model, graph, [])
        )
        errors.append(float((scores - exact).norm() / exact.norm()))
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.06


PICKING = {"MFConv", "TopKPooling", "SAGPooling", "ASAPooling", "GraphUNet"}
NO_RULE = {"sparse matrix", "RGAT within", "EdgePooling"}


@pytest.mark.parametrize("name", sorted(set(FOLLOWED) - PICKING - NO_RULE))
def test_deep_lift_is_complete(name):
    model, graph = readout(*FOLLOWED[name]), rich_graph("directed")
    scores, delta = DeepLift(model).attribute(graph, target=1, return_convergence_delta=True)
    empty = graph.edge_subgraph(torch.zeros(graph.num_edges, dtype=torch.bool))
    assert_close(scores.sum(), (model(graph) - model(empty))[0, 1], atol=1e-6, rtol=0)
    assert delta.abs() < 1e-6


@pytest.mark.parametrize("wrt", ["edges", "nodes", "node_features"])
@pytest.mark.parametrize("layer", LAYERS)
def test_deep_lift_with_reused_activations_max_pooling_and_log_odds(layer, wrt):
    layers, act, norm = (
        [LAYERS[layer](D, D) for _ in range(3)],
        nn.ReLU(inplace=True),
        nn.LayerNorm(D),
    )

    def model(x, edge_index, batch):
        x = act(layers[1](act(layers[0](x, edge_index)), edge_index))
        return gnn.global_max_pool(F.elu(norm(layers[2](x, edge_index))), batch).log_softmax(1)

    _, delta = DeepLift(model, task="multiclass").attribute(
        make_dataset(), wrt=wrt, return_convergence_delta=True
    )
    assert_close(delta, torch.zeros(6), atol=1e-8, rtol=0)


def on_nodes(layer):
    return lambda x, batch: gnn.global_add_pool(layer(x), batch)


def as_pairs(layer):
    return on_nodes(lambda x: layer(x.view(-1, 2, D // 2)).flatten(1))


def through_cell(cell):
    return on_nodes(lambda x: sum(cell(x, (x, x))))


READOUTS = {
    "Set2Set": lambda: gnn.Set2Set(D, 2),
    "LSTM, batch first": lambda: gnn.aggr.LSTMAggregation(D, 3),
    "GRU": lambda: gnn.aggr.GRUAggregation(D, 3),
    "attention": lambda: gnn.aggr.SetTransformerAggregation(D, heads=2),
    "dot product": lambda: as_pairs(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "convolution": lambda: as_pairs(nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.MaxPool1d(2))),
    "gates": lambda: on_nodes(lambda x: F.glu(torch.addcmul(x, x, x))),
    "larger of two": lambda: on_nodes(lambda x: torch.max(x, x.flip(1))),
    "groups": lambda: on_nodes(nn.GroupNorm(1, D)),
    "cell": lambda: through_cell(nn.LSTMCell(D, D)),
    "look-up": lambda: on_nodes(lambda x: F.embedding(torch.arange(len(x)), x)),
}


@pytest.mark.parametrize("name", READOUTS)
def test_deep_lift_through_readouts(name):
    nodes, pool = NodeNet(outputs=D), READOUTS[name]()
    dataset = [make_graph(7, 9, seed) for seed in range(3)]

    def model(x, edge_index, batch):
        return pool(nodes(x, edge_index), batch)

    method = DeepLift(model)
    for graph, scores in zip(dataset, method.attribute(dataset, target=1)):
        batch, edges = torch.zeros(7, dtype=torch.long), graph.edge_index
        change = model(graph.x, edges, batch) - model(graph.x, edges[:, :0], batch)
        assert_close(scores.sum(), change[0, 1])
        assert_close(scores, method.attribute(graph, target=1))
    slopes = Saliency(model).attribute(graph, 1, abs=False)
    assert_close(method.attribute(graph, 1 - 1e-6, 1) / 1e-6, slopes, atol=1e-4, rtol=0)


@pytest.mark.parametrize("wrt", ["edges", "node_features"])
@pytest.mark.parametrize("denominator", [lambda total: total + 1, torch.sqrt])
def test_deep_lift_takes_no_other_quotient_for_a_softmax(denominator, wrt):
    score, graph = nn.Linear(D, 1), make_graph()

    def model(x, edge_index):
        source, target = edge_index
        odds = score(x[source] * x[target]).exp()
        total = scatter(odds, target, dim_size=len(x))[target]
        return scatter(odds / denominator(total) * x[source], target, dim_size=len(x)).sum(0)

    scores = DeepLift(model).attribute(graph, target=1, wrt=wrt)
    assert_close(scores.sum(), model(graph.x, graph.edge_index)[1])  # The baseline gives 0.


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_guided_backprop_sees_scripted_relus_or_refuses():
    net, graph = NodeNet().eval(), make_graph()
    head = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))

    def scores(head):
        return GuidedBackprop(lambda g: head(net(g.x, g.edge_index)).sum(0)).attribute(graph, 1)

    with torch.jit.optimized_execution(False):
        assert_close(scores(torch.jit.script(head)), scores(head))
    torch._C._debug_set_autodiff_subgraph_inlining(False)  # Else only larger code is fused.
    try:
        fused = torch.jit.script(nn.Sequential(*head, nn.Tanh()))
        for _ in range(3):
            fused(net(graph.x, graph.edge_index))
        with pytest.raises(UnsupportedModelError, match="TorchScript has fused"):
            scores(fused)
    finally:
        torch._C._debug_set_autodiff_subgraph_inlining(True)


class Modular(nn.Module):
    """Each ReLU is a module that is used once, which is what Captum's own classes need."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([gnn.GraphConv(D, 8), gnn.GraphConv(8, 3)])
        self.first, self.second = nn.ReLU(), nn.ReLU()
        nn.init.ones_(self.layers[1].lin_rel.bias)

    def forward(self, x, edge_index):
        return self.second(self.layers[1](self.first(self.layers[0](x, edge_index)), edge_index))


@pytest.mark.filterwarnings("ignore::UserWarning:captum")
@pytest.mark.parametrize("method", [DeepLift, GuidedBackprop])
def test_functional_relus_score_as_captum_scores_modules(method):
    model, graph = Modular(), make_graph()

    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x, graph.edge_index).sum(1)

    def functional(x, edge_index):
        return model.layers[1](model.layers[0](x, edge_index).relu_(), edge_index).relu().sum(0)

    stock = getattr(captum.attr, method.__name__)(Stacked())
    expected = stock.attribute(graph.x[None].clone().requires_grad_(), target=1)[0]
    assert_close(method(functional).attribute(graph, target=1, wrt="node_features"), expected)
    assert not torch.allclose(
        expected, Saliency(functional).attribute(graph, 1, False, wrt="node_features")
    )


@pytest.mark.parametrize("name", sorted(NO_RULE))
def test_deep_lift_raises_where_it_would_not_be_complete(name):
    with pytest.raises(UnsupportedModelError):
        DeepLift(readout(*FOLLOWED[name])).attribute(rich_graph("directed"), target=1)


def test_deep_lift_refuses_what_it_has_no_rule_for():
    class Cube(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x**3)
        backward = staticmethod(lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2)

    net = GraphNet()
    with pytest.raises(UnsupportedModelError, match="no rule for cumprod"):
        DeepLift(lambda g: net(g.x, g.edge_index).cumprod(1)).attribute(make_graph())
    with pytest.raises(UnsupportedModelError, match="custom autograd"):
        DeepLift(lambda g: Cube.apply(net(g.x, g.edge_index))).attribute(make_graph())


@pytest.mark.parametrize("name", sorted(PICKING))
def test_deep_lift_owns_up_to_what_picking_hides(name):
    model, graph = readout(*FOLLOWED[name]), rich_graph("directed")
    scores, delta = DeepLift(model).attribute(graph, target=1, return_convergence_delta=True)
    empty = graph.edge_subgraph(torch.zeros(graph.num_edges, dtype=torch.bool))
    assert scores.any()
    assert_close(delta[0], scores.sum() - (model(graph) - model(empty))[0, 1])


@pytest.mark.parametrize("level", ["graph", "node"])
def test_grad_cam_equals_the_paper(level):
    net, graph = NodeNet().eval(), make_graph(7, 20, kind="undirected")  # All in reach of node 0.
    features = net.layers[0](graph.x, graph.edge_index)
    rows = net.layers[1](features.tanh(), graph.edge_index)
    (gradient,) = torch.autograd.grad(rows[0, 1] if level == "node" else rows.sum(0)[1], features)
    heat = (features @ gradient.mean(0)).relu()
    model = net if level == "node" else lambda g: net(g.x, g.edge_index).sum(0)
    scores = GradCam(model, net.layers[0]).attribute(
        graph, 1, index=0 if level == "node" else None, wrt=("nodes", "edges")
    )
    assert_close(scores, (heat, heat[graph.edge_index].mean(0)))
    with pytest.raises(InputError, match="can only score"):
        GradCam(model).attribute(graph, wrt="node_features")


def triangles(x, edge_index):
    adjacency = torch.zeros(len(x), len(x)).index_put(tuple(edge_index), torch.ones(()))
    return (adjacency @ adjacency @ adjacency).trace()[None]


@pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")
def test_subgraph_x_finds_the_best_connected_subgraph():
    pairs = torch.tensor([[0, 1, 2, 3, 4, 5, 5, 6, 7], [1, 2, 3, 4, 5, 3, 6, 7, 8]])
    graph = Data(x=torch.ones(9, 1), edge_index=to_undirected(pairs))
    scores = SubgraphX(triangles, max_nodes=3, n_samples=20).attribute(graph)
    assert torch.equal(scores == 1, ((graph.edge_index >= 3) & (graph.edge_index <= 5)).all(0))


def test_subgraph_x_equals_exhaustive_search_when_it_can_see_everything():
    """In a game of worth per edge, a subgraph's value is its edges and half of its boundary."""
    graph = make_graph(6, 9)
    graph.edge_weight = graph.x[graph.edge_index, 0].sum(0).abs()

    def model(x, edge_index, edge_weight, batch):
        return gnn.global_add_pool(edge_weight[:, None], batch[edge_index[0]], int(batch.max()) + 1)

    def value(nodes):
        return (torch.isin(graph.edge_index, torch.tensor(nodes)).sum(0) * graph.edge_weight).sum()

    def inside(nodes):
        return torch.isin(graph.edge_index, torch.tensor(nodes)).all(0)

    connected = [s for s in itertools.combinations(range(6), 3) if inside(s).sum() >= 4]
    scores = SubgraphX(model, max_nodes=3, rollouts=200, n_samples=400).attribute(graph)
    assert torch.equal(scores == 1, inside(max(connected, key=value)))


@pytest.mark.parametrize("method", ["Occlusion", "ShapleyValues", "SubgraphX", "LinearTAGE"])
@pytest.mark.parametrize("level", ["graph", "node"])
def test_real_deletion_works_where_masks_cannot_follow(method, level):
    model, graph = (GraphNet if level == "graph" else NodeNet)(Opaque), make_graph()
    where = {"index": 0} if level == "node" else {}
    with pytest.raises(UnsupportedModelError):
        Saliency(model).attribute(graph, **where)
    assert len(explainer(method, model, level=level)(graph, **where).unique()) > 2


def test_a_model_that_fails_without_edges_is_named_as_the_cause():
    net = GraphNet(Opaque)
    with pytest.raises(UnsupportedModelError, match="fails when edges are deleted"):
        ShapleyValues(lambda g: net(g.x, g.edge_index, g.batch) + 0 * g.edge_index.max()).attribute(
            make_graph(), internal_batch_size=1
        )


def test_pg_explainer_learns_each_class():
    from test_learned import Bonds, coloured

    model = Bonds()
    fitted = PGExplainer(model, task="multiclass", steps=200).fit(coloured(128))
    for graph in coloured(10, start=500):
        truth = graph.x[graph.edge_index].prod(0).T.bool()
        for scores, own in zip(fitted.attribute(graph, "all"), truth):
            assert not own.any() or scores[own].min() > scores[~own].max()
    narrow = PGExplainer(model, task="multiclass", steps=2).fit(coloured(4), target=2)
    with pytest.raises(InputError, match="target=2 alone"):
        narrow.attribute(graph, 1)


def test_linear_tage_predicts_real_deletions():
    encoder, dataset = GraphNet("GIN").eval(), [make_graph(8, 9, seed) for seed in range(300)]
    fitted = LinearTAGE(encoder, steps=400, width=64).fit(dataset[20:])
    predicted = torch.cat(fitted.attribute(dataset[:20], condition=torch.eye(3)), dim=1)
    real = torch.cat(Occlusion(encoder).attribute(dataset[:20], "all"), dim=1) / 2
    assert (predicted - real).square().mean() < 0.5 * real.var()
    mixed = fitted.attribute(dataset[0], condition=[2.0, 0, -1])
    assert_close(mixed, torch.tensor([2.0, 0, -1]) @ predicted[:, :18])
