"""Work that layers share within a pass, and large products on oneDNN, change no result."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import dgl
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from dgl.nn import GraphConv
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn.conv import gcn_conv

from captum_graph._replay import dense
from captum_graph.attr import IntegratedGradients, Occlusion, Saliency
from captum_graph.testing import graphs
from captum_graph_dgl import DGLBackend
from captum_graph_pyg import PyGBackend
from helpers import FEATURES as D
from test_fast_paths import fused
from zoo import METHODS, GraphNet, explainer, make_dataset, make_graph


def assert_sharing_changes_nothing(model, inputs, wrt="edges"):
    def scores():
        return [
            Saliency(model).attribute(inputs, 0, abs=False, wrt=wrt),
            IntegratedGradients(model).attribute(inputs, target=0, n_steps=6, wrt=wrt),
            Occlusion(model).attribute(inputs, target=0, wrt=wrt),
        ]

    shared = scores()
    with pytest.MonkeyPatch.context() as patch:
        for backend in (PyGBackend, DGLBackend):
            patch.setattr(backend, "sharing", nullcontext)
        assert_close(shared, scores())


STACKS = {
    "GCN": lambda: [gnn.GCNConv(D, D), gnn.GCNConv(D, D)],
    "other settings": lambda: [gnn.GCNConv(D, D), gnn.GCNConv(D, D, flow="target_to_source")],
    "mixed": lambda: [gnn.GCNConv(D, D, add_self_loops=False), gnn.TAGConv(D, D), gnn.LGConv()],
    "attention": lambda: [gnn.GATConv(D, D), gnn.GATv2Conv(D, D), gnn.GATConv(D, D)],
}


@pytest.mark.parametrize("stack", STACKS)
@given(dataset=st.lists(graphs(), max_size=2))
def test_stacked_layers(stack, dataset):
    layers = nn.ModuleList(STACKS[stack]())

    def model(x, edge_index, batch):
        for layer in layers:
            x = layer(x, edge_index).tanh()
        return gnn.global_add_pool(x, batch)

    assert_sharing_changes_nothing(model, [make_graph(), *dataset])


def test_a_pass_normalises_once_in_its_own_thread_alone(monkeypatch):
    calls, original = [], gcn_conv.gcn_norm
    monkeypatch.setattr(gcn_conv, "gcn_norm", spy := lambda *a: calls.append(1) or original(*a))
    net, graph = GraphNet(), make_graph()
    with PyGBackend().sharing(), ThreadPoolExecutor() as pool:
        net.nodes(graph.x, graph.edge_index)
        assert len(calls) == 1
        pool.submit(net.nodes, graph.x, graph.edge_index).result()
        assert len(calls) == 3
    assert gcn_conv.gcn_norm is spy


@pytest.mark.parametrize("written", ["argument", "result"])
def test_edges_that_the_model_overwrites(written):
    layers, graph = [gnn.GATConv(D, D), gnn.GCNConv(D, D)], make_graph(kind="directed")

    @torch.no_grad()
    def outputs():
        index, weight = graph.edge_index.clone(), torch.ones(graph.num_edges)
        x, (looped, _) = layers[0](graph.x, index, return_attention_weights=True)
        x = layers[1](x, index, weight)
        if written == "argument":
            weight[0] = 5
        else:
            looped.copy_(looped.flip(0))
        return layers[1](layers[0](x, index), index, weight)

    with PyGBackend().sharing():
        shared = outputs()
    assert_close(shared, outputs())


def test_checkpointed_layers_with_weighted_edges():
    layers, graph = nn.ModuleList([gnn.GCNConv(D, D), gnn.GCNConv(D, D)]), make_graph()
    graph.edge_weight = torch.rand(graph.num_edges)

    def model(x, edge_index, edge_weight):
        for layer in layers:
            x = checkpoint(layer, x, edge_index, edge_weight, use_reentrant=False)
        return x.sum(0)

    scores = Saliency(model).attribute(graph, 0, abs=False, wrt="edge_features")
    weight = graph.edge_weight.requires_grad_()
    assert_close(
        scores, torch.autograd.grad(model(graph.x, graph.edge_index, weight)[0], weight)[0]
    )


@pytest.mark.parametrize("wrt", ["edges", "node_features"])
def test_degrees_that_a_dgl_model_overwrites_or_changes(wrt):
    layer, source = GraphConv(D, D, allow_zero_in_degree=True), make_graph(kind="directed")
    graph = dgl.graph(tuple(source.edge_index), num_nodes=source.num_nodes)
    graph.ndata["feat"] = source.x

    def model(g):
        degrees = g.in_degrees()
        shifted = degrees.double().add_(1)
        x = layer(g, g.ndata["feat"] * degrees.double()[:, None] / shifted[:, None])
        g = g.add_self_loop()
        g.ndata["h"] = layer(g, x)
        return dgl.sum_nodes(g, "h")

    assert_sharing_changes_nothing(model, graph, wrt)


@pytest.fixture
def products(monkeypatch):
    """Sends every linear layer in float32 to oneDNN, and lists the rows of each."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    torch.set_default_dtype(torch.float32)
    rows, original = [], dense.Kernel.times
    monkeypatch.setattr(dense, "_WIDE_VECTORS", True)
    monkeypatch.setattr(dense, "_LEAST_WIDTH", 1)
    monkeypatch.setattr(dense, "_LEAST_WORK", 1)
    monkeypatch.setattr(dense.Kernel, "times", lambda *a: rows.append(len(a[1])) or original(*a))
    return rows


@pytest.mark.parametrize("layout", ["own", "expanded", "transposed"])
@given(
    count=st.integers(1, 300),
    widths=st.tuples(*[st.sampled_from([1, 5, 16, 37])] * 2),
    has_bias=st.booleans(),
    repeated=st.booleans(),
)
def test_dense_products_and_their_derivatives(products, layout, count, widths, has_bias, repeated):
    outputs, inputs = widths
    rows = {
        "own": lambda: torch.randn(count, inputs),
        "expanded": lambda: torch.randn(inputs).expand(count, inputs),
        "transposed": lambda: torch.randn(inputs, count).T,
    }[layout]()
    weight, bias = torch.randn(widths) / inputs, torch.randn(2 * outputs)[::2]
    parts = [each.requires_grad_() for each in (rows, weight, bias)][: 2 + has_bias]
    kernel = dense.Kernel(weight, count) if repeated else None

    def results(linear, **options):
        outputs = linear(*parts, **options).tanh_()
        first = torch.autograd.grad(outputs.square().sum(), parts, create_graph=True)
        return outputs, first, torch.autograd.grad(first[0].square().sum(), parts)

    assert_close(results(dense.linear, kernel=kernel), results(F.linear), atol=1e-3, rtol=1e-3)
    assert count in products


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_the_same_on_dense_kernels(products, method, monkeypatch):
    model, dataset = GraphNet("GIN"), make_dataset(12)

    def scores():
        return explainer(method, model, dataset)(dataset)

    result = fused(scores)[0]
    assert products
    monkeypatch.setattr(dense, "_WIDE_VECTORS", False)
    assert_close(result, scores(), atol=2e-3, rtol=0)


def test_autocast_keeps_its_own_products(products):
    with torch.autocast("cpu"):
        assert dense.linear(torch.randn(9, 5), torch.randn(7, 5)).dtype == torch.bfloat16
    assert not products
