"""Fused passes and replayed tapes give what the plain path gives, and step aside when they must."""

from importlib import import_module

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree

from captum_graph import MaskedModel
from captum_graph._engine import runner
from captum_graph._replay import deferred, product, tape
from captum_graph.attr import DeepLift, GNNExplainer, GradCam, IntegratedGradients, Saliency
from captum_graph.errors import TooLargeError, UnsupportedModelError
from captum_graph.extending import PlainAttribution
from captum_graph.masking import EdgeMasks
from captum_graph.metrics import fidelity
from captum_graph.testing import graphs
from helpers import FEATURES as D
from helpers import assert_gradients_match_differences, dense
from test_real_models import READOUTS, MoleculeNet, molecules
from zoo import LAYERS, METHODS, GraphNet, NodeNet, explainer, make_dataset, make_graph

optimise = import_module("captum_graph._replay.optimise")  # A function hides the module.


def fused(function):
    """The result with even the smallest pass treated as a large one, and its sparse products."""
    products, original = [], deferred.aggregate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_FUSED_FROM", 0)
        patch.setattr(deferred, "_LEAST_WIDTH", 1)
        patch.setattr(product, "_DENSE_UP_TO", 0)
        patch.setattr(tape, "_FEW_ROWS", 0)
        patch.setattr(deferred, "aggregate", lambda *args: products.append(1) or original(*args))
        return function(), len(products)


