"""Models and inputs in the forms that they take in real projects."""

import sys
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import add_self_loops, scatter

from captum_graph import attr
from captum_graph.attr import DeepLift, GNNExplainer, IntegratedGradients, Saliency
from helpers import FEATURES as D
from helpers import assert_masks_delete, dense
from test_heterogeneous import MODELS, score_links
from test_heterogeneous import make_graph as typed_graph
from zoo import METHODS, GraphNet, NodeNet, explainer, make_dataset, make_graph


class BondConv(gnn.MessagePassing):
    """Adds self-loops with a bond code of their own, as pretrained molecule models do."""

    def __init__(self):
        super().__init__()
        self.linear, self.bonds = nn.Linear(8, 8), nn.ModuleList(nn.Embedding(6, 8) for _ in "ab")

    def forward(self, x, edge_index, edge_attr):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        loops = torch.zeros(len(x), 2)
        loops[:, 0] = 4
        codes = torch.cat((edge_attr, loops.to(edge_attr.device).to(edge_attr.dtype)))
        bonds = self.bonds[0](codes[:, 0]) + self.bonds[1](codes[:, 1])
        scale = scatter(torch.ones(len(codes)), edge_index[0], dim_size=len(x)).pow(-0.5)
        scale[scale == torch.inf] = 0
        return self.propagate(
            edge_index, x=self.linear(x), bonds=bonds, norm=scale[edge_index].prod(0)
        )

    def message(self, x_j, bonds, norm):
        return norm.view(-1, 1) * (x_j + bonds)


class MoleculeNet(nn.Module):
    def __init__(self, readout):
        super().__init__()
        self.atoms, self.convs = nn.Embedding(9, 8), nn.ModuleList([BondConv(), BondConv()])
        self.norm, self.readout = gnn.BatchNorm(8), readout

    def forward(self, data):
        x = self.atoms(data.x).sum(1)
        for conv in self.convs:
            x = x + self.norm(conv(x, data.edge_index, data.edge_attr)).relu()
        return self.readout(x, data.batch)[:, :3]


READOUTS = {
    "mean": gnn.MeanAggregation,
    "attention": lambda: gnn.AttentionalAggregation(nn.Linear(8, 1)),
}


def molecules():
    dataset = make_dataset(4)
    for graph in dataset:
        graph.x = torch.randint(9, (graph.num_nodes, 2))
        graph.edge_attr = torch.randint(3, (graph.num_edges, 2))
    return dataset


@pytest.mark.parametrize("method", METHODS)
def test_a_molecule_model_with_codes(method):
    model, dataset = MoleculeNet(READOUTS["attention"]()), molecules()
    attribute = explainer(method, model, dataset)
    assert_close(attribute(dataset), [attribute(graph) for graph in dataset], atol=1e-6, rtol=0)


@pytest.mark.parametrize("wrt", ["edges", "nodes", "node_features", "edge_features"])
@pytest.mark.parametrize("readout", READOUTS)
def test_it_is_masked_exactly_and_explained_completely(readout, wrt):
    model, graph = MoleculeNet(READOUTS[readout]()).eval(), molecules()[0]
    assert_masks_delete(
        model, graph, lambda kept: model(graph.edge_subgraph(kept)), graph.num_edges
    )
    for method, options in ((DeepLift, {}), (IntegratedGradients, {"n_steps": 400})):
        scores, delta = method(model).attribute(
            graph, wrt=wrt, return_convergence_delta=True, **options
        )
        assert delta.abs() < 0.01 * scores.abs().sum()


