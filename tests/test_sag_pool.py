"""SAGPool against the paper's equations on dense matrices, on both backends, and explained."""

import math

import dgl
import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

import captum_graph_dgl as on_dgl_side
import captum_graph_pyg as pyg
from captum_graph import nn as neutral
from captum_graph.attr import TAGE, IntegratedGradients, PoolingAttention
from captum_graph.errors import InputError
from captum_graph.testing import graphs
from helpers import FEATURES as D
from helpers import assert_masks_delete
from twins import on_dgl
from zoo import METHODS, GraphNet, explainer, make_dataset, make_graph

VARIANTS = ("plain", "augmented", "serial", "parallel")
ARCHITECTURES = ("hierarchical", "global")


def adjacency(graph):
    ones = torch.ones(graph.num_edges)
    matrix = torch.zeros(graph.num_nodes, graph.num_nodes)
    return matrix.index_put(tuple(graph.edge_index.flip(0)), ones, accumulate=True)


def dense_gcn(layer, x, a):
    a = a.clone().fill_diagonal_(1)
    scale = a.sum(1).rsqrt()
    return (scale[:, None] * a * scale) @ x @ layer.lin.weight.T + layer.bias


def dense_pool(pool, x, a):
    seen = ((a + a @ a) > 0).double() if pool.variant == "augmented" else a
    if pool.variant == "serial":
        z = dense_gcn(pool.scorers[1], dense_gcn(pool.scorers[0], x, a).tanh(), a).tanh()[:, 0]
    else:
        z = torch.cat([dense_gcn(layer, x, seen).tanh() for layer in pool.scorers], 1).mean(1)
    ranked = sorted(range(len(x)), key=lambda n: (-round(z[n].item(), 11), n))
    kept = ranked[: math.ceil(pool.select.ratio * len(x))]
    return x[kept] * z[kept, None], a[kept][:, kept], kept


def dense_net(net, x, a):
    def read_out(x):
        return torch.cat([x.amax(0), x.mean(0)])

    if net.architecture == "global":
        layers = [x := dense_gcn(conv, x, a).relu() for conv in net.convs]
        return net.head(read_out(dense_pool(net.pools[0], torch.cat(layers, 1), a)[0]))
    total = 0
    for conv, pool in zip(net.convs, net.pools):
        x, a, _ = dense_pool(pool, dense_gcn(conv, x, a).relu(), a)
        total = total + read_out(x)
    return net.head(total)


def twins(name, *args, **kwargs):
    first, second = (getattr(side, name)(*args, **kwargs).eval() for side in (pyg, on_dgl_side))
    for parameter in first.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    second.load_state_dict(first.state_dict())
    return first, second


@pytest.mark.parametrize("variant", VARIANTS)
@given(dataset=st.lists(graphs(), min_size=1, max_size=3))
def test_the_layer_equals_the_equations(variant, dataset):
    pool, twin = twins("SAGPool", D, variant=variant)
    batch = Batch.from_data_list(dataset)
    x, edges, _, owner, nodes, _ = pool(batch.x, batch.edge_index, batch=batch.batch)
    expected = [dense_pool(pool, graph.x, adjacency(graph)) for graph in dataset]
    matrix = torch.block_diag(*(a for _, a, _ in expected))
    assert_close(x, torch.cat([each for each, _, _ in expected]))
    assert_close(adjacency(Data(x=x, edge_index=edges)), matrix)
    assert (nodes - batch.ptr[owner]).tolist() == [n for *_, kept in expected for n in kept]
    pooled, feat, same_nodes, _ = twin(dgl.batch([on_dgl(g) for g in dataset]), batch.x)
    assert_close([feat, same_nodes], [x, nodes])
    for part, (_, a, _) in zip(dgl.unbatch(pooled), expected, strict=True):
        assert_close(adjacency(Data(edge_index=torch.stack(part.edges()), num_nodes=len(a))), a)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_net_and_its_gradients_equal_the_equations(architecture, variant):
    net, twin = twins("SAGPoolNet", D, 8, 3, architecture, variant=variant)
    lone = Data(x=torch.randn(1, D), edge_index=torch.zeros(2, 0, dtype=torch.long))
    dataset = [*make_dataset(), lone]
    batch = Batch.from_data_list(dataset)
    expected = torch.stack([dense_net(net, graph.x, adjacency(graph)) for graph in dataset])
    slopes = torch.autograd.grad(expected.square().sum(), list(net.parameters()))
    for module, output in (
        (net, net(batch.x, batch.edge_index, batch.batch)),
        (twin, twin(dgl.batch([on_dgl(graph) for graph in dataset]), batch.x)),
    ):
        own = [module.get_parameter(name) for name, _ in net.named_parameters()]
        assert_close(output, expected)
        assert_close(torch.autograd.grad(output.square().sum(), own), slopes)


