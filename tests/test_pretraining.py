"""The encoders, their pretraining, and heads."""

import copy

import dgl
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

import captum_graph_dgl
import captum_graph_pyg as pyg
from captum_graph.attr import IntegratedGradients
from captum_graph.datasets import from_smiles
from captum_graph.errors import InputError
from captum_graph.nn import (
    embed,
    pretrain_autoencoder,
    pretrain_context_prediction,
    pretrain_grace,
    train_head,
)
from captum_graph.nn._contexts import draw_contexts
from captum_graph.nn.pretraining import grace_loss
from captum_graph.testing import ProbeModel, Sketch
from helpers import FEATURES as D
from test_sag_pool import twins
from twins import on_dgl
from zoo import GraphNet, make_dataset

PRETRAININGS = (pretrain_context_prediction, pretrain_grace, pretrain_autoencoder)
SMILES = ["CC(=O)Oc1ccccc1C(=O)O", "C[C@H](N)C(=O)O", "F/C=C/CCCCN", "[Na+]", "c1ccncc1CCO"]


def test_the_gcn_encoder_is_pygs_gcn_on_both_backends():
    encoder, twin = twins("GCNEncoder", D, 6, 3)
    stock, batch = gnn.GCN(D, 6, 3), Batch.from_data_list(make_dataset())
    stock.load_state_dict(encoder.state_dict())
    expected = stock(batch.x, batch.edge_index)
    assert_close([encoder(batch.x, batch.edge_index), twin(on_dgl(batch), batch.x)], [expected] * 2)


@pytest.mark.parametrize("readout", ["mean", "sum", "max"])
def test_the_gin_encoder_follows_its_equations_on_both_backends(readout):
    encoder, twin = twins("GINEncoder", 8, 2, readout=readout)
    graphs, others = (from_smiles(SMILES, b, features="codes") for b in ("pyg", "dgl"))

    def slowly(graph):
        h = sum(table.weight[graph.x[:, n]] for n, table in enumerate(encoder.atoms.tables))
        for depth, (bonds, conv) in enumerate(zip(encoder.bonds, encoder.convs)):
            h = h.relu() if depth else h
            total = h.clone()
            for (source, target), codes in zip(graph.edge_index.T, graph.edge_attr):
                bond = sum(table.weight[code] for table, code in zip(bonds.tables, codes))
                total[target] += (h[source] + bond).relu()
            h = encoder.norms[depth](conv.nn(total))
        return {"mean": h.mean, "sum": h.sum, "max": h.amax}[readout](0)

    expected = torch.stack([slowly(graph) for graph in graphs]).detach()
    assert_close([embed(encoder, graphs), embed(twin, dgl.batch(others))], [expected] * 2)
    for wrt in ("edges", "edge_features"):
        first, second = (
            IntegratedGradients(model).attribute(inputs, target=0, n_steps=6, wrt=wrt)
            for model, inputs in ((encoder, graphs), (twin, others))
        )
        assert_close(first, second)
        assert first[0].any()


def test_the_gin_encoder_names_wrong_features():
    with pytest.raises(InputError, match='features="codes"'):
        embed(pyg.GINEncoder(8, 2), from_smiles(SMILES))


def test_graces_loss_is_the_papers():
    first, second = torch.randn(2, 5, 3)

    def odds(a, b):
        return (F.cosine_similarity(a, b, dim=0) / 0.5).exp()

    def term(u, v, i):
        negatives = sum(odds(u[i], v[k]) + odds(u[i], u[k]) for k in range(5) if k != i)
        return -(odds(u[i], v[i]) / (odds(u[i], v[i]) + negatives)).log()

    expected = sum(term(first, second, i) + term(second, first, i) for i in range(5)) / 10
    assert_close(grace_loss(torch.cat([first, second]), 0.5), expected)


def test_a_context_is_the_ring_around_its_centre():
    from captum_graph._engine.inputs import read_one

    path = torch.stack([torch.arange(19), torch.arange(1, 20)])
    graph = Data(x=torch.arange(20.0)[:, None], edge_index=torch.cat([path, path.flip(0)], dim=1))
    contexts = draw_contexts(read_one(graph)[1], hops=3)
    (positions,) = contexts.graph.fields.values()
    distance = (positions[:, 0] - contexts.centres[contexts.graph.node_graph]).abs()
    for ring, centre in enumerate(contexts.centres.tolist()):
        own = positions[contexts.graph.node_graph == ring, 0].tolist()
        assert own == [node for node in range(20) if 3 <= abs(node - centre) <= 5]
    assert contexts.anchors.tolist() == (distance == 3).nonzero().flatten().tolist()
    assert (positions[contexts.graph.ends].diff(dim=0).abs() == 1).all()


