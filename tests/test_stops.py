"""What a model does to stop gradients changes none of its outputs, and so none of its scores."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from dgl.nn import GraphConv
from torch import nn
from torch.testing import assert_close
from torch_geometric.utils import scatter

from captum_graph.attr import TAGE, IntegratedGradients, PGExplainer, Saliency
from captum_graph.errors import SlowPathWarning, UnsupportedModelError
from helpers import FEATURES as D
from test_fast_paths import fused
from twins import on_dgl
from zoo import METHODS, GraphNet, NodeNet, explainer, make_dataset, make_graph

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")
STOPS = {
    "none": lambda run: run(),
    "no_grad": lambda run: torch.no_grad()(run)(),
    "inference_mode": lambda run: torch.inference_mode()(run)().clone(),
    "detach": lambda run: run().detach(),
    "data": lambda run: run().data,
    "in place": lambda run: run().clone().detach_().requires_grad_(False),
    "tensor": lambda run: torch.tensor(run(), dtype=torch.float64),
    "new_tensor": lambda run: torch.ones(1).new_tensor(run()),
    "Variable": lambda run: torch.autograd.Variable(run().data, requires_grad=True),
    "deepcopy": lambda run: deepcopy(run().detach()),
    "detached copy": lambda run: run().detach().cpu().clone().mul_(2) / 2,
}


class HalfFrozen(nn.Module):
    """A frozen encoder beside a layer that was trained."""

    def __init__(self, stop):
        super().__init__()
        torch.manual_seed(0)
        self.stop, self.frozen, self.trained = stop, NodeNet("GAT"), gnn.GCNConv(D, 3)

    def forward(self, x, edge_index, batch):
        rows = self.trained(x, edge_index) + STOPS[self.stop](lambda: self.frozen(x, edge_index))
        return gnn.global_max_pool(rows.tanh(), batch)


@pytest.mark.parametrize("stop", ["no_grad", "inference_mode", "detach"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method(method, stop):
    dataset = make_dataset()
    assert_close(*(explainer(method, HalfFrozen(each))(dataset) for each in (stop, "none")))


@pytest.mark.parametrize("wrt", ["edges", "nodes", "node_features"])
@pytest.mark.parametrize("stop", list(STOPS)[1:])
def test_every_kind_of_stop(stop, wrt):
    def scores(stop):
        method = IntegratedGradients(HalfFrozen(stop))
        return method.attribute(make_dataset(), n_steps=6, internal_batch_size=6, wrt=wrt)

    assert_close([scores(stop), fused(lambda: scores(stop))[0]], [scores("none")] * 2)
    assert torch.is_grad_enabled()
    with torch.inference_mode():
        assert torch.ones(1).is_inference()


@pytest.mark.parametrize("stop", ["no_grad", "detach"])
def test_with_probabilities(stop):
    def scores(stop):
        net = HalfFrozen(stop)
        options = {"task": "multiclass", "probabilities": True}
        method = Saliency(lambda g: net(g.x, g.edge_index, g.batch).softmax(1), **options)
        return method.attribute(make_dataset())

    assert_close(scores(stop), scores("none"))


@pytest.mark.parametrize("stop", list(STOPS)[1:])
def test_in_a_head(stop):
    dataset, frozen = make_dataset(), nn.Linear(3, 3)
    tage = TAGE(GraphNet(), steps=4, width=8).fit(dataset)

    def scores(stop):
        return tage.attribute(dataset, 0, head=lambda z: z.sin() + STOPS[stop](lambda: frozen(z)))

    assert_close(scores(stop), scores("none"))


@pytest.mark.filterwarnings("ignore:.*one at a time")
@pytest.mark.parametrize("stop", ["no_grad", "detach", "numpy"])
@pytest.mark.parametrize("method", ["Saliency", "GNNExplainer", "features", "fit"])
def test_in_a_branch_that_only_a_later_graph_takes(method, stop):
    net, dataset = NodeNet(), [*make_dataset(9), make_graph(30, 40)]

    def scores(through):
        def model(x, edge_index):
            rows = net(x, edge_index)
            return (rows + through(lambda: rows.sin()) if len(x) == 30 else rows).tanh().sum(0)

        if method == "fit":  # An iterator, which is not shuffled.
            fitted = PGExplainer(model, task="multiclass", steps=8, width=8).fit(iter(dataset))
            return fitted.attribute(dataset)
        if method == "features":
            return Saliency(model).attribute(dataset, 0, wrt="node_features")
        return explainer(method, model)(dataset, internal_batch_size=1)

    if stop == "numpy":
        with pytest.raises(UnsupportedModelError, match="outside torch"):
            scores(lambda run: torch.from_numpy(run().detach().numpy()))
    else:
        assert_close(scores(STOPS[stop]), scores(STOPS["none"]))


@pytest.mark.parametrize("wrt", ["edges", "node_features"])
@pytest.mark.parametrize("layer", ["GCN", "GAT"])
def test_the_libraries_own_calls_do_not_count(layer, wrt):
    method = Saliency(GraphNet(layer))
    fused(lambda: method.attribute(make_dataset(), wrt=wrt))
    (profile,) = method._subject.profiles.values()
    assert not profile.gaps.stops and not profile.gaps.leaks


def test_on_dgl():
    layer, graph = GraphConv(D, 3), on_dgl(make_graph())

    def scores(stop):
        def model(graph, feat):
            return (feat[:, :3] + STOPS[stop](lambda: layer(graph, feat))).tanh().sum(0)

        return Saliency(model).attribute(graph, 0, wrt=("edges", "node_features"))

    assert_close([scores("detach"), scores("no_grad")], [scores("none")] * 2)


@pytest.mark.parametrize(
    "estimator", [lambda a: a + (a.round() - a).detach(), lambda a: a.round() - a.detach() + a]
)
def test_straight_through_estimators_stay(estimator):
    net, graph = NodeNet(), make_graph()

    def model(x, edge_index):
        return estimator(5 * net(x, edge_index)).sin().sum(0)

    x = graph.x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(x, graph.edge_index)[0], x)
    assert expected.any()
    assert_close(Saliency(model).attribute(graph, 0, abs=False, wrt="node_features"), expected)


def test_a_softmax_with_a_detached_peak():
    graph = make_graph(kind="directed")

    def scores(stop):
        def model(x, edge_index):
            source, target = edge_index
            logits = 20 * (x[source] * x[target]).sum(1, keepdim=True)
            peak = scatter(stop(logits), target, dim_size=len(x), reduce="max")
            odds = (logits - peak[target]).exp()
            shares = odds / scatter(odds, target, dim_size=len(x))[target]
            return scatter(shares * x[source], target, dim_size=len(x)).sin().sum(0)

        options = {"n_steps": 400, "return_convergence_delta": True}
        return IntegratedGradients(model).attribute(graph, target=0, **options)

    values, delta = scores(lambda logits: logits.detach())
    assert delta.abs() < 1e-3 * values.abs().sum()


class Monitored(GraphNet):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x, edge_index, batch=None):
        with torch.no_grad():
            self.head[1].weight.clamp_(-5, 5)
        outputs = super().forward(x, edge_index, batch)
        self.shown = outputs.detach().cpu().numpy(), np.asarray(outputs.data)
        self.average += outputs.detach().mean(0)
        with torch.no_grad():
            self.average[0] = outputs.max()
        return outputs


@pytest.mark.parametrize("method", ["Saliency", "GNNExplainer"])
def test_a_model_that_keeps_records(method):
    model, plain, dataset = Monitored(), GraphNet(), make_dataset()
    plain.load_state_dict(model.state_dict(), strict=False)
    assert_close(explainer(method, model)(dataset), explainer(method, plain)(dataset))
    assert not model.average.requires_grad and not model.average.any()


LEAKS = {
    "numpy": lambda rows: torch.from_numpy(np.sin(rows.detach().numpy())),
    "array": lambda rows: torch.as_tensor(np.tanh(np.asarray(rows.detach()))),
    "tolist": lambda rows: torch.tensor(rows.tolist()),
    "item": lambda rows: rows / rows.norm().item() * 5,
}


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("method", sorted({*METHODS} - {"GradCam"}))
def test_a_part_that_is_computed_outside_torch(method, leak):
    net, graph = NodeNet(), make_graph()

    def model(x, edge_index):
        rows = net(x, edge_index)
        return (rows / 4 + LEAKS[leak](rows)).square().sum(0)

    if method in ("Occlusion", "ShapleyValues", "SubgraphX", "LinearTAGE"):
        assert explainer(method, model, graph)(graph).any()
    else:
        with pytest.raises(UnsupportedModelError, match="outside torch"):
            explainer(method, model, graph)(graph)


@pytest.mark.parametrize("wrt", ["edges", "node_features"])
def test_numpy_may_choose_and_stabilise(wrt):
    net, graph = NodeNet(), make_graph()

    def scores(order, peak):
        def model(x, edge_index):
            odds = ((rows := net(x, edge_index)) - peak(rows)).exp()
            return (odds / odds.sum())[order(rows[:, 0])[:4]].sum(0)

        return Saliency(model).attribute(graph, 0, wrt=wrt)

    outside = scores(lambda v: v.detach().numpy().argsort(), lambda rows: rows.max().item())
    assert_close(outside, scores(torch.argsort, torch.max))


@pytest.mark.parametrize("duplicate", [deepcopy, torch.tensor, torch.asarray])
def test_masks_follow_a_copy_of_the_edges(duplicate):
    net, graph = GraphNet(), make_graph()
    scores = Saliency(lambda x, edge_index: net(x, duplicate(edge_index))).attribute(graph)
    assert_close(scores, Saliency(net).attribute(graph))


def test_a_pass_that_cannot_be_recorded():
    net, graph = NodeNet(), make_graph()

    def scores(mapped):
        def model(x, edge_index):
            return mapped(torch.sin)(net(x, edge_index)).sum(0)

        return explainer("GNNExplainer", model)(graph)

    with pytest.warns(SlowPathWarning, match="could not be replayed"):
        assert_close(scores(torch.vmap), scores(lambda function: function))
