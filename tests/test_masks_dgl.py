"""A 0/1 mask equals real deletion on DGL's layers, on dgllife's models and on user functions."""

import inspect
import threading
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captum_graph.attr import GNNExplainer, IntegratedGradients, Saliency
from helpers import FEATURES as D
from helpers import assert_gradients_match_differences, assert_masks_delete, random_edges

dgl = pytest.importorskip("dgl")
conv, fn = import_module("dgl.nn.pytorch.conv"), dgl.function


def make_graph(kind, nodes=12, edges=26, idtype=torch.int64):
    graph = dgl.graph(tuple(random_edges(nodes, edges, kind=kind)), num_nodes=nodes, idtype=idtype)
    count = graph.num_edges()
    graph.ndata.update(
        {
            "feat": torch.randn(nodes, D),
            "pos": torch.randn(nodes, 3),
            "kind": torch.arange(nodes) % 2,
        }
    )
    graph.edata.update(
        {"e": torch.rand(count, D), "w": torch.rand(count) + 0.5, "type": torch.arange(count) % 3}
    )
    return graph


def plain(layer, g):
    return layer(g, g.ndata["feat"])


def with_edge(name):
    return lambda layer, g: layer(g, g.ndata["feat"], g.edata[name])


def weighted(layer, g):
    return layer(g, g.ndata["feat"], edge_weight=g.edata["w"])


def normalised(layer, g):
    return conv.GraphConv.forward(
        layer[1], g, g.ndata["feat"], edge_weight=layer[0](g, g.edata["w"])
    )


