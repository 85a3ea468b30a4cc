"""Reduce functions that DGL's users write, on all edges at once, per degree, and in replays."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captum_graph import MaskedModel
from captum_graph._engine import local
from captum_graph.attr import DeepLift, IntegratedGradients, Occlusion, Saliency
from captum_graph.errors import UnsupportedModelError
from captum_graph.metrics import fidelity
from helpers import FEATURES as D
from helpers import assert_masks_delete
from test_masks_dgl import (
    LAYERS,
    attend,
    conv,
    deleting,
    dgl,
    fn,
    functions,
    make_graph,
    plain,
    readout,
    send,
)


def test_a_user_reducer_survives_the_loss_of_every_edge():
    graph, (model, _) = make_graph("directed"), readout(*LAYERS["PNAConv"])
    result = fidelity(model, graph, torch.rand(26), task="regression", target=0, fraction=1)
    outputs = MaskedModel(model, graph)(torch.tensor([[0.0], [1.0]]).expand(2, 26))
    assert_close(result.plus, outputs[:, 0].diff().abs())


REDUCERS = {
    "attention": (attend, True),
    "shifted": (lambda n: {"out": (n.mailbox["m"].mul_(2).sum(1) + 1).sin()}, True),
    "counting": (lambda n: {"out": n.mailbox["m"].sum(1) / n.mailbox["m"].shape[1]}, False),
    "in order": (lambda n: {"out": n.mailbox["m"].cumsum(1).sum(1)}, False),
}


@pytest.mark.parametrize("locally", [False, True])
@pytest.mark.parametrize("name", REDUCERS)
def test_a_user_reducer_is_replayed_only_if_that_equals_deletion(name, locally, monkeypatch):
    reduce, deletes = REDUCERS[name]
    graph, (model, layer) = make_graph("directed"), readout(*functions(send, reduce))
    monkeypatch.setattr(local, "_LEAST_ELEMENTS", 0 if locally else 2**60)
    method = Occlusion(model)
    scores = method.attribute(graph, target=0, internal_batch_size=1)
    without = deleting(model, layer, graph)
    after = torch.cat([without(kept) for kept in ~torch.eye(26, dtype=torch.bool)])
    assert_close(scores, (model(graph) - after)[:, 0])
    assert [profile.replays_delete for profile in method._subject.profiles.values()] == [deletes]


@pytest.mark.parametrize("name", REDUCERS)
def test_a_user_reducer_on_a_path_that_starts_at_zero(name):
    graph, (model, _) = make_graph("directed"), readout(*functions(send, REDUCERS[name][0]))
    masks = torch.arange(6.0)[:, None].expand(6, 26).div(6).requires_grad_()
    (slopes,) = torch.autograd.grad(MaskedModel(model, graph)(masks)[:, 0].sum(), masks)
    method, path = IntegratedGradients(model), {"method": "riemann_left", "n_steps": 6}
    scores = method.attribute(graph, target=0, internal_batch_size=1, **path)
    assert_close(scores, slopes.mean(0))
    assert all(profile.replayable for profile in method._subject.profiles.values())


GAINS = torch.linspace(-1, 2, D, dtype=torch.float64)
ON_MAIL = {
    "sum": (lambda m, own: m.sum(1), True),
    "with the node": (lambda m, own: (torch.mean(m, dim=1) * own + 1).tanh(), True),
    "by channel": (lambda m, own: (m * GAINS).relu().max(1)[0] - m.amin(1), True),
    "kept dimension": (lambda m, own: (m.softmax(1) * m).sum(1, keepdim=True)[:, 0], True),
    "joined": (lambda m, own: torch.cat([m, m.sum(-1).unsqueeze(-1)], 2).mean(-2)[:, 1:], True),
    "linear": (lambda m, own: nn.functional.linear(m, GAINS.diag()).sin().prod(1), True),
    "centred": (lambda m, own: (m - m.mean(1, keepdim=True)).square().sum(1), False),
    "beside the node": (lambda m, own: (m * own[:, None]).sum(1), False),
    "counting": (lambda m, own: m.sum(1) / m.size(1), False),
    "winner": (lambda m, own: m.sum(1) + 0 * m.max(1).indices, False),
    "in place": (lambda m, own: nn.functional.relu(m, inplace=True).sum(1), False),
}


@pytest.mark.parametrize("name", ON_MAIL)
def test_a_user_reducer_runs_once_if_it_cannot_tell(name, monkeypatch):
    (combine, at_once), sizes = ON_MAIL[name], []

    def reduce(nodes):
        out = combine(nodes.mailbox["m"], nodes.data["feat"])
        sizes.append(nodes.batch_size())
        return {"out": out}

    graph, (model, layer) = make_graph("messy"), readout(*functions(send, reduce))
    masked = assert_masks_delete(model, graph, deleting(model, layer, graph), graph.num_edges())
    point = torch.rand(1, graph.num_edges(), requires_grad=True)

    def output_and_gradient():
        sizes.clear()
        return (output := masked(point)), torch.autograd.grad(output.sum(), point)

    found = output_and_gradient()
    assert (sizes[-1] == len(graph.edges()[1].unique())) == at_once
    monkeypatch.setattr("captum_graph_dgl.mailbox._at_once", lambda *_: None)
    assert_close(found, output_and_gradient())


def test_an_lstm_deletes_exactly_but_has_no_gradient():
    graph, (model, layer) = make_graph("messy"), readout(lambda: conv.SAGEConv(D, D, "lstm"), plain)
    assert_masks_delete(model, graph, deleting(model, layer, graph), graph.num_edges())
    with pytest.raises(UnsupportedModelError, match="reduce function"):
        Saliency(model).attribute(graph, target=0)


@pytest.mark.parametrize("per_degree", [False, True])
def test_deep_lift_takes_a_mailbox_softmax_for_the_built_in_one(per_degree, monkeypatch):
    if per_degree:
        monkeypatch.setattr("captum_graph_dgl.mailbox._at_once", lambda *_: None)

    def built_in(_, g):
        with g.local_scope():
            g.apply_edges(send)
            weights = dgl.ops.edge_softmax(g, g.edata["logit"])
            return dgl.ops.copy_e_sum(g, weights * g.edata["m"])

    graph = make_graph("messy")
    own, expected = (
        DeepLift(readout(nn.Identity, call)[0]).attribute(graph, target=0)
        for call in (functions(send, attend)[1], built_in)
    )
    assert_close(own, expected)


@pytest.mark.parametrize("masking", ["delete", "message"])
@pytest.mark.parametrize("how", ["sum", "mean"])
def test_a_user_reducer_scores_as_the_built_in_one(how, masking):
    graph = make_graph("messy")
    reducers = getattr(fn, how)("m", "out"), lambda n: {"out": getattr(n.mailbox["m"], how)(1)}
    built_in, own = (
        IntegratedGradients(readout(*functions(send, reduce))[0], masking=masking).attribute(
            graph, target=0, n_steps=5, internal_batch_size=1
        )
        for reduce in reducers
    )
    assert_close(own, built_in)
