"""What one call leaves for the next must save passes, and never show in a result."""

import gc
import pickle
import weakref
from copy import deepcopy
from functools import partial

import dgl
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData

from captum_graph.attr import TAGE, GradCam, IntegratedGradients, PGExplainer, Saliency
from captum_graph.backend import backend_called
from captum_graph.errors import InputError, SlowPathWarning, UnsupportedModelError
from captum_graph.metrics import fidelity
from captum_graph.testing import check_model
from helpers import FEATURES as D
from helpers import random_edges
from zoo import METHODS, GraphNet, NodeNet, explainer, make_dataset, make_graph, path

TASK = {"task": "multiclass"}
FORTH, BACK = ("a", "to", "b"), ("b", "to", "a")


class Gated(nn.Module):
    """While its gate is shut, one relation cannot affect the output."""

    def __init__(self):
        super().__init__()
        self.conv = gnn.HeteroConv({key: gnn.SAGEConv(D, 3) for key in (FORTH, BACK)})
        self.gate, self.floor, self.options = nn.Parameter(torch.zeros(())), 0.0, {"floor": 0.0}

    def forward(self, x_dict, edge_index_dict, batch_dict):
        rows = self.conv(x_dict, edge_index_dict)
        a, b = (gnn.global_add_pool(rows[key].tanh(), batch_dict[key]) for key in "ab")
        return a + (self.gate + self.floor + self.options["floor"]) * b


def two_types():
    graph = HeteroData()
    graph["a"].x, graph["b"].x = torch.randn(2, 9, D)
    graph[FORTH].edge_index, graph[BACK].edge_index = (random_edges(9, 14, s) for s in (0, 1))
    return graph


def step(model, fused=False):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=fused).step()


CHANGES = {
    "training": step,
    "fused training": lambda model: step(model, fused=True),
    "data": lambda model: model.gate.data.fill_(1),
    "new parameter": lambda model: setattr(model, "gate", nn.Parameter(torch.ones(()))),
    "setting": lambda model: setattr(model, "floor", 1.0),
}


@pytest.mark.parametrize("reused", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_relation_that_comes_to_matter(change, reused):
    model, graph = Gated(), two_types()
    method = Saliency(model)
    assert not method.attribute(graph, 0)[FORTH].any()
    CHANGES[change](model)
    scores = (method if reused else Saliency(model)).attribute(graph, 0)
    assert scores[FORTH].all()
    assert_close(scores, Saliency(deepcopy(model)).attribute(graph, 0))


def test_a_new_explainer_sees_any_change():
    model, graph = Gated(), two_types()
    Saliency(model).attribute(graph, 0)
    model.options["floor"] = 1.0
    assert Saliency(model).attribute(graph, 0)[FORTH].all()


@pytest.mark.parametrize("nodes", [40, 5000])
def test_a_metric_sees_the_reach_shrink(nodes):
    def model(x, edge_index):
        for layer in layers:
            x = layer(x, edge_index).tanh()
        return x

    layers = [gnn.SAGEConv(D, D)] * 3
    graph = Data(x=torch.randn(nodes, D), edge_index=torch.randint(nodes, (2, 4 * nodes)))
    given = {"inputs": graph, "scores": torch.rand(4 * nodes), "index": [1, 2, 3], **TASK}
    fidelity(model, **given, fraction=0.5)
    del layers[1:]
    assert_close(*(fidelity(m, **given, fraction=0.5) for m in (model, partial(model))))


def test_a_layer_that_masks_cannot_follow_takes_the_place_of_another():
    model, graph = GraphNet("SAGE"), make_graph()
    method = Saliency(model)
    method.attribute(graph)
    model.nodes.layers[1].aggr_module = gnn.aggr.MedianAggregation(fill_value=0.0)
    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        method.attribute(graph)


@pytest.mark.parametrize("kind", [TAGE, PGExplainer])
def test_a_fitted_explainer_refuses_a_model_that_was_trained_on(kind):
    model, dataset = GraphNet(), make_dataset()
    attribute = explainer(kind.__name__, model, dataset)
    attribute(dataset)
    step(model, fused=True)
    with pytest.raises(InputError, match="weights differ"):
        attribute(dataset)


def passes_of(model, work):
    """The number of nodes in each pass."""
    sizes = []
    with model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        work()
    return sizes


def test_metrics_and_new_explainers_repeat_neither_checks_nor_the_whole_pass():
    model, nodes = NodeNet(), 5000
    graph = Data(x=torch.randn(nodes, D), edge_index=torch.randint(nodes, (2, 2 * nodes)))
    assert len(passes_of(model, lambda: Saliency(model).attribute(graph, index=0))) > 15
    for work in (
        lambda: Saliency(model).attribute(graph, index=1),
        lambda: fidelity(model, graph, torch.rand(2 * nodes), index=2, **TASK),
    ):
        sizes = passes_of(model, work)
        assert len(sizes) <= 6 and max(sizes) < nodes
    assert len(passes_of(model, lambda: check_model(model, graph, index=0))) > 15


def test_one_pass_gives_a_gradient_and_checks_its_crop():
    model, graph = NodeNet(), make_graph(30, 45)
    method = Saliency(model)
    first = method.attribute(graph, index=3)
    assert len(passes_of(model, lambda: assert_close(method.attribute(graph, index=3), first))) == 1


def test_switching_to_train_mode_does_not_count_as_a_change():
    model, graph = GraphNet().eval(), make_graph()
    method = Saliency(model)
    method.attribute(graph)
    assert len(passes_of(model.train(), lambda: method.attribute(graph))) == 1


class SelfLimiting(nn.Module):
    """Each pass writes to its weights: to the rows that it looks up, and through ``data``."""

    def __init__(self):
        super().__init__()
        self.kinds, self.net = nn.Embedding(40, D, max_norm=1.0), GraphNet()

    def forward(self, x, edge_index, batch):
        self.net.head[1].weight.data.clamp_(min=0)
        return self.net(self.kinds(x), edge_index, batch)


def test_what_a_model_writes_to_its_parameters_is_undone():
    model, dataset = SelfLimiting().eval(), make_dataset()
    for number, graph in enumerate(dataset):
        graph.x = torch.randint(5, (graph.num_nodes,)) + 5 * number
    before, learned = deepcopy(model), PGExplainer(model, steps=4, **TASK).fit(dataset[:3])
    for graphs in (dataset[3:], dataset[:1], dataset):
        scores = Saliency(model).attribute(graphs)
        assert_close(scores, Saliency(deepcopy(before)).attribute(graphs))
        fidelity(model, graphs, learned.attribute(graphs), **TASK)
        assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)


