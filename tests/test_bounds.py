"""No index that is out of range reaches a kernel. On a GPU it would end all use of the device."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Data

from captum_graph._engine import bounds
from captum_graph.attr import Saliency
from captum_graph.errors import InputError, UnsupportedModelError
from captum_graph.metrics import fidelity
from helpers import FEATURES as D
from helpers import dense
from zoo import METHODS, GraphNet, NodeNet, explainer, make_graph, path

pytestmark = pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")


class DeviceAssertion(BaseException):
    """No ``except Exception`` recovers from it."""


class Asserting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            if "out of " in str(error):
                raise DeviceAssertion(func) from error
            raise


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(bounds, "_SAFE_DEVICES", ())
    with Asserting():
        yield request.param


CALLS = {
    "index_select": lambda x, i: x.index_select(0, i),
    "brackets": lambda x, i: x[i],
    "brackets after a mask": lambda x, i: x.T[None][x.new_ones(1, 2, dtype=torch.bool), i],
    "assignment": lambda x, i: x.index_put((i,), x[0]),
    "gather": lambda x, i: x.T.gather(-1, i[None]),
    "scatter_add_": lambda x, i: x.scatter_add_(0, i[None], x.clone()),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "take": lambda x, i: x[:, 0].take(i),
    "embedding": lambda x, i: F.embedding(i, x, max_norm=1),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
}


@pytest.mark.parametrize("name", CALLS)
def test_what_is_refused(name, device):
    table = torch.randn(5, 2, device=device)
    with bounds.checked_indices(table.device):
        CALLS[name](table, torch.tensor([4], device=device))
        for outside in (5, -6):
            with pytest.raises(IndexError, match=f"index {outside} is out of range"):
                CALLS[name](table, torch.tensor([outside], device=device))
        assert_close(table[torch.tensor([-5], device=device)], table[:1])


class WithTable(nn.Module):
    def __init__(self, net, nodes):
        super().__init__()
        self.net, self.table = net, nn.Embedding(nodes, D)

    def forward(self, graph):
        return self.net(self.table.weight, graph.edge_index)


@pytest.mark.parametrize("level", ["node", "graph"])
@pytest.mark.parametrize("method", METHODS)
def test_a_parameter_per_node(method, level, device):
    net = NodeNet("SAGE") if level == "node" else GraphNet("SAGE")
    model, graph = WithTable(net, 30), Data(edge_index=path(30).edge_index, num_nodes=30)
    where = {"index": [9, 20]} if level == "node" else {}
    attribute = explainer(method, model.to(device), graph.to(device), level)
    scores = dense(attribute(graph, **where))
    assert scores.shape[-1] == graph.num_edges and scores.any()


def test_a_model_that_needs_its_edges(device):
    net, graph = GraphNet().to(device), make_graph().to(device)
    last = graph.edge_index.new_tensor([graph.num_edges - 1])

    def model(x, edge_index):
        return net(x, edge_index) + x[edge_index[0][last], :3]

    with pytest.raises(UnsupportedModelError, match="fails when edges are deleted"):
        Saliency(model).attribute(graph)
    with pytest.raises(UnsupportedModelError, match="fails when edges are deleted"):
        fidelity(model, graph, torch.rand(graph.num_edges), task="multiclass")


def test_a_node_that_the_model_has_no_row_for(device):
    conv, graph = gnn.SAGEConv(D, 3).to(device), make_graph().to(device)
    with pytest.raises(InputError, match=r"node 7 has no output: .* first 4 of 9"):
        Saliency(lambda x, edge_index: conv(x, edge_index)[:4]).attribute(graph, index=[0, 1, 7])
