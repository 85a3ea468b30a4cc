"""A model that works on every pair of nodes must not get unions that suit a sparse one."""

import pytest
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.utils import to_dense_adj, to_dense_batch

from captum_graph._engine import sizing
from captum_graph.attr import IntegratedGradients, Occlusion, Saliency
from helpers import FEATURES as D
from zoo import make_graph

ROOM = 4000


class Dense(nn.Module):
    def __init__(self, kind, width=D):
        super().__init__()
        self.kind, self.pairs = kind, []
        self.gps, self.wide = gnn.GPSConv(D, gnn.GraphConv(D, D)), gnn.GraphConv(D, width)

    def forward(self, x, edge_index, batch):
        sizes = batch.bincount()
        if self.kind == "one matrix":
            self.pairs.append(len(x) ** 2)
            x = to_dense_adj(edge_index, max_num_nodes=len(x))[0] @ x
        else:
            self.pairs.append(len(sizes) * int(sizes.max()) ** 2)
        if self.kind == "padded":
            rows, real = to_dense_batch(x, batch)
            x = (to_dense_adj(edge_index, batch) @ rows)[real]
        if self.kind == "attention":
            x = self.gps(x, edge_index, batch)
        return gnn.global_add_pool(self.wide(x, edge_index).tanh(), batch)


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(sizing, "_PAIR_ELEMENTS", ROOM)


@pytest.mark.parametrize("method", [Saliency, IntegratedGradients, Occlusion])
@pytest.mark.parametrize("kind", ["one matrix", "padded", "attention"])
def test_unions_keep_to_a_number_of_pairs(kind, method):
    model = Dense(kind)
    dataset = [make_graph(25 if seed == 20 else 6 + seed % 3, 8, seed) for seed in range(40)]
    explainer = method(model)
    explainer.attribute(dataset, target=0)
    model.pairs.clear()  # The self-checks have small unions of their own.
    scores = explainer.attribute(dataset, target=0)
    assert ROOM / 2 < max(model.pairs) <= ROOM
    assert_close(scores, method(model).attribute(dataset, target=0, internal_batch_size=500))
    assert max(model.pairs) > ROOM


def test_a_layer_as_wide_as_the_graph_is_large_is_no_dense_model():
    model = Dense("sparse", width=12)
    Saliency(model).attribute([make_graph(12, 14, seed) for seed in range(100)], target=0)
    assert max(model.pairs) == 100 * 12**2
