"""Quicker forms of pointwise calls give what torch's own give."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from captum_graph._replay import pointwise
from captum_graph.attr import Saliency
from helpers import FEATURES as D
from test_fast_paths import fused, normalised, replayed_steps
from zoo import make_dataset, make_graph

WIDTH = 8


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(pointwise, "_LEAST_VALUES", 1)


def of_rows(module):
    return lambda x, batch: module(x)


CALLS = {
    "batch norm": (lambda: of_rows(normalised().eval()), "batch_norm"),
    "one slope": (lambda: of_rows(nn.PReLU(init=-0.3)), "prelu"),
    "many slopes": (lambda: of_rows(nn.PReLU(WIDTH)), None),
    "unit rows": (lambda: of_rows(lambda x: F.normalize(x.relu(), dim=-1)), "normalize"),
    "unit columns": (lambda: of_rows(lambda x: F.normalize(x, dim=0)), None),
    "another norm": (lambda: of_rows(lambda x: F.normalize(x, p=1)), None),
    "graph norm": (lambda: gnn.GraphNorm(WIDTH), None),
    "layer norm": (lambda: gnn.LayerNorm(WIDTH), None),
    "a number over rows": (lambda: of_rows(lambda x: torch.div(2, 1 + x * x)), None),
    "floored": (lambda: of_rows(lambda x: x + x.div(x[:, :1].exp(), rounding_mode="floor")), None),
    "tanh": (lambda: of_rows(torch.tanh), None),
}


@pytest.mark.parametrize("call", CALLS)
@given(wrt=st.sampled_from(["edges", "nodes"]), count=st.integers(1, 4))
def test_replays_equal_plain_passes(call, wrt, count):
    make, replaced = CALLS[call]
    layer, then = gnn.GCNConv(D, WIDTH, bias=False), make()

    def model(x, edge_index, batch):
        return gnn.global_add_pool(then(layer(x, edge_index), batch).sin(), batch)

    dataset = [make_graph(30, 45) for _ in range(count)]
    steps, _ = fused(lambda: replayed_steps(model, dataset, wrt=wrt, internal_batch_size=1))
    assert steps and replaced not in {step.name for step in steps}


@pytest.mark.parametrize("shape", [(600,), (100, 6), (50, 3, 4)])
def test_tanh_and_its_derivatives_keep_their_digits(shape):
    exact = torch.cat([torch.logspace(-30, 1, 300), -torch.logspace(-30, 1, 300)]).view(shape)

    def results(tanh, values):
        outputs = tanh(values.requires_grad_())
        (first,) = torch.autograd.grad(outputs.sum(), values, create_graph=True)
        return outputs, first, *torch.autograd.grad(first.sum(), values)

    ours, expected = results(pointwise.tanh, exact.float()), results(torch.tanh, exact)
    assert_close(ours[0].double(), expected[0], atol=0, rtol=1e-6)
    assert_close(ours, expected, atol=1e-6, rtol=0, check_dtype=False)


def test_tanh_in_a_single_pass():
    torch.set_default_dtype(torch.float32)
    layer, dataset = gnn.GraphConv(D, WIDTH), make_dataset()

    def model(x, edge_index, batch):
        return gnn.global_add_pool(layer(x, edge_index).tanh(), batch)

    def scores():
        return Saliency(model).attribute(dataset)

    assert_close(fused(scores)[0], scores())