def test_wrappers_and_stock_models():
    net, graph = gnn.GCN(D, 8, 2, 3, jk="cat", dropout=0.5), make_graph()
    expected = Saliency(net).attribute(graph, index=1)
    stack = gnn.Sequential("x, edge_index", [(net, "x, edge_index -> x")])
    assert_close(Saliency(stack).attribute(graph, index=1), expected)
    assert_close(Saliency(torch.compile(net, backend="eager")).attribute(graph, index=1), expected)
    graph.edge_index = EdgeIndex(graph.edge_index, sparse_size=(9, 9))
    assert_close(Saliency(net).attribute(graph, index=1), expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_dataset_object(method):
    model, graphs, dataset = GraphNet(), make_dataset(), InMemoryDataset()
    for number, graph in enumerate(graphs):
        graph.y, graph.smiles = torch.tensor([number % 2]), "C" * number
    dataset.data, dataset.slices = dataset.collate(graphs)
    assert_close(
        explainer(method, model, dataset)(dataset[1:]), explainer(method, model, graphs)(graphs[1:])
    )


@pytest.mark.parametrize("method", METHODS)
def test_an_isolated_target_scores_zero(method):
    graph = make_graph()
    graph = Data(x=torch.cat([graph.x, graph.x[:1]]), edge_index=graph.edge_index)
    attribute = explainer(method, NodeNet(), graph, "node")
    assert not attribute(graph, index=9).any()
    assert_close(dense(attribute(graph, index=[9, 0, 9]))[1], attribute(graph, index=0))


def test_a_graph_that_was_split_for_link_prediction():
    net, (graph, _, _) = NodeNet(), RandomLinkSplit(is_undirected=True)(make_graph(30, 60))

    def model(x, edge_index, edge_label_index):
        return net(x, edge_index)[edge_label_index].prod(0).sum(1)

    method, links = GNNExplainer(model, task="binary", steps=6), graph.edge_label_index[:, :3]
    bare = Data(x=graph.x, edge_index=graph.edge_index)
    assert_close(*(dense(method.attribute(each, links=links)) for each in (graph, bare)))


def test_a_predicted_relation_need_not_be_in_the_graph():
    net, graph = MODELS["to_hetero"](), typed_graph()
    method = Saliency(lambda g, pairs: score_links(net(g.x_dict, g.edge_index_dict), pairs))
    known, new = (
        dense(method.attribute(graph, links=(("author", name, "paper"), [[1], [2]])))
        for name in ("writes", "reviews")
    )
    assert_close(known, new)


COLLATED = {
    "strings": lambda g: torch.tensor([len(smiles) for smiles in g.smiles]),
    "numbers": lambda g: g.atoms.long(),
    "arrays": lambda g: torch.tensor([row[0] for row in g.descriptors]),
}


@pytest.mark.parametrize("attribute", COLLATED)
@pytest.mark.parametrize("method", ["Saliency", "GNNExplainer", "Occlusion", "TAGE"])
def test_a_model_that_expects_attributes_as_a_batch_has_them(method, attribute):
    net, dataset = GraphNet(), make_dataset()
    for atoms, graph in enumerate(dataset, 2):
        graph.smiles, graph.atoms, graph.descriptors = "C" * atoms, atoms, np.array([atoms, 0])
        graph.factor = torch.tensor([atoms])

    def scores(read):
        attribute = explainer(
            method, lambda g: net(g.x, g.edge_index, g.batch) * read(g)[:, None], dataset
        )
        return attribute(dataset), attribute(dataset[2])

    assert_close(scores(COLLATED[attribute]), scores(lambda g: g.factor))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_checkpointed_layers(method, reentrant):
    plain, dataset = GraphNet(), make_dataset()
    model, before = deepcopy(plain), dict(vars(CheckpointFunction))
    for layer in model.nodes.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=reentrant)
    assert_close(*(explainer(method, each)(dataset) for each in (model, plain)))
    assert dict(vars(CheckpointFunction)) == before


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", [nn.DataParallel, nn.parallel.DistributedDataParallel])
@pytest.mark.parametrize("method", ["Saliency", "GNNExplainer", "Occlusion", "TAGE"])
def test_a_model_in_a_parallel_wrapper(method, kind, process_group):
    plain, dataset = GraphNet(), make_dataset()
    expected, wrapped = explainer(method, plain)(dataset), kind(plain)
    plain.cpu()  # DataParallel moves it to a GPU, if there is one.
    for model in (wrapped, lambda g: wrapped(g.x, g.edge_index, g.batch)):
        assert_close(explainer(method, model)(dataset), expected)
    assert "forward" not in vars(wrapped)


@pytest.mark.parametrize("method", ["Saliency", "GNNExplainer", "TAGE"])
def test_autocast(method):
    torch.set_default_dtype(torch.float32)
    model, dataset = GraphNet(), make_dataset()
    expected = torch.cat(explainer(method, model)(dataset, target=0))
    with torch.autocast("cpu", torch.bfloat16):
        scores = torch.cat(explainer(method, model)(dataset, target=0))
    assert torch.corrcoef(torch.stack([scores.float(), expected]))[0, 1] > 0.9


@pytest.mark.parametrize("level", ["graph", "node"])
@pytest.mark.parametrize("method", METHODS)
def test_a_model_in_bfloat16(method, level):
    torch.set_default_dtype(torch.float32)
    model, graph = (GraphNet if level == "graph" else NodeNet)(), make_graph(12, 20)
    where = {"target": 0} | ({"index": 1} if level == "node" else {})
    expected = explainer(method, model, graph, level)(graph, **where)
    graph.x = graph.x.bfloat16()
    scores = explainer(method, model.bfloat16(), graph, level)(graph, **where)
    assert scores.shape == expected.shape
    if method != "SubgraphX" and not hasattr(getattr(attr, method), "fit"):  # These amplify noise.
        assert_close(scores.float(), expected, atol=0.2 * float(expected.abs().max()), rtol=0)
