"""Replays of many kinds of layer and call equal the model, or give way to it."""

import re

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close

import test_masks_dgl
import test_masks_pyg
from captum_graph._engine import chunk, local
from captum_graph._replay import messages, projections
from captum_graph.attr import (
    DeepLift,
    IntegratedGradients,
    Occlusion,
)
from captum_graph.errors import SlowPathWarning
from helpers import FEATURES as D
from test_fast_paths import fused, optimise, replayed_steps
from zoo import GraphNet, NodeNet, make_dataset, make_graph

NOT_REPLAYED = re.compile("MFConv|GraphUNet|.*Pooling|sparse matrix|AtomicConv|PNAConv|DGNConv")
"""They pick weights or nodes by the mask, count a mailbox, or multiply sparse matrices."""


@pytest.mark.parametrize(
    ("library", "name"),
    [(library, name) for library in (test_masks_pyg, test_masks_dgl) for name in library.FOLLOWED],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_libraries_layers_are_replayed(library, name, monkeypatch):
    for module in (messages, projections):  # So that these narrow layers move as wide ones do.
        monkeypatch.setattr(module, "SPARSE_COST", 0)
    make, call = library.FOLLOWED[name]
    layer, graph = make().eval(), library.make_graph("undirected")

    def model(graph):
        return call(layer, graph).flatten(1).sin().sum(0, keepdim=True)

    wrt = "edges" if name == "edge readout" else ("edges", "nodes")
    steps, _ = fused(lambda: replayed_steps(model, graph, wrt=wrt))
    assert steps or NOT_REPLAYED.match(name)


@pytest.mark.parametrize(
    ("runs", "apart"),
    [
        ([(0, 3), (3, 3), (3, 7), (7, None)], True),
        ([(5, None), (0, 2), (2, 5)], True),
        ([(1, 3), (-3, -1)], True),
        ([(0, 6), (4, 8), (2, 3)], False),
    ],
)
@pytest.mark.parametrize("into", [torch.zeros_like, torch.sin])
def test_loops_over_runs_of_rows(runs, apart, into):
    conv = gnn.GCNConv(D, D)

    def model(x, edge_index):
        rows = conv(x, edge_index)
        out = into(rows)
        for number, run in enumerate(runs):
            out[slice(*run)] = rows[slice(*run)].tanh() * (number + 2)
        return conv(out, edge_index).sin().sum(0)

    names = [step.name for step in replayed_steps(model, make_graph())]
    assert "__setitem__" not in names
    assert "split_with_sizes" in names or not apart


def message_network(inputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32))


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnn.EdgeConv(message_network(64), aggr="mean"),
        lambda: gnn.CGConv(32),
        lambda: gnn.PNAConv(32, 32, ["mean", "max"], ["identity"], torch.tensor([1, 2])),
        lambda: gnn.GatedGraphConv(32, 1),
    ],
    ids=["EdgeConv", "CGConv", "PNAConv", "GatedGraphConv"],
)
def test_linear_layers_run_per_node_and_not_per_edge(make):
    first, second, graph = gnn.GraphConv(D, 32), make(), make_graph(300, 1500)

    def model(x, edge_index, batch):
        x = second(first(x, edge_index).tanh(), edge_index)
        return gnn.global_max_pool(x, batch)

    steps = replayed_steps(model, graph)
    assert {step.shape[0] for step in steps if step.name == "linear"} == {300}
    assert not {step.name for step in steps} & {"gru_cell", "scatter_reduce"}


BY_KEYWORD = {
    "cat": lambda x: torch.cat(tensors=[x, x], dim=1),
    "softmax": lambda x: torch.softmax(input=x, dim=1),
    "linear": lambda x: nn.functional.linear(x, weight=torch.eye(x.shape[1])),
    "product": lambda x: torch.mul(x, other=x),
    "matrices": lambda x: torch.matmul(input=x, other=torch.eye(x.shape[1])),
    "gather": lambda x: x.index_select(dim=0, index=torch.arange(len(x))),
    "scatter": lambda x: x.index_add(dim=0, index=torch.arange(len(x)), source=x),
    "maximum": lambda x: torch.zeros_like(x).scatter_reduce(
        0, index=torch.arange(len(x))[:, None].expand_as(x), src=x, reduce="amax"
    ),
    "sum": lambda x: torch.stack([x, x], axis=1).sum(axis=1),
    "reshape": lambda x: x.reshape(shape=(len(x), -1)),
    "expand": lambda x: x[:, :1].expand(size=x.shape) * x,
    "norm": lambda x: torch.layer_norm(x, normalized_shape=x.shape[1:]),
    "parts": lambda x: x.chunk(chunks=3, dim=1)[1],
}


@pytest.mark.parametrize("method", [IntegratedGradients, Occlusion])
def test_a_rewrite_that_fails_leaves_plain_passes(method, monkeypatch):
    model, dataset = GraphNet(), make_dataset()
    expected = method(model).attribute(dataset)
    monkeypatch.setattr(local, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(local, "_LEAST_PASSES", 0)
    monkeypatch.setattr(optimise, "prune", lambda tape: 1 / 0)
    with pytest.warns(SlowPathWarning, match="ZeroDivisionError"):
        assert_close(method(model).attribute(dataset, internal_batch_size=6), expected)


@pytest.mark.parametrize("method", [IntegratedGradients, Occlusion])
@pytest.mark.parametrize("call", BY_KEYWORD)
def test_calls_by_keyword(call, method, monkeypatch):
    net, graph = NodeNet(), make_graph(30, 45)
    monkeypatch.setattr(local, "_LEAST_ELEMENTS", 0)

    def scores():
        explainer = method(lambda g: BY_KEYWORD[call](net(g.x, g.edge_index)))
        return explainer.attribute(graph, index=range(30), internal_batch_size=30)

    replayed, _ = fused(scores)
    monkeypatch.setattr(chunk, "_CALLS_WORTH_RECORDING", torch.inf)
    monkeypatch.setattr(local, "_LEAST_PASSES", torch.inf)
    assert_close(replayed, scores())


def test_torchs_attention_is_replayed():
    layer = gnn.GPSConv(D, gnn.GCNConv(D, D)).eval()

    def model(x, edge_index, batch):
        return gnn.global_add_pool(layer(layer(x, edge_index, batch), edge_index, batch), batch)

    method, dataset = IntegratedGradients(model), make_dataset()
    replayed = method.attribute(dataset, n_steps=6, internal_batch_size=len(dataset))
    assert [profile.replayable for profile in method._subject.profiles.values()] == [True]
    assert_close(replayed, IntegratedGradients(model).attribute(dataset, n_steps=6))
    assert DeepLift(model).attribute(dataset, return_convergence_delta=True)[1].abs().max() < 1e-8
