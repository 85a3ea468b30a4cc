"""The explainers that are fitted: what they learn, their arguments, and their files."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from captum_graph import attr
from captum_graph.attr import TAGE
from captum_graph.attr import tage as tage_module
from captum_graph.attr.tage import infonce_loss, jse_loss
from captum_graph.errors import InputError, NotFittedError
from helpers import random_edges
from zoo import METHODS, ON_ENCODERS, QUICK, GraphNet, NodeNet, make_dataset, make_graph

LEARNED = [method for method in METHODS if hasattr(getattr(attr, method), "fit")]


def make(method, model, **options):
    task = {} if method in ON_ENCODERS else {"task": "multiclass"}
    return getattr(attr, method)(model, **QUICK[method][0] | task | options)


def explain(explainer, inputs, **options):
    head = {"head": nn.Identity()} if explainer.get_name() in ON_ENCODERS else {}
    return explainer.attribute(inputs, **head | options)


class Bonds(nn.Module):
    """Dimension k counts the edges whose ends both have colour k."""

    def __init__(self):
        super().__init__()
        self.colours = nn.Identity()

    def forward(self, x, edge_index, batch):
        x = self.colours(x)
        return gnn.global_add_pool(
            x[edge_index[0]] * x[edge_index[1]], batch[edge_index[0]], len(batch.unique())
        )


def coloured(count, start=0):
    return [
        Data(
            x=F.one_hot(torch.randint(3, (10,)), 3).double(),
            edge_index=random_edges(10, 16, seed, "undirected"),
        )
        for seed in range(start, start + count)
    ]


@pytest.mark.parametrize("method", sorted(ON_ENCODERS))
def test_one_fit_finds_the_edges_behind_every_dimension(method):
    explainer = getattr(attr, method)(Bonds(), steps=200, width=32).fit(coloured(128))
    for graph in coloured(10, start=500):
        truth = graph.x[graph.edge_index].prod(0).T.bool()
        by_head = explainer.attribute(graph, head=lambda z: z, task="regression", target="all")
        assert_close(explainer.attribute(graph, condition=torch.eye(3)), by_head)
        assert_close(explainer.attribute(graph, condition=[0, 1, 0]), by_head[1])
        for scores, own in zip(by_head, truth):
            assert not own.any() or scores[own].min() > scores[~own].max()


def correlation(first, second):
    return torch.corrcoef(torch.stack([first, second]))[0, 1]


def test_linear_tage_learns_a_faint_direction_under_a_loud_one():
    bonds = Bonds()

    def encoder(x, edge_index, batch):
        counts = bonds(x, edge_index, batch)
        return (counts + 40 * counts[:, 2:]).repeat(1, 4)

    graphs = coloured(128)
    explainer = attr.LinearTAGE(encoder, steps=200, width=32).fit(graphs)
    scores = torch.cat(explainer.attribute(graphs, condition=[1, -1, *[0] * 10]))
    truth = torch.cat([g.x[g.edge_index].prod(0) for g in graphs]) @ torch.tensor([1.0, -1, 0])
    assert correlation(scores, truth) > 0.95


def test_linear_tage_sees_what_each_of_many_neighbours_sends():
    encoder, graph, nodes = gnn.SimpleConv("mean"), make_graph(150, 2500), range(20)

    def model(x, edge_index):
        return encoder(x, edge_index)

    explainer = attr.LinearTAGE(model, level="node", steps=200, width=32).fit(graph)
    scores = explainer.attribute(graph, 0, head=lambda z: z, index=nodes)
    deleted = attr.Occlusion(model).attribute(graph, target=0, index=nodes)
    assert correlation(scores.values(), deleted.values()) > 0.9


def test_tage_ranks_opposing_edges_between_supporters_and_bystanders():
    graphs, condition = coloured(128), [1, -1, 0]
    default, signed = (
        TAGE(Bonds(), steps=200, width=32, **options)
        .fit(graphs)
        .attribute(graphs, condition=condition)
        for options in ({}, {"floor": None})
    )
    default, signed = torch.cat(default), torch.cat(signed)
    supports, opposes, _ = torch.cat([g.x[g.edge_index].prod(0) for g in graphs]).T.bool()
    assert signed[opposes].max() < 0 < default[opposes].min()
    assert default[opposes].max() < default[supports].min()
    assert default[opposes].median() > default[~supports & ~opposes].median()


def test_the_papers_losses():
    whole, kept = torch.randn(5, 3), torch.randn(5, 3)
    pairs = [(i, j) for i in range(5) for j in range(5) if i != j]
    jse = sum(F.softplus(-whole[i] @ kept[i]) for i in range(5)) / 5
    jse += sum(F.softplus(whole[i] @ kept[j]) for i, j in pairs) / len(pairs)
    assert_close(jse_loss(whole, kept), jse)
    odds = (F.cosine_similarity(whole[:, None], kept[None], dim=2) / 0.5).exp()
    nce = -sum((odds[i, i] / (odds[i].sum() - odds[i, i])).log() for i in range(5)) / 5
    assert_close(infonce_loss(whole, kept), nce)


@pytest.mark.parametrize("level", ["graph", "node"])
@pytest.mark.parametrize("objective", ["jse", "infonce"])
def test_the_papers_objectives_train_the_papers_network(objective, level, tmp_path):
    encoder, graph = (GraphNet if level == "graph" else NodeNet)(), make_graph(kind="directed")
    where = {"index": 2} if level == "node" else {}
    short, long = (
        TAGE(encoder, level=level, objective=objective, steps=steps, lr=0.01).fit(make_dataset(9))
        for steps in (1, 10)
    )
    condition = torch.tensor([3.0, -2.0, 1.0])
    scores = long.attribute(graph, condition=condition, **where)
    assert not torch.allclose(scores, short.attribute(graph, condition=condition, **where))
    nodes = (encoder.nodes if level == "graph" else encoder)(graph.x, graph.edge_index)
    z = torch.cat([*nodes[graph.edge_index], *[nodes[2].expand(14, -1)] * len(where)], dim=1)
    net, p = long.network, (condition / condition.abs().mean()).relu()
    expected = net.last(net.first(z * net.gate(p).relu()).relu()).sigmoid()[:, 0]
    assert_close(scores, expected * (scores != 0))
    long.save(tmp_path / "tage")
    assert_close(
        TAGE.load(tmp_path / "tage", encoder).attribute(graph, condition=condition, **where), scores
    )


def test_heads_for_links_in_three_forms():
    encoder, graph, links = NodeNet(), make_graph(), [[0, 3], [4, 5]]
    tage = make("TAGE", encoder, level="link").fit(graph)
    first, *others = (
        tage.attribute(graph, links=links, head=head, task="binary").to_dense()
        for head in (
            lambda z, pairs: (z[pairs[0]] * z[pairs[1]]).sum(-1),
            lambda source, target: (source * target).sum(-1),
            lambda both: (both[:, :3] * both[:, 3:]).sum(-1),
        )
    )
    assert_close(others, [first, first])


def test_a_head_in_train_mode_is_left_so():
    tage, graph = make("TAGE", GraphNet()).fit(make_dataset()), make_graph()
    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 2)).train()
    scores = tage.attribute(graph, head=head)
    assert head.training
    assert head[1].weight.grad is None
    assert_close(scores, tage.attribute(graph, head=head.eval()))


def test_the_default_layer_is_the_last_that_sees_every_node():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.nodes, self.pool, self.after = NodeNet(), gnn.SAGPooling(3), gnn.GCNConv(3, 5)

        def forward(self, x, edge_index, batch):
            x, edge_index, _, batch, *_ = self.pool(
                self.nodes(x, edge_index), edge_index, None, batch
            )
            return gnn.global_add_pool(self.after(x, edge_index), batch)

    model, dataset = Pooling(), make_dataset()
    default, last, first = (
        explain(
            make(
                "TAGE", lambda g: model(g.x, g.edge_index, g.batch), objective="jse", layer=layer
            ).fit(dataset),
            dataset[0],
        )
        for layer in (None, model.nodes.layers[1], model.nodes.layers[0])
    )
    assert_close(default, last)
    assert not torch.allclose(default, first)
    with pytest.raises(InputError, match="layer="):
        make("TAGE", model, layer=model.after).fit(dataset)


@pytest.mark.parametrize("method", LEARNED)
def test_a_shuffling_loader_serves_fit_reproducibly(method):
    model, loader = GraphNet(), DataLoader(make_dataset(20), batch_size=4, shuffle=True)
    first, second = (explain(make(method, model).fit(loader), make_graph()) for _ in "ab")
    assert torch.equal(first, second)


@pytest.mark.parametrize("method", LEARNED)
def test_misuse(method):
    graph, dataset = make_graph(), make_dataset()
    with pytest.raises(NotFittedError):
        explain(make(method, GraphNet()), graph)
    with pytest.raises(InputError, match="level="):
        make(method, NodeNet()).fit(dataset)
    with pytest.raises(InputError, match="a row per node"):
        make(method, GraphNet(), level="node").fit(dataset)
    with pytest.raises(InputError, match="at least one"):
        make(method, GraphNet()).fit([])
    model = GraphNet()
    fitted = make(method, model).fit(dataset)
    with pytest.raises(InputError, match='level="graph"'):
        explain(fitted, graph, index=0)
    with pytest.raises(InputError, match="can only score"):
        explain(fitted, graph, wrt="node_features")
    explain(fitted, graph)
    model.load_state_dict(GraphNet().state_dict())
    with pytest.raises(InputError, match="fit again"):
        explain(fitted, graph)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"head": nn.Identity(), "condition": [1, 0, 0]}, "either"),
        ({"condition": [1, 0]}, "2 entries"),
        ({"condition": [1, 0, 0], "target": 1}, "describe a head"),
        ({"head": nn.Identity(), "task": "multilabel"}, "choose one"),
    ],
)
def test_bad_conditions(options, message):
    with pytest.raises(InputError, match=message):
        make("TAGE", GraphNet()).fit(make_dataset()).attribute(make_graph(), **options)


@pytest.mark.parametrize("own_layer", [False, True])
@pytest.mark.parametrize("method", LEARNED)
def test_save_and_load(method, own_layer, tmp_path):
    model, graph, file = GraphNet(), make_graph(), tmp_path / "explainer.safetensors"
    layer = model.nodes.layers[0] if own_layer else None
    fitted = make(method, model, layer=layer, undirected=False).fit(make_dataset())
    fitted.save(file)
    twin, state = GraphNet(), torch.get_rng_state()
    twin.load_state_dict(model.state_dict())
    loaded = type(fitted).load(str(file), lambda g: twin(g.x, g.edge_index, g.batch))
    assert torch.equal(explain(loaded, graph), explain(fitted, graph))
    assert torch.equal(state, torch.get_rng_state())
    assert list(tmp_path.iterdir()) == [file]
    with pytest.raises(InputError, match="another model or encoder"):
        type(fitted).load(file, GraphNet())


def test_files_that_cannot_be_loaded(tmp_path):
    model, file = GraphNet(), tmp_path / "tage"
    make("TAGE", model).fit(make_dataset()).save(file)
    content, tensors = file.read_bytes(), safetensors.torch.load_file(file)
    with safetensors.safe_open(file, "pt") as opened:
        header = json.loads(opened.metadata()["captum_graph"])

    def saved(tensors, **changes):
        return safetensors.torch.save(tensors, {"captum_graph": json.dumps(header | changes)})

    for broken, message in (
        (content[: len(content) // 2], "truncated"),
        (content[:-1], "truncated"),
        (b"", "truncated"),
        (safetensors.torch.save(tensors), "not a saved explainer"),
        (saved(dict(list(tensors.items())[1:])), "damaged"),
        (saved(tensors, format=99), "format version 99"),
        (saved(tensors, explainer="Other"), "holds a Other"),
    ):
        (tmp_path / "broken").write_bytes(broken)
        with pytest.raises(InputError, match=f"broken.*{message}"):
            TAGE.load(tmp_path / "broken", model)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    file = tmp_path / "tage"
    file.write_text("old")
    tage = make("TAGE", GraphNet()).fit(make_dataset())
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        tage.save(file)
    assert [path.read_text() for path in Path(tmp_path).iterdir()] == ["old"]


class Brittle(Bonds):
    """Past a few lost edges, the embedding flies off in a direction that favours colour 2."""

    def forward(self, x, edge_index, batch):
        counts = super().forward(x, edge_index, batch)
        bonds = gnn.global_add_pool(torch.ones_like(x)[edge_index[0]], batch[edge_index[0]])[:, :1]
        return counts + 20 * (28 - bonds).relu() * (counts[:, 2:] - counts)


def test_tage_deletes_less_on_a_brittle_encoder(monkeypatch):
    chosen, original = [], tage_module._gentle_prior
    monkeypatch.setattr(
        tage_module, "_gentle_prior", lambda *a: chosen.append(original(*a)) or chosen[-1]
    )
    for encoder in (Bonds(), Brittle()):
        TAGE(encoder, steps=16).fit(coloured(64))
    assert [prior for prior, _ in chosen] == [1, 3]