@pytest.mark.parametrize(
    ("ratio", "kept"), [(0.1, 3), (1.0, 30), (1, 1), (7, 7), (99, 30), (1e-12, 1)]
)
def test_a_ratio_or_a_count(ratio, kept):
    graph = make_graph(30, 40)
    assert len(pyg.SAGPool(D, ratio)(graph.x, graph.edge_index)[0]) == kept


@pytest.mark.parametrize("ratio", [0, 0.0, -1, 1.5, 2.0, math.nan, math.inf, True, "half", None])
def test_a_bad_ratio(ratio):
    with pytest.raises(InputError, match="ratio must be"):
        pyg.SAGPoolNet(D, 8, 2, ratio=ratio)


def test_the_neutral_class_says_where_the_usable_one_is():
    with pytest.raises(TypeError, match="captum_graph_pyg"):
        neutral.SAGPool(D)


def test_ties_survive_the_order_of_summation():
    torch.set_default_dtype(torch.float32)
    pool, x = pyg.SAGPool(D), torch.randn(40, D)
    # Every node has all the others as neighbours, so all scores are equal.
    edges = (~torch.eye(40, dtype=torch.bool)).nonzero().T
    with torch.device("cpu"):  # Any function mode turns the sorted, fused product off.
        for _ in range(5):
            shuffled = edges[:, torch.randperm(edges.shape[1])]
            assert pool(x + 1, shuffled)[4].tolist() == list(range(20))


def test_another_scorer():
    graph = make_graph()
    pool = pyg.SAGPool(D, scorer=gnn.SAGEConv)
    scores = pool.scorers[0](graph.x, graph.edge_index)[:, 0].tanh()
    assert_close(pool(graph.x, graph.edge_index)[5], scores.topk(5).values)
    pool = on_dgl_side.SAGPool(D, scorer=lambda i, o: dgl.nn.GATConv(i, o, num_heads=1))
    twin = on_dgl(graph).add_self_loop()
    assert_close(pool(twin, graph.x)[3], pool.scorers[0](twin, graph.x).flatten().tanh().topk(5)[0])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_masks_follow_the_pooling(architecture, variant):
    net, twin = twins("SAGPoolNet", D, 8, 3, architecture, variant=variant)
    graph = make_graph(12, 20, kind="messy")
    for model, given_graph in ((net, graph), (twin, on_dgl(graph))):
        assert_masks_delete(
            model,
            given_graph,
            lambda kept: net(graph.x, graph.edge_index[:, kept]),
            graph.num_edges,
        )


def test_masks_follow_the_dgl_layer_on_its_own():
    pool, conv = on_dgl_side.SAGPool(D), dgl.nn.SAGEConv(D, 2, "mean")
    graph = on_dgl(make_graph(12, 20))

    def model(graph, feat):
        graph, feat, *_ = pool(graph, feat)
        graph.ndata["h"] = conv(graph, feat)
        return dgl.mean_nodes(graph, "h")

    def without(kept):
        return model(graph.edge_subgraph(kept, relabel_nodes=False), graph.ndata["feat"])

    assert_masks_delete(model, graph, without, graph.num_edges())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_explains_it_alike_on_both_backends(method, architecture):
    net, twin = twins("SAGPoolNet", D, 8, 3, architecture)
    dataset = make_dataset(4)
    others = [on_dgl(graph) for graph in dataset]
    scores = explainer(method, net, dataset)(dataset)
    assert torch.cat(scores).any() or method == "GradCam"
    assert_close(explainer(method, twin, others)(others), scores, atol=1e-6, rtol=0)


