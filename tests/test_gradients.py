"""The gradient methods against PyG, Captum, their axioms, and autograd by hand."""

import captum.attr
import captum.metrics
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.explain import CaptumExplainer, Explainer

from captum_graph import MaskedModel, attr
from captum_graph.attr import GNNExplainer, InputXGradient, IntegratedGradients, Saliency
from captum_graph.errors import InputError
from captum_graph.metrics import subgraph
from helpers import FEATURES as D
from zoo import LAYERS, GraphNet, NodeNet, make_dataset, make_graph


@pytest.mark.parametrize("level", ["graph", "node"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("method", ["Saliency", "IntegratedGradients", "InputXGradient"])
def test_message_masks_equal_pyg(method, layer, level):
    model, graph = (GraphNet if level == "graph" else NodeNet)(layer).eval(), make_graph()
    index = None if level == "graph" else 2
    config = {"mode": "multiclass_classification", "task_level": level, "return_type": "raw"}
    peer = Explainer(model, CaptumExplainer(method), "model", config, edge_mask_type="object")
    expected = peer(graph.x, graph.edge_index, index=index).edge_mask
    ours = getattr(attr, method)(model, masking="message", undirected=False)
    assert_close(ours.attribute(graph, index=index), expected, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("wrt", ["edges", "nodes", "node_features", ("edges", "node_features")])
@pytest.mark.parametrize("layer", LAYERS)
def test_integrated_gradients_are_complete(layer, wrt):
    model, dataset = GraphNet(layer).eval(), make_dataset(3)
    scores, delta = IntegratedGradients(model).attribute(
        dataset, target=1, wrt=wrt, n_steps=300, return_convergence_delta=True
    )
    kinds, parts = (wrt, scores) if isinstance(wrt, tuple) else ((wrt,), (scores,))
    for number, graph in enumerate(dataset):
        edges = graph.edge_index[:, :0] if "edges" in kinds else graph.edge_index
        baseline = model(graph.x * (kinds == ("edges",)), edges)
        change = (model(graph.x, graph.edge_index) - baseline)[0, 1]
        total = sum(part[number].sum() for part in parts)
        assert_close(total, change, atol=5e-3, rtol=0)
        assert_close(delta[number], total - change)


def test_baselines():
    model, dataset = GraphNet().eval(), make_dataset(3)
    method, baselines = IntegratedGradients(model), [torch.randn_like(g.x) for g in dataset]
    scores = method.attribute(dataset, baselines, 0, wrt="node_features")
    for graph, baseline, own in zip(dataset, baselines, scores):
        change = model(graph.x, graph.edge_index) - model(baseline, graph.edge_index)
        assert_close(own.sum(), change[0, 0], atol=1e-6, rtol=0)
        assert_close(method.attribute(graph, baseline, 0, wrt="node_features"), own)
    assert not method.attribute(dataset[0], 1.0).any()
    with pytest.raises(InputError, match="baselines has shape"):
        method.attribute(dataset[0], torch.zeros(99))


def test_an_existing_captum_call_on_node_features():
    model, graph = NodeNet().eval(), make_graph()
    for method, options in ((Saliency, {}), (IntegratedGradients, {"internal_batch_size": 9})):
        stock = getattr(captum.attr, method.__name__)(model)
        arguments = {"target": 1, "additional_forward_args": (graph.edge_index,)}
        expected = stock.attribute(graph.x.clone().requires_grad_(), **arguments, **options)
        assert_close(method(model).attribute(graph.x, **arguments), expected, atol=1e-6, rtol=0)
    (scores,) = IntegratedGradients(model).attribute((graph.x,), index=3, **arguments)
    change = model(graph.x, graph.edge_index) - model(0 * graph.x, graph.edge_index)
    assert_close(scores.sum(), change[3, 1], atol=1e-6, rtol=0)


def test_an_existing_captum_call_on_a_batch():
    model, dataset = GraphNet().eval(), make_dataset(3)
    batch, method = Batch.from_data_list(dataset), IntegratedGradients(model)
    scores, delta = method.attribute(
        batch.x, None, [0, 2, 1], (batch.edge_index, batch.batch), return_convergence_delta=True
    )
    assert_close(scores, method.attribute(batch, target=[0, 2, 1], wrt="node_features"))
    assert_close(delta, torch.zeros(3), atol=1e-6, rtol=0)


def test_features_and_nodes_against_autograd():
    layer, graph = gnn.GINEConv(nn.Linear(D, 2)), make_graph()
    graph.edge_attr = torch.randn(graph.num_edges, D)

    def model(x, edge_index, edge_attr):
        return layer(x, edge_index, edge_attr).sin().sum(0)

    x, edge_attr = graph.x.clone().requires_grad_(), graph.edge_attr.clone().requires_grad_()
    model(x, graph.edge_index, edge_attr)[1].backward()
    method = InputXGradient(model)
    scores = method.attribute(graph, 1, wrt=("edge_features", "node_features"))
    assert_close(scores, (edge_attr.grad * graph.edge_attr, x.grad * graph.x))
    assert_close(method.attribute(graph, 1, wrt="nodes"), (x.grad * graph.x).sum(1))
    masks = GNNExplainer(model, task="multiclass", steps=6).attribute(
        graph, wrt=("edges", "nodes", "node_features", "edge_features")
    )
    assert [mask.shape for mask in masks] == [(28,), (9,), (9, D), (28, D)]
    with pytest.raises(InputError, match="no edge features"):
        Saliency(GraphNet()).attribute(make_graph(), wrt="edge_features")


@pytest.mark.parametrize("dtype", [torch.long, torch.float64])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_codes_are_attributed_after_their_embedding(shape, dtype):
    atoms, bonds, layer = nn.Embedding(5, D), nn.Embedding(5, D), gnn.GINEConv(nn.Linear(D, 2))
    graph = make_graph()
    graph.x = torch.randint(5, (9, *shape)).to(dtype)
    graph.edge_attr = torch.randint(5, (28, *shape)).to(dtype)

    def embed(table, codes, gate):
        columns = codes.long().view(len(codes), -1)
        return sum(table(columns[:, i]) * gate[:, i, None] for i in range(columns.shape[1]))

    def model(x, edge_index, edge_attr, gates=None):
        gates = gates or [torch.ones(len(x), 2), torch.ones(len(edge_attr), 2)]
        hidden = layer(embed(atoms, x, gates[0]), edge_index, embed(bonds, edge_attr, gates[1]))
        return hidden.sin().sum(0)

    gates = [torch.ones(count, *shape or (1,), requires_grad=True) for count in (9, 28)]
    model(graph.x, graph.edge_index, graph.edge_attr, gates)[0].backward()
    scores = InputXGradient(model).attribute(graph, 0, wrt=("node_features", "edge_features"))
    assert_close(scores, tuple(gate.grad.view(-1, *shape) for gate in gates))
    assert_close(InputXGradient(model).attribute(graph, 0, wrt="nodes"), gates[0].grad.sum(1))
    _, delta = IntegratedGradients(model).attribute(
        graph, target=0, wrt="node_features", n_steps=500, return_convergence_delta=True
    )
    assert delta.abs() < 2e-2


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("masking", ["delete", "message"])
@pytest.mark.parametrize("layer", [*LAYERS, lambda i, o: gnn.SAGEConv(i, o, "max")])
def test_a_sparse_adjacency_has_a_score_per_stored_value(layer, masking, layout):
    model, dataset, sparse = GraphNet(layer), make_dataset(2), []
    for graph in dataset:
        shape = (graph.num_nodes,) * 2
        matrix = torch.sparse_coo_tensor(
            graph.edge_index.flip(0), torch.ones(graph.num_edges), shape
        )
        graph.edge_index = matrix.coalesce().indices().flip(0)
        sparse.append(Data(x=graph.x, adj_t=matrix.coalesce().to_sparse(layout=layout)))
    method = IntegratedGradients(model, masking=masking)
    options = {"n_steps": 6, "internal_batch_size": 2}
    assert_close(method.attribute(sparse, **options), method.attribute(dataset, **options))


def test_captum_algorithms_run_on_a_masked_model():
    model, graph = GraphNet().eval(), make_graph()
    masked, ones = MaskedModel(model, graph), torch.ones(1, graph.num_edges)
    ablated = captum.attr.FeatureAblation(masked).attribute(
        ones, target=1, perturbations_per_eval=5
    )
    for edge in (0, 7):
        others = graph.edge_index[:, torch.arange(graph.num_edges) != edge]
        drop = model(graph.x, graph.edge_index) - model(graph.x, others)
        assert_close(ablated[0, edge], drop[0, 1])
    weights = torch.rand(3, graph.num_edges)
    for name in ("Saliency", "InputXGradient", "IntegratedGradients"):
        stock = getattr(captum.attr, name)(masked)
        expected = stock.attribute(weights.clone().requires_grad_(), target=[0, 1, 2])
        ours = getattr(attr, name)(masked).attribute(weights, target=[0, 1, 2])
        assert_close(ours, expected, atol=1e-6, rtol=0)


def test_captum_wrappers_and_metrics_take_our_classes():
    masked = MaskedModel(NodeNet(), make_graph(), index=2)
    ones, results = torch.ones(1, masked.num_edges), []
    for method in (Saliency(masked), captum.attr.Saliency(masked)):
        torch.manual_seed(0)
        smooth = captum.attr.NoiseTunnel(method).attribute(ones, nt_samples=4, target=1)
        results.append((smooth, captum.metrics.sensitivity_max(method.attribute, ones, target=1)))
    assert_close(*results)
    assert results[0][0].isfinite().all()


@pytest.mark.parametrize("wrt", ["edges", "node_features"])
@pytest.mark.parametrize("method", [Saliency, IntegratedGradients])
@pytest.mark.parametrize("kind", [gnn.GCNConv, gnn.GATConv, gnn.SAGEConv])
def test_32_bit_edges_score_as_64_bit_ones(kind, method, wrt):
    graph = make_graph()
    layer = kind(graph.num_features, 16)

    def model(x, edge_index):
        return layer(x, edge_index).tanh().sum(0)

    narrow = graph.clone().update({"edge_index": graph.edge_index.int()})
    explain = method(model).attribute
    assert_close(explain(narrow, target=0, wrt=wrt), explain(graph, target=0, wrt=wrt))
    assert subgraph(narrow, explain(narrow, target=0)).edge_index.dtype == torch.int32


def test_a_model_that_narrows_its_edges_to_32_bits():
    def summing(dtype):
        return lambda x, edge_index: gnn.SimpleConv()(x, edge_index.to(dtype)).tanh().sum(0)

    graph = make_graph()
    narrow, wide = (Saliency(summing(t)).attribute(graph, 0) for t in (torch.int32, torch.int64))
    assert_close(narrow, wide)
