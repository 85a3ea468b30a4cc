"""With the same weights, PyG and DGL give the same scores. Needs both."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close

from captum_graph import attr
from captum_graph.attr import InputXGradient, Saliency
from captum_graph.errors import BindingError
from captum_graph.metrics import fidelity
from helpers import FEATURES as D
from helpers import dense
from twins import on_dgl
from zoo import METHODS, ON_ENCODERS, QUICK, NodeNet, explainer, make_graph

dgl = pytest.importorskip("dgl")
dglnn = pytest.importorskip("dgl.nn")
CLOSE = {"atol": 1e-6, "rtol": 0}


@torch.no_grad()
def twin_layer(layer):
    inputs, outputs = (
        (layer.nn.in_features, layer.nn.out_features)
        if isinstance(layer, gnn.GINConv)
        else (layer.in_channels, layer.out_channels)
    )
    if isinstance(layer, gnn.GINConv):
        return dglnn.GINConv(layer.nn)
    if isinstance(layer, gnn.GCNConv):
        twin = dglnn.GraphConv(inputs, outputs)
        pairs = [(twin.weight, layer.lin.weight.T)]
    elif isinstance(layer, gnn.SAGEConv):
        twin = dglnn.SAGEConv(inputs, outputs, "mean")
        pairs = [
            (twin.fc_neigh.weight, layer.lin_l.weight),
            (twin.fc_self.weight, layer.lin_r.weight),
            (twin.fc_self.bias, layer.lin_l.bias),
        ]
    else:
        twin = dglnn.GATConv(inputs, outputs, 1)
        pairs = [
            (twin.fc.weight, layer.lin.weight),
            (twin.attn_l, layer.att_src),
            (twin.attn_r, layer.att_dst),
        ]
    for parameter, value in pairs:
        parameter.copy_(value)
    return twin


class Twin(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.layers = nn.ModuleList(map(twin_layer, net.layers))
        self.loops = isinstance(net.layers[0], (gnn.GCNConv, gnn.GATConv))

    def forward(self, g, features):
        g = g.remove_self_loop().add_self_loop() if self.loops else g
        return self.layers[1](g, self.layers[0](g, features).flatten(1).tanh()).flatten(1)


def pooled(net, twin):
    return (
        lambda x, edge_index, batch: gnn.global_add_pool(net(x, edge_index), batch),
        lambda g, feat: dgl.ops.segment_reduce(g.batch_num_nodes(), twin(g, feat)),
    )


def linked(net, twin):
    return (
        lambda x, edge_index, pairs: net(x, edge_index)[pairs].prod(0),
        lambda g, feat, pairs: twin(g, feat)[pairs].prod(0),
    )


@pytest.mark.parametrize("level", ["graph", "node", "link"])
@pytest.mark.parametrize("layer", ["GCN", "SAGE", "GIN", gnn.GATConv])
@pytest.mark.parametrize("method", METHODS)
def test_every_method(method, layer, level):
    net = NodeNet(layer)
    models = (net, Twin(net))
    if level == "graph":
        models = pooled(*models)
    elif level == "link" and method not in ON_ENCODERS:
        models = linked(*models)
    graphs = [make_graph(20, 26, seed) for seed in range(3)]
    where = {"graph": {}, "node": {"index": [1, 7]}, "link": {"links": [[1, 7], [2, 9]]}}[level]
    results = []
    for model, dataset in zip(models, (graphs, list(map(on_dgl, graphs)))):
        inputs = dataset if level == "graph" else dataset[0]
        scores = explainer(method, model, dataset, level)(inputs, **where)
        scores = scores if level == "graph" else dense(scores)
        ranking = (
            [s.round(decimals=6) for s in scores] if level == "graph" else scores.round(decimals=6)
        )
        if level == "link" and method in ON_ENCODERS:
            results.append(scores)
        else:
            results.append((scores, fidelity(model, inputs, ranking, task="multiclass", **where)))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("method", [m for m in METHODS if hasattr(getattr(attr, m), "fit")])
def test_a_saved_explainer_moves_between_backends(method, tmp_path):
    net, graph, kind = NodeNet(), make_graph(), getattr(attr, method)
    (first, second), task = pooled(net, Twin(net)), {"task": "multiclass"}
    settings, call = ({}, task | {"head": nn.Identity()}) if method in ON_ENCODERS else (task, {})
    fitted = kind(first, **QUICK[method][0], **settings).fit([graph])
    fitted.save(tmp_path / "explainer")
    loaded = kind.load(tmp_path / "explainer", second)
    assert_close(loaded.attribute(on_dgl(graph), **call), fitted.attribute(graph, **call), **CLOSE)


def test_ways_to_take_links():
    twin, graph = Twin(NodeNet()), on_dgl(make_graph())
    first, *others = (
        dense(Saliency(model).attribute(graph, links=[[0], [4]]))
        for model in (
            lambda g, pairs: twin(g, g.ndata["feat"])[pairs].prod(0),
            lambda g, h, pairs: twin(g, h)[pairs].prod(0),
            lambda g, h, pairs=None: twin(g, h)[pairs].prod(0),
        )
    )
    assert_close(others, [first, first])


def test_batches_loaders_blocks_and_bare_features():
    net, graphs = NodeNet("SAGE"), [make_graph(seed=seed) for seed in range(3)]
    twin, twins = Twin(net), list(map(on_dgl, graphs))
    first, second = pooled(net, twin)
    expected = Saliency(first).attribute(graphs)
    assert_close(Saliency(second).attribute(dgl.batch(twins)), torch.cat(expected))
    loader = dgl.dataloading.GraphDataLoader([(g, 0) for g in twins], batch_size=2)
    assert_close(Saliency(second).attribute(loader), expected)

    def on_blocks(blocks, x):
        for layer, block in zip(twin.layers, blocks):
            x = layer(block, (x, x[: block.num_dst_nodes()])).tanh()
        return x

    assert_close(
        Saliency(lambda g: on_blocks([g] * 2, g.ndata["feat"])).attribute(twins[0], index=2),
        Saliency(lambda g: net(g.x, g.edge_index).tanh()).attribute(graphs[0], index=2),
    )
    assert_close(
        Saliency(lambda x, g: twin(g, x)).attribute(graphs[0].x, 1, True, (twins[0],)),
        Saliency(net).attribute(graphs[0].x, 1, True, (graphs[0].edge_index,)),
    )
    twins[0].ndata["label"] = torch.zeros(9)
    with pytest.raises(BindingError, match=r"'features'.*lambda g: model\(g, g.ndata"):
        Saliency(twin).attribute(twins[0], index=0)


@pytest.mark.parametrize("style", ["HeteroGraphConv", "update_all", "to_homogeneous"])
def test_heterogeneous_graphs(style):
    from test_heterogeneous import COUNTS, make_graph

    graph = make_graph()
    twin = dgl.heterograph({r: tuple(graph[r].edge_index) for r in graph.edge_types}, COUNTS)
    twin.ndata["feat"] = graph.x_dict
    convs = {r: gnn.SimpleConv() for r in graph.edge_types}
    twins = dglnn.HeteroGraphConv(
        {r[1]: dglnn.GraphConv(D, D, "none", False, False) for r in convs}
    )

    def layer(g, x):
        if style == "HeteroGraphConv":
            return twins(g, x)
        g = g.local_var()
        g.ndata["h"] = x
        flat = dgl.to_homogeneous(g, ndata=["h"]) if style == "to_homogeneous" else g
        flat.update_all(dgl.function.copy_u("h", "m"), dgl.function.sum("m", "h"))
        if flat is g:
            return g.ndata["h"]
        return {
            name: flat.ndata["h"][flat.ndata[dgl.NTYPE] == t] for t, name in enumerate(g.ntypes)
        }

    def twice(step):
        return lambda g, x: step(g, {name: rows.tanh() for name, rows in step(g, x).items()})

    stock = gnn.HeteroConv(convs)
    first = twice(lambda g, x: stock(x, g.edge_index_dict))
    scores = [
        dense(InputXGradient(model).attribute(inputs, 1, index=("paper", [2, 5])))
        for model, inputs in ((lambda g: first(g, g.x_dict), graph), (twice(layer), twin))
    ]
    assert_close(*scores, **CLOSE)
    assert any(each.any() for each in scores[0].values())


@pytest.mark.parametrize("wrt", ["nodes", "node_features"])
@pytest.mark.parametrize("layer", ["GCN", "SAGE", "GIN", gnn.GATConv])
def test_features_are_replayed_on_dgl_too(layer, wrt):
    net, graphs = NodeNet(layer), [make_graph(seed=seed) for seed in range(3)]
    first, second = (attr.IntegratedGradients(model) for model in pooled(net, Twin(net)))
    scores = second.attribute(list(map(on_dgl, graphs)), wrt=wrt, internal_batch_size=3)
    assert_close(scores, first.attribute(graphs, wrt=wrt), **CLOSE)
    assert [profile.replayable for profile in second._subject.profiles.values()] == [True]


@pytest.mark.parametrize("internal_batch_size", [None, 1])
def test_equal_nodes_share_a_maximum_along_a_path(internal_batch_size):
    """DGL's own kernel would give the whole gradient to the first of them."""
    graph = dgl.graph(([0, 1], [2, 2]))
    graph.ndata["feat"] = torch.tensor([[3.0], [3.0], [1.0]])
    method = attr.IntegratedGradients(lambda g: dgl.max_nodes(g, "feat"))
    scores = method.attribute(graph, wrt="nodes", internal_batch_size=internal_batch_size)
    assert_close(scores, torch.tensor([1.5, 1.5, 0]), **CLOSE)


def test_dgls_kernels_stay_where_ours_would_change_the_output(monkeypatch):
    from captum_graph_dgl import kernels

    net, graph = NodeNet("GIN"), make_graph()
    first, second = (attr.IntegratedGradients(model) for model in pooled(net, Twin(net)))
    monkeypatch.setitem(kernels._BINARY, "copy_lhs", lambda left, right: 2 * left)
    scores = second.attribute(on_dgl(graph), wrt="nodes")
    assert_close(scores, first.attribute(graph, wrt="nodes"), **CLOSE)
