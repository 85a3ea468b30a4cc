"""GNNExplainer against its algorithm, written for one graph with explicit edge weights."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch.testing import assert_close
from torch_geometric.data import Data

from captum_graph._engine.noise import Noise
from captum_graph.attr import GNNExplainer
from helpers import FEATURES as D
from zoo import make_graph


@pytest.mark.parametrize(("noise", "entropy"), [(0.0, 1.0), (1.0, 0.0)])
def test_equals_the_algorithm_box(noise, entropy):
    layers, graph = [gnn.GraphConv(D, D), gnn.GraphConv(D, 3)], make_graph(kind="directed")

    def model(x, edge_index, edge_weight=None):
        hidden = layers[0](x, edge_index, edge_weight).tanh()
        return layers[1](hidden, edge_index, edge_weight).mean(0, keepdim=True)

    def log_odds(mask=None):
        return model(graph.x, graph.edge_index, mask).softmax(1)[0, target].logit()

    target, draws = (
        model(graph.x, graph.edge_index).argmax(1),
        Noise(3, torch.arange(14), torch.float64),
    )
    shift = sum(
        (log_odds(torch.sigmoid(1 + draw)) - log_odds()).abs() for draw in draws.logistic(3)
    )
    logits = torch.full([14], 1 + noise * shift.item() / 6, requires_grad=True)
    optimiser = torch.optim.Adam([logits], lr=0.05)
    for draw in draws.logistic(30):
        mask, p = torch.sigmoid(logits + noise * draw), logits.sigmoid()
        loss = F.cross_entropy(model(graph.x, graph.edge_index, mask), target) + 0.01 * mask.sum()
        loss += entropy * -(p * p.log() + (1 - p) * (1 - p).log()).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    method = GNNExplainer(
        model, task="multiclass", steps=30, lr=0.05, size=0.01, entropy=entropy, noise=noise, seed=3
    )
    assert_close(method.attribute(graph), logits.sigmoid())


def test_the_default_size_penalty_spares_the_slight_edges_of_a_dense_neighbourhood():
    def model(x, edge_index):
        return gnn.SimpleConv("mean")(x, edge_index)[:, :1]

    sent = torch.tensor([0.0, 1.0, -1.0]).repeat(300)
    star = torch.stack([torch.arange(1, 900), torch.zeros(899, dtype=torch.long)])
    graph = Data(x=sent[:, None], edge_index=star)
    scores = GNNExplainer(model, task="binary").attribute(graph, target=1, index=0)
    assert scores[sent[1:] > 0].min() > 0.8 > 0.5 > scores[sent[1:] < 0].max()


def test_noise_is_uniform_and_independent():
    draws = Noise(0, torch.arange(2000), torch.float64).uniform(range(200))
    assert abs(draws.mean() - 1 / 2) < 0.005
    assert abs(draws.var() - 1 / 12) < 0.002
    assert (torch.corrcoef(draws) - torch.eye(200)).abs().max() < 0.12
    assert (torch.corrcoef(draws.T[:200]) - torch.eye(200)).abs().max() < 0.35
    other = Noise(1, torch.arange(2000), torch.float64).uniform(range(200))
    assert abs(torch.corrcoef(torch.stack([draws.flatten(), other.flatten()]))[0, 1]) < 0.01