PNA = (["mean", "max", "min", "std", "sum"], ["identity", "amplification", "attenuation"], 2.0)
LAYERS = {
    "GraphConv": (lambda: conv.GraphConv(D, D), plain),
    "EdgeWeightNorm": (
        lambda: nn.ModuleList([conv.EdgeWeightNorm(), conv.GraphConv(D, D, norm="none")]),
        normalised,
    ),
    "GATConv": (lambda: conv.GATConv(D, D, 2), plain),
    "GATv2Conv": (lambda: conv.GATv2Conv(D, D, 2), plain),
    "EGATConv": (lambda: conv.EGATConv(D, D, D, D, 2), lambda m, g: with_edge("e")(m, g)[0]),
    "EdgeGATConv": (lambda: conv.EdgeGATConv(D, D, D, 2), with_edge("e")),
    "TAGConv": (lambda: conv.TAGConv(D, D), plain),
    "RelGraphConv": (lambda: conv.RelGraphConv(D, D, 3), with_edge("type")),
    "SAGEConv": (lambda: conv.SAGEConv(D, D, "mean"), plain),
    "SGConv": (lambda: conv.SGConv(D, D, k=2), plain),
    "APPNPConv": (lambda: conv.APPNPConv(3, 0.1), plain),
    "GINConv": (lambda: conv.GINConv(nn.Linear(D, D)), plain),
    "GINEConv": (lambda: conv.GINEConv(nn.Linear(D, D)), with_edge("e")),
    "GatedGraphConv": (lambda: conv.GatedGraphConv(D, D, 2, 3), with_edge("type")),
    "GMMConv": (lambda: conv.GMMConv(D, D, D, 2, "mean"), with_edge("e")),
    "ChebConv": (lambda: conv.ChebConv(D, D, 3), lambda m, g: m(g, g.ndata["feat"], [2.0])),
    "AGNNConv": (conv.AGNNConv, plain),
    "NNConv": (lambda: conv.NNConv(D, D, nn.Linear(D, D * D)), with_edge("e")),
    "EdgeConv": (lambda: conv.EdgeConv(D, D), plain),
    "AtomicConv": (
        lambda: conv.AtomicConv(torch.ones(2) * 2, torch.rand(2), torch.ones(2)),
        lambda m, g: m(g, g.ndata["feat"][:, :1], g.edata["w"][:, None]),
    ),
    "CFConv": (lambda: conv.CFConv(D, D, D, D), with_edge("e")),
    "DotGatConv": (lambda: conv.DotGatConv(D, D, 2), plain),
    "TWIRLSConv": (lambda: conv.TWIRLSConv(D, D, D, 3), plain),
    "TWIRLSUnfoldingAndAttention": (
        lambda: conv.TWIRLSUnfoldingAndAttention(D, 0.5, 1, 3, 1),
        lambda m, g: m(g.add_self_loop(), g.ndata["feat"]),
    ),
    "GCN2Conv": (lambda: conv.GCN2Conv(D, 1), lambda m, g: m(g, g.ndata["feat"], g.ndata["feat"])),
    "HGTConv": (
        lambda: conv.HGTConv(D, 2, 2, 2, 3),
        lambda m, g: m(g, g.ndata["feat"], g.ndata["kind"], g.edata["type"]),
    ),
    "GroupRevRes": (lambda: conv.GroupRevRes(conv.GraphConv(D // 2, D // 2)), plain),
    "EGNNConv": (
        lambda: conv.EGNNConv(D, D, D),
        lambda m, g: torch.cat(m(g, g.ndata["feat"], g.ndata["pos"]), dim=1),
    ),
    "PNAConv": (lambda: conv.PNAConv(D, D, *PNA), plain),
    "DGNConv": (
        lambda: conv.DGNConv(D, D, ["dir1-av", "dir1-dx", "sum"], ["identity"], 2.0),
        lambda m, g: m(g, g.ndata["feat"], eig_vec=g.ndata["pos"]),
    ),
} | (
    {"GatedGCNConv": (lambda: conv.GatedGCNConv(D, D, D), lambda m, g: with_edge("e")(m, g)[0])}
    if hasattr(conv, "GatedGCNConv")
    else {}
)


def functions(message, reduce):
    def call(_, g):
        with g.local_scope():
            g.update_all(message, reduce)
            return g.ndata["out"]

    return nn.Identity, call


def send(edges):
    logit = (edges.src["feat"] * edges.dst["feat"]).sum(1, keepdim=True)
    return {"m": edges.src["feat"] * edges.data["e"], "logit": logit}


def attend(nodes):
    return {"out": (torch.softmax(nodes.mailbox["logit"], dim=1) * nodes.mailbox["m"]).sum(1)}


def on(transform):
    return lambda: conv.GraphConv(D, D), lambda m, g: m(transform(g), g.ndata["feat"])


def on_subgraph(layer, g):
    part = g.subgraph(torch.arange(0, g.num_nodes(), dtype=g.idtype)[2:])
    return layer(part, part.ndata["feat"])


def by_hand(_, g):
    source, target = g.edges()
    return g.ndata["feat"].index_add(0, target, g.ndata["feat"][source])


VARIANTS = {
    "weighted GraphConv": (lambda: conv.GraphConv(D, D), weighted),
    "SAGE pool": (lambda: conv.SAGEConv(D, D, "pool"), plain),
    "SAGE gcn": (lambda: conv.SAGEConv(D, D, "gcn"), plain),
    "GIN max": (lambda: conv.GINConv(nn.Linear(D, D), "max"), plain),
    "user message": functions(send, fn.mean("m", "out")),
    "user sum": functions(send, lambda nodes: {"out": nodes.mailbox["m"].sum(1)}),
    "user max": functions(send, lambda nodes: {"out": nodes.mailbox["m"].max(dim=1)[0]}),
    "user attention": functions(send, attend),
    "added loops": on(dgl.add_self_loop),
    "replaced loops": on(lambda g: g.remove_self_loop().add_self_loop()),
    "reversed": on(dgl.reverse),
    "symmetrised": on(dgl.to_bidirected),
    "rebuilt": on(lambda g: dgl.graph(g.edges(), num_nodes=g.num_nodes())),
    "subgraph": (lambda: conv.GATConv(D, D, 1), on_subgraph),
    "by hand": (nn.Identity, by_hand),
    "edge readout": (nn.Identity, lambda m, g: dgl.mean_edges(g, "e")),
    "adjacency": (nn.Identity, lambda m, g: g.adj_external().double() @ g.ndata["feat"]),
}
FOLLOWED = LAYERS | VARIANTS


def readout(make, call):
    layer = make().double().eval()

    def model(graph):
        rows = call(layer, graph).flatten(1)
        return torch.cat([rows.sin().sum(0), rows.square().mean(0)])[None]

    return model, layer


def deleting(model, module, graph):
    """The user's model on a graph without some edges, allowing the nodes that this isolates."""

    def without(kept):
        strict = [m for m in module.modules() if not getattr(m, "_allow_zero_in_degree", True)]
        for part in strict:
            part._allow_zero_in_degree = True
        smaller = dgl.edge_subgraph(graph, kept, relabel_nodes=False, store_ids=False)
        smaller.ndata["feat"] = smaller.ndata["feat"].clone()  # GroupRevRes frees its input.
        if isinstance(module, conv.EGATConv):
            smaller.in_degrees = lambda: torch.ones(1)
        output = model(smaller)
        for part in strict:
            part._allow_zero_in_degree = False
        return output

    return without


def test_every_layer_is_listed():
    def takes_graph(name):
        return list(inspect.signature(getattr(conv, name).forward).parameters)[1] != "adj"

    assert {n for n in conv.__all__ if takes_graph(n) and "CuGraph" not in n} == set(LAYERS)


@pytest.mark.parametrize("kind", ["directed", "undirected", "messy"])
@pytest.mark.parametrize("name", FOLLOWED)
def test_mask_equals_deletion(name, kind):
    graph, (model, layer) = make_graph(kind), readout(*FOLLOWED[name])
    masked = assert_masks_delete(model, graph, deleting(model, layer, graph), graph.num_edges())
    assert_gradients_match_differences(masked)


@pytest.mark.parametrize("name", FOLLOWED)
def test_replay_equals_the_plain_path(name):
    graph, (model, _) = make_graph("messy", idtype=torch.int32), readout(*FOLLOWED[name])
    explainer = IntegratedGradients(model)
    replayed = explainer.attribute(graph, target=0, n_steps=5, internal_batch_size=1)
    for profile in explainer._subject.profiles.values():
        profile.replayable = False
    assert_close(replayed, explainer.attribute(graph, target=0, n_steps=5, internal_batch_size=1))


def test_a_relational_layer_that_is_wide_enough_to_run_by_segments():
    """DGL slices them by an offset that is a tensor, and goes on adding to it."""
    graph, types = make_graph("directed"), torch.arange(26) % 3
    graph.edata["type"], layer = types, conv.RelGraphConv(16, 16, 3)

    def model(g):
        rows = layer(g, g.ndata["feat"].repeat(1, 4), g.edata["type"])
        return layer(g, rows.tanh(), g.edata["type"]).sum(0, keepdim=True)

    method, path = IntegratedGradients(model), {"target": 0, "n_steps": 6}
    assert_close(
        method.attribute(graph, internal_batch_size=1, **path), method.attribute(graph, **path)
    )
    assert all(profile.replayable for profile in method._subject.profiles.values())


def test_message_masks_equal_dgl_edge_weights():
    graph, layer = make_graph("directed").add_self_loop(), conv.GraphConv(D, D)
    weight = torch.ones(graph.num_edges(), requires_grad=True)
    layer(graph, graph.ndata["feat"], edge_weight=weight)[3, 1].backward()
    scores = Saliency(layer, masking="message").attribute(graph, index=3, target=1, abs=False)
    assert_close(scores, weight.grad)


@pytest.mark.parametrize("name", ["GCN", "GAT", "MPNN", "AttentiveFP"])
def test_dgllife_predictors(name):
    predictor = getattr(pytest.importorskip("dgllife.model"), f"{name}Predictor")
    uses_bonds = name in ("MPNN", "AttentiveFP")
    sizes = {"node_out_feats": 8, "edge_hidden_feats": 8} if name == "MPNN" else {}
    module = (predictor(D, D, **sizes) if uses_bonds else predictor(D)).double().eval()

    def model(g):
        return module(g, g.ndata["feat"], *[g.edata["e"]] * uses_bonds)

    graph = make_graph("undirected")
    assert_masks_delete(model, graph, deleting(model, module, graph), graph.num_edges())
    graphs = [graph, make_graph("undirected", 7, 8)]
    explainer = GNNExplainer(model, task="binary", steps=6)
    assert_close(explainer.attribute(graphs), [explainer.attribute(each) for each in graphs])


def test_other_threads_and_later_calls_run_dgl_as_it_is():
    graph, layer = make_graph("undirected").add_self_loop(), conv.GATConv(D, D, 1)
    kernels = import_module("dgl.ops.spmm")
    original, expected, seen = kernels.gspmm_internal, plain(layer, graph), []

    def model(g):
        thread = threading.Thread(target=lambda: seen.append(plain(layer, graph)))
        thread.start()
        thread.join()
        if kernels.gspmm_internal is not original and len(seen) > 5:
            raise KeyboardInterrupt
        return plain(layer, g).sum(0)

    with pytest.raises(KeyboardInterrupt):
        Saliency(model).attribute(graph, target=0)
    assert kernels.gspmm_internal is original
    assert not layer._allow_zero_in_degree
    for output in seen:
        assert_close(output, expected)


@pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")
@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_graphs_that_are_stored_in_one_compressed_format(layout, count):
    graphs = [make_graph("messy") for _ in range(count)]
    explain = Saliency(readout(*FOLLOWED["GraphConv"])[0]).attribute
    assert_close(explain([graph.formats(layout) for graph in graphs], 0), explain(graphs, 0))
