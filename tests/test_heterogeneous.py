"""Heterogeneous graphs: scores per relation, equal to real deletion."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, HeteroData

from captum_graph import MaskedModel
from captum_graph.attr import TAGE, InputXGradient, Saliency
from captum_graph.errors import InputError
from captum_graph.metrics import fidelity
from helpers import FEATURES as D
from helpers import assert_gradients_match_differences, assert_masks_delete, dense
from zoo import METHODS, ON_ENCODERS, NodeNet, explainer

WRITES, WRITTEN = ("author", "writes", "paper"), ("paper", "by", "author")
CITES, TAGS, EMPTY = (
    ("paper", "cites", "paper"),
    ("paper", "in", "venue"),
    ("author", "no", "paper"),
)
COUNTS = {"paper": 14, "author": 9, "venue": 3}


def make_graph(seed=0):
    generator, graph = torch.Generator().manual_seed(seed), HeteroData()
    for name, count in COUNTS.items():
        graph[name].x = torch.randn(count, D, generator=generator)
    for relation, count in ((CITES, 15 + seed), (WRITES, 18), (TAGS, 8), (EMPTY, 0)):
        ends = [
            torch.randint(COUNTS[name], (count,), generator=generator) for name in relation[::2]
        ]
        graph[relation].edge_index = torch.stack(ends)
    graph[WRITTEN].edge_index = graph[WRITES].edge_index.flip(0)
    return graph


class Twice(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.first, self.second = make(), make()

    def forward(self, x_dict, edge_index_dict):
        hidden = {k: v.tanh() for k, v in self.first(x_dict, edge_index_dict).items()}
        return self.second(hidden, edge_index_dict)


class Flattened(nn.Module):
    """RGCN, on the homogeneous form of the graph."""

    def __init__(self):
        super().__init__()
        self.layer = gnn.RGCNConv(D, D, 5)

    def forward(self, data):
        flat = data.to_homogeneous(node_attrs=["x"], edge_attrs=[])
        rows = self.layer(flat.x, flat.edge_index, flat.edge_type)
        return {name: rows[flat.node_type == t] for t, name in enumerate(data.node_types)}


METADATA = make_graph().metadata()
MODELS = {
    "to_hetero": lambda: gnn.to_hetero(NodeNet("SAGE", D), METADATA),
    "HGT": lambda: Twice(lambda: gnn.HGTConv(D, D, METADATA, heads=2)),
    "HAN": lambda: Twice(lambda: gnn.HANConv(D, D, METADATA)),
    "HeteroConv": lambda: Twice(
        lambda: gnn.HeteroConv({r: gnn.GATConv(D, D, add_self_loops=False) for r in METADATA[1]})
    ),
    "RGCN": Flattened,
}


def run(model, graph):
    return (
        model(graph) if isinstance(model, Flattened) else model(graph.x_dict, graph.edge_index_dict)
    )


def flat(scores):
    return torch.cat([dense(scores[relation]) for relation in sorted(scores)], dim=-1)


def keeping(graph, kept):
    relations = sorted(graph.edge_types)
    parts = kept.split([graph[relation].num_edges for relation in relations])
    return graph.edge_subgraph(dict(zip(relations, parts)))


@pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")
@pytest.mark.parametrize("name", MODELS)
def test_masks_equal_deletion_and_crops_equal_the_whole(name):
    model, graph = MODELS[name]().eval(), make_graph()
    without = lambda kept: run(model, keeping(graph, kept))["paper"][2]  # noqa: E731
    masked = assert_masks_delete(model, graph, without, graph.num_edges, index=("paper", 2))
    assert_gradients_match_differences(masked)
    scores = InputXGradient(model).attribute(graph, 0, index=("paper", [5, 2]))
    assert_close(flat(scores)[1], InputXGradient(masked).attribute(torch.ones(1, 59), 0)[0])


@pytest.mark.parametrize("method", METHODS)
def test_a_relation_that_is_empty_or_out_of_reach_scores_zero(method):
    model, graph = MODELS["to_hetero"](), make_graph()
    scores = explainer(method, model, graph, "node")(graph, index=("paper", 2))
    assert set(scores) == set(graph.edge_types)
    assert scores[EMPTY].shape == (0,)
    assert not scores[TAGS].any()
    assert scores[WRITES].any()


@pytest.mark.parametrize("method", METHODS)
def test_whole_heterogeneous_graphs(method):
    net, dataset = MODELS["HeteroConv"](), [make_graph(seed) for seed in range(3)]

    def model(x_dict, edge_index_dict, batch_dict):
        return gnn.global_add_pool(net(x_dict, edge_index_dict)["paper"], batch_dict["paper"])

    attribute = explainer(method, model, dataset)
    scores = attribute(dataset)
    assert_close(scores, [attribute(graph) for graph in dataset])
    assert not any(each[TAGS].any() for each in scores)
    together = attribute(Batch.from_data_list(dataset), internal_batch_size=2)
    assert_close(together[CITES], torch.cat([each[CITES] for each in scores]))
    result = fidelity(model, dataset, scores, task="multiclass")
    assert_close(result.plus[1:2], fidelity(model, dataset[1], scores[1], task="multiclass").plus)


def score_links(z, pairs):
    return (z["author"][pairs[0]] * z["paper"][pairs[1]]).sum(1)


@pytest.mark.parametrize("method", METHODS)
def test_links_between_types(method):
    net, graph, links = MODELS["to_hetero"](), make_graph(), torch.tensor([[1, 4], [3, 13]])

    def model(x_dict, edge_index_dict, edge_label_index):
        return score_links(net(x_dict, edge_index_dict), edge_label_index)

    subject, head = (net, {"head": score_links}) if method in ON_ENCODERS else (model, {})
    attribute = explainer(method, subject, graph, "link", "binary", {"links": (WRITES, links)})
    scores = attribute(graph, links=(WRITES, links), target=1, **head)
    second = attribute(graph, links=(WRITES, links[:, 1:]), target=1, **head)
    assert_close(flat(scores)[1:], flat(second))
    assert flat(second).any()
    if method == "InputXGradient":
        whole = InputXGradient(MaskedModel(model, graph, links=(WRITES, links[:, 1:])))
        assert_close(flat(second), whole.attribute(torch.ones(1, 59), 0))


def test_an_edge_is_tied_to_its_reverse_in_another_relation():
    model, graph = MODELS["to_hetero"](), make_graph().edge_type_subgraph([WRITES, WRITTEN])
    model = gnn.to_hetero(NodeNet("SAGE"), graph.metadata())
    scores = Saliency(model).attribute(graph, index=("author", 1))
    assert torch.equal(scores[WRITES], scores[WRITTEN])


def test_features_by_node_type():
    model, graph = MODELS["to_hetero"]().eval(), make_graph()
    scores = InputXGradient(model).attribute(graph, 1, index=("author", 3), wrt="node_features")
    x_dict = {name: x.clone().requires_grad_() for name, x in graph.x_dict.items()}
    model(x_dict, graph.edge_index_dict)["author"][3, 1].backward()
    for name in ("paper", "author"):
        assert_close(scores[name], x_dict[name].grad * graph[name].x)


def test_one_tage_serves_every_node_type():
    model, graph = MODELS["HGT"](), make_graph()
    tage = TAGE(model, level="node", steps=6).fit(graph)
    for name in COUNTS:
        assert flat(tage.attribute(graph, index=(name, 1), condition=torch.ones(D))).any()
    with pytest.raises(InputError, match="node_type, nodes"):
        tage.attribute(graph, index=1, condition=torch.ones(D))