@pytest.mark.parametrize("masking", ["delete", "message"])
@pytest.mark.parametrize("layer", LAYERS)
@given(dataset=st.lists(graphs(), min_size=1, max_size=3), wrt=st.sampled_from(["edges", "nodes"]))
def test_fused_passes_equal_plain_ones(layer, masking, dataset, wrt):
    model = GraphNet(layer)

    def scores():
        return [
            Saliency(model, masking=masking).attribute([make_graph(), *dataset], wrt=wrt),
            IntegratedGradients(model, masking=masking).attribute(
                dataset, n_steps=6, wrt=wrt, internal_batch_size=1
            ),
        ]

    result, products = fused(scores)
    assert products > 0
    assert_close(result, scores(), atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("layer", ["GCN", "GAT"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_the_same_when_fused(method, layer):
    model, graph = NodeNet(layer), make_graph(20, 30)

    def scores():
        return dense(explainer(method, model, graph, "node")(graph, index=[0, 5]))

    assert_close(fused(scores)[0], scores(), atol=1e-6, rtol=0)


def replayed_steps(model, inputs, masking="delete", **call):
    """Compares a replay's outputs and gradients with the model's. ``None`` without a replay."""
    tapes = []

    class Compared(PlainAttribution):
        def _explain(self, chunk):
            tapes.append(replay := chunk.model(calls=100))
            point, results = (torch.rand_like(chunk.inputs) * chunk.inputs).requires_grad_(), []
            for function in (replay, chunk.model()):
                outputs = function(point)
                results.append([outputs, chunk.gradient(outputs.square(), point)])
            assert_close(*results, atol=1e-9, rtol=1e-7)
            return results[0][1][None]

    Compared(model, masking=masking).attribute(inputs, **call)
    return getattr(tapes[0], "steps", None)


def normalised(*layers):
    norm = nn.BatchNorm1d(8)
    for values in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
        values.uniform_(0.5, 1.5)
    return nn.Sequential(*layers, norm)


REWRITTEN = {
    "GAT": (lambda i: gnn.GATConv(i, 4, heads=2), {"shares", "multiply"}),
    "GAT, no loops": (lambda i: gnn.GATConv(i, 4, 2, add_self_loops=False), {"shares"}),
    "GATv2": (lambda i: gnn.GATv2Conv(i, 4, heads=2), {"shares", "gather"}),
    "Transformer": (lambda i: gnn.TransformerConv(i, 4, heads=2), {"dots"}),
    "max": (lambda i: gnn.SAGEConv(i, 8, aggr="max"), {"extreme"}),
    "wide min": (lambda i: gnn.EdgeConv(nn.Linear(2 * i, 16), aggr="min"), {"extreme"}),
    "softmax": (lambda i: gnn.GENConv(i, 8), {"shares"}),
    "own softmax": (
        lambda i: gnn.GeneralConv(i, 8, heads=2, attention=True),
        {"extreme", "scatter_sum", "gather"},
    ),
    "stacked": (lambda i: gnn.ARMAConv(i, 8, num_stacks=2, num_layers=2), {"multiply"}),
    "batch norm": (lambda i: gnn.GINConv(normalised(nn.Linear(i, 8))), {"multiply"}),
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("layer", REWRITTEN)
@pytest.mark.parametrize("masking", ["delete", "message"])
@given(dataset=st.lists(graphs(), max_size=2), wrt=st.sampled_from(["edges", "node_features"]))
def test_replays_equal_plain_passes(masking, layer, large, dataset, wrt):
    make, expected_steps = REWRITTEN[layer]
    width = 16 if layer == "wide min" else 8
    layers = nn.ModuleList([make(D), make(width)])

    def model(x, edge_index, batch):
        # The ReLU makes ties, whose gradient must be shared as torch shares it.
        x = layers[1](layers[0](x, edge_index).relu(), edge_index)
        return gnn.global_max_pool(x.relu(), batch)

    def compare():
        return replayed_steps(model, [make_graph(), *dataset], masking, wrt=wrt)

    names = {step.name for step in (fused(compare)[0] if large else compare())}
    assert "batch_norm" not in names or layer == "softmax"
    assert names >= expected_steps or not large or (wrt, masking) != ("edges", "delete")


@pytest.mark.parametrize("layer", ["GAT", "GAT, no loops", "Transformer", "softmax"])
@pytest.mark.parametrize("size", [1, 60])
@given(graph=graphs(), scale=st.sampled_from([1e-5, 0.3, 1, 3]), seed=st.integers(0, 99))
def test_a_whole_softmax_equals_the_rules_for_its_parts(layer, size, graph, scale, seed):
    conv, generator = REWRITTEN[layer][0](D), torch.Generator().manual_seed(seed)
    graph = Batch.from_data_list([make_graph(), Data(x=graph.x, edge_index=graph.edge_index)])
    masked = MaskedModel(
        lambda x, edge_index: (conv(size * x, edge_index) / size).tanh(), graph, index=[0]
    )
    draws = torch.rand(1, graph.num_edges, generator=generator)
    point = (scale * draws * (draws > 0.2 * (seed % 2))).requires_grad_()

    def derivatives():
        outputs = masked(point)
        (plain,) = torch.autograd.grad(outputs.sum(), point, retain_graph=True)
        (first,) = torch.autograd.grad(outputs.sum(), point, create_graph=True)
        smooth = point.min() > 1e-3  # There is a kink where a node loses its last edge.
        second = torch.autograd.grad(first.sum(), point) if smooth else ()
        return outputs, plain, first, second

    whole = derivatives()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EdgeMasks, "quick_softmax", lambda *_: None)
        assert_close(whole, derivatives(), atol=1e-8, rtol=1e-6)


@pytest.mark.parametrize("size", [1, 5, 100])
@pytest.mark.parametrize("least", [0, 1e-38, 1e-25, 1e-12])
def test_a_whole_softmax_stays_finite_in_single_precision(least, size):
    conv, graph = gnn.TransformerConv(D, 4, heads=2).float(), make_graph()
    graph.x = size * graph.x.float()
    masked = MaskedModel(lambda x, edge_index: conv(x, edge_index).sum(0), graph)
    masks = (torch.rand(40, graph.num_edges) < 0.3).float()
    faint = (masks + least * (torch.rand_like(masks) < 0.5)).requires_grad_()
    outputs = masked(faint)
    if size == 1:
        assert_close(outputs, masked(masks))
    assert (
        outputs.isfinite().all() and torch.autograd.grad(outputs.sum(), faint)[0].isfinite().all()
    )


def test_bond_embeddings_are_summed_from_a_table():
    model, dataset = MoleculeNet(READOUTS["mean"]()), molecules() * 8
    method = IntegratedGradients(model)
    replayed = method.attribute(dataset, n_steps=6, internal_batch_size=len(dataset))
    for profile in method._subject.profiles.values():
        assert profile.replayable
        profile.replayable = False
    assert_close(replayed, method.attribute(dataset, n_steps=6, internal_batch_size=len(dataset)))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def overwriting(table, index):
    rows = table[index]
    table.mul_(0)
    return rows


def out_of_sight(table, index):
    rows = table[index]
    with torch._C.DisableTorchFunction():
        hidden = rows + 0
    return hidden + rows


GATHERS = {
    "custom function": lambda table, index: Doubled.apply(table[index]),
    "table overwritten": overwriting,
    "rows overwritten": lambda table, index: table[index].mul_(2).relu_(),
    "compiled code": out_of_sight,
    "negative positions": lambda table, index: table[index - len(table)],
    "used twice": lambda table, index: (rows := table[index]) * rows.sum(1, keepdim=True),
}


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("method", [Saliency, GradCam])
def test_unusual_gathers(method, gather):
    class Layer(nn.Linear):
        def forward(self, x, edge_index):
            messages = GATHERS[gather](super().forward(x), edge_index[0])
            return messages.new_zeros(len(x), messages.shape[1]).index_add(
                0, edge_index[1], messages
            )

    model, dataset = GraphNet(Layer), make_dataset()

    def scores():
        return method(model).attribute(dataset)

    assert_close(fused(scores)[0], scores())


@pytest.mark.parametrize("then", ["matmul", "linear", "relu"])
@pytest.mark.parametrize("method", [Saliency, DeepLift, IntegratedGradients])
def test_wide_features_are_projected_before_they_are_scaled(method, then):
    class Layer(nn.Linear):
        def forward(self, x, edge_index):
            x = x * (degree(edge_index[0], len(x)) + 1).rsqrt()[:, None]
            x = x.relu() if then == "relu" else x
            x = x @ self.weight.T if then == "matmul" else super().forward(x)
            return x + gnn.SimpleConv()(x, edge_index)

    model, graph = Layer(300, 3), make_graph(20, 30)
    graph.x = torch.randn(20, 300)

    def scores():
        return method(model).attribute(graph, index=[0, 5], wrt=("edges", "nodes"))

    assert_close(fused(scores)[0], scores())


@pytest.mark.parametrize("fuse", [False, True])
def test_linear_layers_move_behind_aggregations_where_that_is_cheaper(fuse, monkeypatch):
    model = gnn.GCN(D, 64, 2, 32).eval()
    graph, moved, original = make_graph(30, 240), [], optimise.project_last

    def counting(step):
        moved.append((new := original(step)) is not step)
        return new

    monkeypatch.setattr(optimise, "project_last", counting)
    method = IntegratedGradients(model)

    def scores():
        return method.attribute(graph, index=[0, 5], n_steps=6, internal_batch_size=2)

    replayed = fused(scores)[0] if fuse else scores()
    assert sum(moved) == 2
    for profile in method._subject.profiles.values():
        assert profile.replayable
        profile.replayable = False
    assert_close(replayed, scores())


def test_second_derivatives_of_a_fused_pass():
    model, graph = GraphNet(), make_graph()

    def hessian():
        masked, point = MaskedModel(model, graph), torch.full((1, graph.num_edges), 0.7)
        return torch.autograd.functional.hessian(lambda mask: masked(mask)[0, 0], point)

    assert_close(fused(hessian)[0], hessian())


def test_a_model_that_only_sometimes_writes_to_its_input_is_refused():
    def model(x, edge_index, batch):
        x = x.mul_(2) if len(x) > 30 else 2 * x
        return gnn.global_add_pool(gnn.SimpleConv()(x, edge_index), batch)

    dataset = make_dataset()
    before = [graph.x.clone() for graph in dataset]
    with pytest.raises(UnsupportedModelError, match="writes to its input"):
        DeepLift(model).attribute(dataset, target=D - 1)
    assert_close([graph.x for graph in dataset], before)


class HostReads(TorchDispatchMode):
    """Counts the operations that make a GPU wait, because their result steers the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        by_mask = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        steering = ("_local_scalar_dense", "nonzero", "_unique2", "bincount", "equal")
        self.count += by_mask or name in steering
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("layer", LAYERS)
def test_the_steps_of_an_iterative_method_never_read_from_the_device(layer):
    def reads(steps):
        torch.manual_seed(0)
        model = GraphNet(layer)
        with HostReads() as mode:
            GNNExplainer(model, task="multiclass", steps=steps).attribute(make_dataset())
            IntegratedGradients(model).attribute(
                make_dataset(), n_steps=steps, internal_batch_size=6
            )
        return mode.count

    assert reads(12) == reads(6)


class SmallMemory(nn.Module):
    """Runs out of memory on a batch of more nodes than ``room``."""

    def __init__(self, net, room):
        super().__init__()
        self.net, self.room, self.failures = net, room, []

    def forward(self, graph):
        if graph.num_graphs > 1 and graph.num_nodes > self.room:
            self.failures.append(graph.num_nodes)
            raise torch.cuda.OutOfMemoryError("out of memory")
        batch = [graph.batch] if isinstance(self.net, GraphNet) else []
        return self.net(graph.x, graph.edge_index, *batch)


@pytest.mark.parametrize("method", ["Saliency", "IntegratedGradients", "GNNExplainer", "Occlusion"])
@pytest.mark.parametrize("level", ["graph", "node"])
def test_smaller_chunks_after_running_out_of_memory(level, method):
    net, inputs, where = GraphNet(), make_dataset(150), {}
    if level == "node":
        net, inputs, where = NodeNet(), make_graph(90, 200), {"index": range(90)}
    tight = SmallMemory(net, room=800)
    scores, expected = (explainer(method, model)(inputs, **where) for model in (tight, net))
    assert tight.failures
    assert_close(scores, expected)
    assert_close(*(fidelity(m, inputs, scores, task="multiclass", **where) for m in (tight, net)))


def test_a_crop_is_not_blamed_when_the_whole_graph_runs_out_of_memory():
    net, limit = NodeNet(), [torch.inf]

    def model(x, edge_index):
        if len(x) >= limit[0]:
            raise torch.cuda.OutOfMemoryError("the whole graph")
        return net(x, edge_index)

    method = Saliency(model)
    method.attribute(make_graph(300, 400), index=0)
    limit[0] = 300
    with pytest.raises(torch.cuda.OutOfMemoryError, match="the whole graph"):
        method.attribute(make_graph(300, 400, seed=1), index=0)


def test_an_example_that_never_fits_is_named():
    net = GraphNet()

    def model(x, edge_index, batch):
        if len(x) >= 300:
            raise torch.cuda.OutOfMemoryError("out of memory")
        return net(x, edge_index, batch)

    with pytest.raises(TooLargeError, match="one example, with 1,100 nodes and edges"):
        Saliency(model).attribute([*make_dataset(150), make_graph(300, 400)])


def test_a_softmax_over_many_edges():
    conv, graph = gnn.GATConv(D, 2, heads=2), make_graph(2000, 20_000)
    masked = MaskedModel(lambda x, edge_index: conv(x, edge_index).sin().sum(0), graph)
    kept = torch.rand(graph.num_edges) < 0.5
    assert_close(
        masked(kept[None].double())[0], conv(graph.x, graph.edge_index[:, kept]).sin().sum(0)
    )
    assert_gradients_match_differences(masked)
