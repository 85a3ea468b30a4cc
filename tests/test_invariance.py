"""Batching and side effects on awkward models. test_checks.py has the general properties."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader

from captum_graph.attr import GNNExplainer, IntegratedGradients, Saliency, ShapleyValues
from captum_graph.errors import InputError, SlowPathWarning, UnsupportedModelError
from zoo import LAYERS, METHODS, GraphNet, NodeNet, explainer, make_dataset, make_graph

CLOSE = {"atol": 1e-6, "rtol": 0}
pytestmark = pytest.mark.filterwarnings("ignore:the model's output does not depend")


@cache
def prepared(method, layer):
    return explainer(method, GraphNet(layer))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("method", METHODS)
def test_the_librarys_own_layers_in_a_list_a_loader_and_a_batch(method, layer):
    attribute, dataset, size = prepared(method, layer), make_dataset(4), 3
    alone = [attribute(graph) for graph in dataset]
    assert [len(scores) for scores in alone] == [graph.num_edges for graph in dataset]
    assert_close(attribute(dataset), alone, **CLOSE)
    assert_close(attribute(dataset, internal_batch_size=size), alone, **CLOSE)
    assert_close(attribute(DataLoader(dataset, batch_size=size)), alone, **CLOSE)
    batch = Batch.from_data_list(dataset)
    assert_close(attribute(batch, internal_batch_size=size), torch.cat(alone), **CLOSE)


@pytest.mark.parametrize("method", METHODS)
def test_32_copies_each_score_as_the_graph_alone(method):
    attribute, graph = prepared(method, "GCN"), make_graph()
    scores = attribute(Batch.from_data_list([graph] * 32))
    assert_close(scores.view(32, -1), attribute(graph).expand(32, -1), **CLOSE)


def test_a_batch_whose_edges_are_not_grouped_by_graph():
    model, batch = GraphNet(), Batch.from_data_list(make_dataset())
    expected = Saliency(model, undirected=False).attribute(batch)
    order = torch.randperm(batch.num_edges)
    batch.edge_index = batch.edge_index[:, order]
    scores = Saliency(model, undirected=False).attribute(batch, internal_batch_size=2)
    assert_close(scores, expected[order])


@pytest.mark.parametrize("flaw", ["no batch", "batch statistics"])
def test_a_model_that_mixes_graphs_runs_them_one_at_a_time(flaw):
    nodes, norm = NodeNet(), nn.BatchNorm1d(3, track_running_stats=False)
    model = {
        "no batch": lambda x, edge_index: nodes(x, edge_index).mean(0),
        "batch statistics": lambda x, edge_index, batch: gnn.global_max_pool(
            norm(nodes(x, edge_index)), batch
        ),
    }[flaw]
    dataset = make_dataset()
    with pytest.warns(SlowPathWarning, match="one at a time") as caught:
        scores = IntegratedGradients(model).attribute(dataset, n_steps=5)
    assert len(caught) == 1
    assert_close(scores, [IntegratedGradients(model).attribute(g, n_steps=5) for g in dataset])


class Unruly(GraphNet):
    """Writes to its input, keeps state, and fails on cue."""

    def __init__(self):
        super().__init__(lambda i, o: gnn.GCNConv(i, o, cached=True))
        self.calls, self.fails_at = [], None

    def forward(self, data):
        self.calls.append(self.training)
        if len(self.calls) == self.fails_at:
            raise KeyboardInterrupt
        data.x *= 2
        self.last = data.x
        return super().forward(
            F.dropout(data.x, training=self.training), data.edge_index, data.batch
        )


def snapshot(model, dataset):
    return {
        "weights": copy.deepcopy(model.state_dict()),
        "graphs": [copy.deepcopy(graph.to_dict()) for graph in dataset],
        "generator": torch.get_rng_state(),
    }, [
        (m.training, {k: id(v) for k, v in vars(m).items()}, len(m._forward_hooks))
        for m in model.modules()
    ] + [(p.grad, p.requires_grad) for p in model.parameters()]


@pytest.mark.parametrize("masking", ["delete", "message"])
@pytest.mark.parametrize("fails_at", [None, 1, 4, 7])
@pytest.mark.parametrize("method", METHODS)
def test_nothing_is_changed(method, fails_at, masking):
    model, dataset = Unruly().train(), make_dataset()
    model(make_graph(seed=50))  # Fills the cache from another graph.
    model.norm.eval()
    model.calls.clear()
    model.fails_at = fails_at
    values, state = snapshot(model, dataset)
    try:
        explainer(method, lambda g: model.forward(g), dataset, masking=masking)(DataLoader(dataset))
    except KeyboardInterrupt:
        assert fails_at
    else:
        assert not fails_at
    assert not any(model.calls)
    assert_close(snapshot(model, dataset)[0], values, atol=0, rtol=0)
    assert snapshot(model, dataset)[1] == state
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_bad_index_leaves_the_model_in_train_mode():
    model = NodeNet().train()
    with pytest.raises(InputError, match="node 99"):
        Saliency(model).attribute(make_graph(), index=99)
    assert all(module.training for module in model.modules())


def test_a_module_that_only_a_call_reveals_is_put_in_eval_mode():
    holder = type("Holder", (), {})()
    holder.model, graph = GraphNet().train(), make_graph()
    scores = Saliency(lambda g: holder.model(g.x, g.edge_index)).attribute(graph)
    assert holder.model.training
    assert_close(scores, Saliency(holder.model.eval()).attribute(graph))


def test_a_model_that_stays_random_is_refused():
    model = GraphNet()
    with pytest.raises(UnsupportedModelError, match="different outputs"):
        Saliency(lambda g: model(F.dropout(g.x), g.edge_index)).attribute(make_graph())


def test_calls_are_independent_in_any_order():
    model, graph = GraphNet(), make_graph()
    forwards = {method: explainer(method, model)(graph) for method in METHODS}
    backwards = {method: explainer(method, model)(graph) for method in reversed(METHODS)}
    assert_close(forwards, backwards, atol=0, rtol=0)


def test_the_seed_argument_matters():
    model, graph = GraphNet(), make_graph()
    first, second = (
        GNNExplainer(model, task="multiclass", seed=s).attribute(graph) for s in (0, 1)
    )
    assert not torch.equal(first, second)


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("method", METHODS)
def test_gradients_may_be_off_outside(method, off):
    model = GraphNet()
    expected = explainer(method, model)(make_graph())
    with off():
        scores = explainer(method, model)(make_graph())
    assert_close(scores, expected)
    assert not scores.requires_grad


def test_gradients_may_be_off_inside():
    model, graph = GraphNet(), make_graph()
    frozen = torch.no_grad()(lambda g: model(g.x, g.edge_index, g.batch))
    assert_close(Saliency(frozen).attribute(graph), Saliency(model).attribute(graph))
    with pytest.raises(UnsupportedModelError, match="no gradient flows"):
        Saliency(lambda g: torch.tensor(model(g.x, g.edge_index).tolist())).attribute(graph)


def test_shapley_values_of_graphs_with_more_edges_than_coalitions_share_passes():
    method = ShapleyValues(GraphNet(), task="multiclass")
    dataset = [make_graph(nodes, 2 * nodes, nodes) for nodes in (3, 9, 20, 45)]
    alone = [method.attribute(graph, n_samples=24) for graph in dataset]
    assert_close(method.attribute(dataset, n_samples=24), alone)
