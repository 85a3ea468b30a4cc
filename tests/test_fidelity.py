"""Fidelity against a version that deletes edges one graph at a time."""

import math

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch

from captum_graph.errors import InputError
from captum_graph.metrics import fidelity
from captum_graph.testing import graphs
from zoo import GraphNet, make_dataset, make_graph


def units_of(graph):
    """Lists of edge ids that are deleted together, without the loops."""
    pairs = list(map(tuple, graph.edge_index.T.tolist()))
    if sorted(pairs) != sorted(pair[::-1] for pair in pairs):
        return [[edge] for edge, (a, b) in enumerate(pairs) if a != b]
    units, taken = [], set()
    for edge, (a, b) in enumerate(pairs):
        if a != b and edge not in taken:
            reverse = next(e for e, pair in enumerate(pairs) if pair == (b, a) and e not in taken)
            taken |= {edge, reverse}
            units.append([edge, reverse])
    return units


def slow_fidelity(value, graph, scores, fraction):
    ranked = sorted(units_of(graph), key=lambda unit: -float(scores[unit].mean()))
    count = math.ceil(round(fraction * len(ranked), 6))

    def without(units):
        kept = [e for e in range(graph.num_edges) if not any(e in unit for unit in units)]
        return value(graph.x, graph.edge_index[:, kept])

    return torch.stack([without([]) - without(part) for part in (ranked[:count], ranked[count:])])


@pytest.mark.parametrize("task", ["multiclass", "binary", "multilabel", "regression"])
@given(dataset=st.lists(graphs(), min_size=1, max_size=4), fraction=st.sampled_from([0.1, 0.5, 1]))
def test_equals_the_slow_version(task, dataset, fraction):
    model = GraphNet("GIN", outputs=1 if task == "binary" else 3).eval()
    value = {
        "multiclass": lambda *graph: model(*graph).softmax(1)[0, 0],
        "binary": lambda *graph: 1 - model(*graph).sigmoid()[0, 0],
        "multilabel": lambda *graph: model(*graph).sigmoid()[0, 0],
        "regression": lambda *graph: model(*graph)[0, 0],
    }[task]
    scores = [torch.randint(3, (graph.num_edges,)).double() for graph in dataset]  # Many ties.
    expected = torch.stack([slow_fidelity(value, *pair, fraction) for pair in zip(dataset, scores)])
    expected = expected.abs() if task == "regression" else expected
    for inputs, given_scores in (
        (dataset, scores),
        (Batch.from_data_list(dataset), torch.cat(scores)),
    ):
        result = fidelity(model, inputs, given_scores, task=task, target=0, fraction=fraction)
        assert_close(torch.stack(result, dim=1), expected)


def test_a_tenth_of_thirty_is_three():
    model, graph, scores = GraphNet(), make_graph(12, 30), torch.rand(60)
    assert_close(*(fidelity(model, graph, scores, task="multiclass", k=k) for k in (None, 3)))


def test_all_targets():
    model, dataset = GraphNet(), make_dataset()
    scores = [torch.rand(3, graph.num_edges) for graph in dataset]
    result = fidelity(model, dataset, scores, task="multilabel", target="all")
    second = fidelity(model, dataset, [s[1] for s in scores], task="multilabel", target=1)
    assert_close(result.plus[1], second.plus)


def test_works_where_masks_cannot_follow():
    model, graph = GraphNet(lambda i, o: gnn.SAGEConv(i, o, "median")).eval(), make_graph()
    scores = torch.rand(graph.num_edges)
    expected = slow_fidelity(lambda *g: model(*g).softmax(1)[0, 1], graph, scores, 0.1)
    assert_close(torch.cat(fidelity(model, graph, scores, task="multiclass", target=1)), expected)


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([torch.rand(5)], {}, r"scores has shape \(5,\)"),
        ([torch.rand(28)] * 2, {}, "2 entries"),
        ([], {}, "0 entries"),
        ([torch.full((28,), torch.nan)], {}, "NaN"),
        ([torch.rand(28)], {"fraction": 10}, "fraction"),
        ([torch.rand(28)], {"k": -1}, "k must"),
    ],
)
def test_bad_arguments(scores, options, message):
    with pytest.raises(InputError, match=message):
        fidelity(GraphNet(), [make_graph()], scores, task="multiclass", **options)


def test_a_model_that_fails_once_no_edge_is_left():
    def total(x, edge_index):
        return gnn.SimpleConv()(x, edge_index).sum(0)

    def needing_edges(x, edge_index):
        return total(x, edge_index) + 0 * edge_index.max()

    graph = make_graph()
    scores, setting = torch.rand(graph.num_edges), {"task": "multiclass", "fraction": 1.0}
    expected = fidelity(total, graph, scores, **setting)
    assert_close(fidelity(needing_edges, graph, scores, **setting), expected)