def test_it_serves_a_tage_as_encoder():
    net, dataset = pyg.SAGPoolNet(D, 32, 3), make_dataset()
    tage = TAGE(net.encode, steps=6, floor=None).fit(dataset)
    scores = tage.attribute(dataset[0], head=net.head, task="multiclass", target="all")
    assert scores.shape == (3, dataset[0].num_edges)
    assert not torch.allclose(scores[0], scores[1])


def test_the_delta_of_integrated_gradients_shows_the_jumps():
    graph = make_graph(16, 30)

    def delta(ratio):
        torch.manual_seed(0)
        net = twins("SAGPoolNet", D, 8, 3, ratio=ratio)[0]
        scores, delta = IntegratedGradients(net).attribute(
            graph, target=0, n_steps=500, return_convergence_delta=True
        )
        change = net(graph.x, graph.edge_index) - net(graph.x, graph.edge_index[:, :0])
        assert_close(delta[0], scores.sum() - change[0, 0])
        return delta.abs() / scores.abs().sum()

    assert 5 * delta(1.0) < 0.01 < delta(0.5)


def test_pooling_attention_maps_each_layer_back():
    net, twin = twins("SAGPoolNet", D, 8, 3)
    graph = make_graph(16, 30)
    x, edges, nodes, stages = graph.x, graph.edge_index, torch.arange(16), []
    for conv, pool in zip(net.convs, net.pools):
        x = dense_gcn(conv, x, a := adjacency(Data(x=x, edge_index=edges))).relu()
        stages.append((nodes, dense_gcn(pool.scorers[0], x, a).tanh()[:, 0]))
        x, edges, _, _, kept, _ = pool(x, edges)
        nodes = nodes[kept]
    expected = torch.zeros(16)
    for passed, (nodes, scores) in enumerate(stages):
        expected[nodes] = scores + 2 * passed
    assert_close(PoolingAttention(net).attribute(graph, wrt="nodes"), expected)
    assert_close(PoolingAttention(net, net.pools[0]).attribute(graph, wrt="nodes"), stages[0][1])
    on_edges = PoolingAttention(twin).attribute([on_dgl(make_graph()), on_dgl(graph)])[1]
    assert_close(on_edges, expected[graph.edge_index].mean(0))


@pytest.mark.parametrize(
    "make",
    [gnn.TopKPooling, gnn.SAGPooling, lambda width: gnn.SAGPooling(width, min_score=0.1)],
)
def test_pooling_attention_reads_pygs_layers(make):
    pool, graph = make(D), make_graph()

    def model(x, edge_index, batch):
        x, _, _, batch, *_ = pool(x, edge_index, batch=batch)
        return gnn.global_add_pool(x, batch)

    *_, nodes, scores = pool(graph.x, graph.edge_index)
    attention = PoolingAttention(model).attribute(graph, wrt="nodes")
    assert_close(attention[nodes], scores)
    assert set(attention.topk(len(nodes)).indices.tolist()) == set(nodes.tolist())


def test_pooling_attention_needs_a_pooling_layer():
    with pytest.raises(InputError, match="no top-k pooling"):
        PoolingAttention(GraphNet()).attribute(make_graph())
    with pytest.raises(InputError, match="layer="):
        PoolingAttention(pyg.SAGPoolNet(D, 8, 3), nn.ReLU()).attribute(make_graph())


@pytest.mark.parametrize("side", [pyg, on_dgl_side])
def test_it_trains_under_autocast(side):
    torch.set_default_dtype(torch.float32)
    net, graph = side.SAGPoolNet(D, 8, 3, ratio=1.0).eval(), make_graph()
    arguments = (graph.x, graph.edge_index) if side is pyg else (on_dgl(graph), graph.x)
    with torch.autocast("cpu", torch.bfloat16):
        output = net(*arguments)
    output.sum().backward()
    assert_close(output.float(), net(*arguments), atol=0.02, rtol=0)