def communities():
    """Four communities, whose features tell them apart faintly among much noise."""
    labels = torch.arange(240) % 4
    chance = torch.where(labels[:, None] == labels, 0.06, 0.002)
    linked = (torch.rand(240, 240) < chance).triu(1)
    x = torch.randn(240, 100) + 0.3 * torch.randn(4, 100)[labels]
    return Data(x=x, edge_index=(linked | linked.T).nonzero().T), labels


@pytest.mark.parametrize("pretrain", PRETRAININGS)
def test_pretraining_beats_the_untrained_encoder_under_a_linear_probe(pretrain):
    torch.set_default_dtype(torch.float32)
    (graph, labels), encoder = communities(), pyg.GCNEncoder(100, 8, 2)

    def accuracy():
        z = embed(encoder, graph)
        probe = train_head(z[:80], labels[:80], task="multiclass", hidden=None, lr=0.05, steps=100)
        return (probe(z[80:]).argmax(1) == labels[80:]).float().mean()

    before = accuracy()
    assert pretrain(encoder, graph, epochs=60, lr=0.01) is encoder
    assert accuracy() > before + 0.05


@pytest.mark.parametrize("pretrain", PRETRAININGS)
def test_both_backends_learn_the_same_weights(pretrain):
    encoder, twin = twins("GINEncoder", 8, 2)
    before, generator = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    pretrain(encoder, from_smiles(SMILES, features="codes"), epochs=3)
    pretrain(twin, from_smiles(SMILES, "dgl", features="codes"), epochs=3)
    assert isinstance(twin, captum_graph_dgl.GINEncoder) and not twin.training
    assert torch.equal(torch.get_rng_state(), generator)
    assert not torch.equal(encoder.convs[0].nn[0].weight, before["convs.0.nn.0.weight"])
    assert_close(
        dict(twin.state_dict()), dict(encoder.state_dict()), atol=1e-5, rtol=0, check_dtype=False
    )


@pytest.mark.parametrize("pretrain", [pretrain_grace, pretrain_autoencoder])
def test_any_encoder_on_a_shuffling_loader_of_heterogeneous_graphs(pretrain):
    encoder = ProbeModel("pyg", "node", heterogeneous=True)
    graphs = [Sketch.random(seed, typed=True).on("pyg") for seed in range(6)]
    before = embed(encoder, graphs)
    after = embed(pretrain(encoder, DataLoader(graphs, 4, shuffle=True), epochs=2), graphs)
    assert before["b"].shape == after["b"].shape == (sum(g["b"].num_nodes for g in graphs), 3)
    assert not torch.allclose(before["a"], after["a"])


def test_after_an_error_the_encoder_is_as_it_was():
    encoder, dataset = GraphNet().train(), make_dataset()
    before = copy.deepcopy(encoder.state_dict())
    with pytest.raises(InputError, match="embed_nodes"):
        pretrain_autoencoder(encoder, dataset)
    assert encoder.training
    assert_close(encoder.state_dict(), before)
    with pytest.raises(InputError, match="lower hops"):
        pretrain_context_prediction(pyg.GCNEncoder(D, 4), dataset, hops=30, epochs=1)
    dataset[2].x[0, 0] = torch.nan
    with pytest.raises(InputError, match="graph 2 holds NaN"):
        pretrain_grace(pyg.GCNEncoder(D, 4), dataset)


@pytest.mark.parametrize("task", ["multiclass", "binary", "multilabel", "regression"])
def test_heads_learn_at_any_scale_with_labels_missing(task):
    z = torch.randn(600, 5)
    truth = {
        "multiclass": z[:, :3].argmax(1).double(),
        "binary": (z[:, 0] * z[:, 1] > 0).double(),
        "multilabel": (z[:, :3] > 0).double(),
        "regression": 500 + 100 * z[:, :2],
    }[task]
    labels, z = truth.masked_fill(torch.rand(truth.shape) < 0.3, torch.nan), 1000 + 50 * z
    outputs, truth = train_head(z[:500], labels[:500], task=task)(z[500:]), truth[500:]
    if task == "regression":
        assert (outputs - truth).abs().mean() < 10
    else:
        predicted = outputs.argmax(1) if task == "multiclass" else (outputs > 0).squeeze(1)
        assert (predicted == truth).double().mean() > 0.88


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        ([0, 1], "binary", r"needs \[3\]"),
        ([-1, 1, 1], "binary", "holds -1"),
        ([0, 0.5, 1], "multiclass", "holds 0.5"),
        ([-1, -1, -1], "multiclass", "all the labels are missing"),
    ],
)
def test_bad_labels(labels, task, message):
    with pytest.raises(InputError, match=message):
        train_head(torch.randn(3, 2), labels, task=task)