class LowRank(nn.Linear):
    """Adds its update to its weight in eval mode, and takes it out again in train mode."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.update, self.merged = nn.Parameter(torch.randn(outputs, inputs)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.update.data if mode else self.update.data
            self.merged = not mode
        return super().train(mode)


def test_what_eval_does_to_the_weights_is_undone():
    model, graph = GraphNet(lambda i, o: gnn.GINConv(LowRank(i, o))), make_graph()
    before, method = deepcopy(model), Saliency(model)
    for _ in range(2):
        assert_close(method.attribute(graph), Saliency(deepcopy(before).eval()).attribute(graph))
        assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)


def test_a_buffer_that_a_pass_registers_is_removed():
    model = GraphNet()
    model.nodes.register_forward_hook(lambda nodes, _, rows: nodes.register_buffer("last", rows))
    Saliency(model).attribute(make_graph())
    assert not hasattr(model.nodes, "last")


def test_buffers_that_have_no_sum():
    model, graph = GraphNet(), make_graph()
    model.register_buffer("bounds", torch.tensor([-torch.inf, torch.inf]))
    model.register_buffer("absent", torch.ones(2, device="meta"))
    model.register_buffer("narrow", torch.ones(2).to(torch.float8_e4m3fn))
    method = Saliency(model)
    method.attribute(graph)
    assert len(passes_of(model, lambda: method.attribute(graph))) == 1


def test_modules_that_a_pass_makes_do_not_count_as_changes():
    net, graph = GraphNet(), make_graph()
    method = Saliency(lambda x, edge_index: nn.Tanh()(net(x, edge_index)))
    method.attribute(graph)
    assert len(passes_of(net, lambda: method.attribute(graph))) == 1


def test_each_new_explainer_warns_of_a_slow_path():
    net = NodeNet()

    def model(x, edge_index):
        return net(x - x.mean(0), edge_index)

    for _ in range(2):
        with pytest.warns(SlowPathWarning, match="whole graph"):
            Saliency(model).attribute(make_graph(), index=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("level", ["graph", "node"])
def test_history_shows_in_no_score(method, level):
    model, graph = (GraphNet if level == "graph" else NodeNet)(), make_graph(30, 45)
    where = {"index": [3, 8]} if level == "node" else {}
    first, *later = (explainer(method, model, graph, level)(graph, **where) for _ in range(3))
    assert_close(later, [first, first], atol=0, rtol=0)


EDITS = {
    "near features": lambda graph: graph.x.numpy().__setitem__(11, 3.0),
    "features beyond the reach": lambda graph: graph.x.numpy().__setitem__(13, 3.0),
    "edges": lambda graph: graph.edge_index.numpy().__setitem__((0, 18), 25),
    "edge order": lambda graph: graph.edge_index.data.copy_(graph.edge_index.flip(1)),
}
"""None of them changes a tensor's version."""


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("method", ["Saliency", "GradCam", "TAGE", "PGExplainer"])
def test_a_graph_that_is_edited_between_calls(method, edit):
    model, graph = NodeNet("SAGE"), path(30)
    attribute, fresh = (explainer(method, m, graph, "node") for m in (model, deepcopy(model)))
    for node in (4, 5, 10):
        attribute(graph, index=node)
    EDITS[edit](graph)
    assert_close(attribute(graph, index=10), fresh(graph.clone(), index=10))


@pytest.mark.parametrize("method", ["GradCam", "TAGE", "PGExplainer"])
def test_embeddings_are_kept_from_the_second_call(method):
    model, graph = NodeNet(), path(30)
    attribute = explainer(method, model, graph, "node")
    first, _ = attribute(graph, index=4), attribute(graph, index=5)
    assert max(passes_of(model, lambda: assert_close(attribute(graph, index=4), first))) < 30


def test_kept_embeddings_follow_a_change_that_no_stamp_sees():
    net, graph, scale = NodeNet(), path(30), [1.0]

    def model(x, edge_index):
        return net(x * scale[0], edge_index)

    method = GradCam(model)
    for node in (4, 5, 10):
        method.attribute(graph, 0, index=node)
    scale[0] = -2.0
    expected = GradCam(lambda g: model(g.x, g.edge_index)).attribute(graph, "all", index=10)
    assert_close(method.attribute(graph, "all", index=10), expected)


@pytest.mark.parametrize("as_function", [False, True])
def test_nothing_keeps_a_model_or_a_graph_alive(as_function):
    def run(net, graph):
        model = (lambda g: net(g.x, g.edge_index)) if as_function else net
        scores = GradCam(model).attribute(graph, index=0)
        fidelity(model, graph, scores, index=0, **TASK)
        return model

    net, graph = NodeNet(), make_graph()
    model = run(net, graph)
    of_graph = [weakref.ref(each) for each in (graph, graph.x, graph.edge_index)]
    of_model = [weakref.ref(each) for each in (model, net, *net.parameters())]
    del graph
    gc.collect()
    assert all(reference() is None for reference in of_graph)
    del model, net
    gc.collect()
    assert all(reference() is None for reference in of_model)


def test_a_used_explainer_can_be_pickled():
    method, graph = GradCam(NodeNet()), make_graph()
    scores = [method.attribute(graph, index=1) for _ in range(2)]
    assert_close(pickle.loads(pickle.dumps(method)).attribute(graph, index=1), scores[0])


@pytest.mark.parametrize("hidden", [False, True])
def test_statistics_that_move_even_in_eval_mode_are_put_back(hidden):
    class Stubborn(nn.BatchNorm1d):
        def train(self, mode=True):
            return self

    net, norm, graph = NodeNet(), Stubborn(3), make_graph()
    holder = [[norm]] if hidden else [norm]

    def model(x, edge_index):
        return (holder[0][0] if hidden else holder[0])(net(x, edge_index)).tanh().sum(0)

    before, method = deepcopy(norm.state_dict()), Saliency(model)
    for each in (method, method, Saliency(model)):
        each.attribute(graph)
        assert_close(norm.state_dict(), before)


class CachingPaths(nn.Module):
    """Keeps the metapaths of the last graph that it saw, as DGL's example of HAN does."""

    def __init__(self):
        super().__init__()
        self.graph, self.paths = None, {}

    def forward(self, g):
        if self.graph is not g:
            self.graph = g
            self.paths["aba"] = dgl.metapath_reachable_graph(g, ["ab", "ba"])
        return {"a": dgl.ops.copy_u_sum(self.paths["aba"], g.nodes["a"].data["feat"]).tanh()}


def test_a_cache_in_a_dict_is_put_back():
    pairs = torch.randint(20, (2, 30))
    graph = dgl.heterograph(
        {("a", "ab", "b"): tuple(pairs), ("b", "ba", "a"): tuple(pairs.flip(0))}, {"a": 20, "b": 20}
    )
    graph.nodes["a"].data["feat"] = torch.randn(20, 2)
    model = CachingPaths()
    expected = model(graph)
    scores = IntegratedGradients(model).attribute(graph, target=0, index=("a", pairs[0, 0]))
    assert_close(sum(map(torch.sum, scores.values())), expected["a"][pairs[0, 0], 0])
    assert_close(model(graph), expected)
    Saliency(unused := CachingPaths()).attribute(graph, index=("a", pairs[0, 0]))
    assert not unused.paths


@pytest.mark.parametrize("backend", ["pyg", "dgl"])
def test_a_masked_pass_is_freed_without_a_collection(backend):
    edges, x, passes = random_edges(9, 20), torch.randn(9, D), []

    def model(g):
        if backend == "dgl":
            rows = dgl.ops.copy_u_sum(g, g.ndata["feat"])
        else:
            rows = gnn.SimpleConv()(g.x, g.edge_index)
        passes.append(weakref.ref(rows))
        return rows.tanh().sum(0)

    graph = backend_called(backend).from_tensors(edges, x)
    gc.disable()
    try:
        Saliency(model).attribute(graph)
        assert passes and not any(each() is not None for each in passes)
    finally:
        gc.enable()
