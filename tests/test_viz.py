"""What the pictures show, read back from their artists."""

import io

import pytest
import torch
from matplotlib import pyplot
from matplotlib.patches import ArrowStyle
from torch.testing import assert_close

from captum_graph import viz
from captum_graph.errors import InputError
from captum_graph.metrics import FidelityCurve
from captum_graph.testing import Sketch

AWKWARD = r"_cost $\notacommand$"


@pytest.fixture(autouse=True)
def rendered():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).savefig(io.BytesIO(), dpi=30)
    pyplot.close("all")


def is_orange(colour):
    return colour[0] > colour[2] + 0.1


def is_blue(colour):
    return colour[2] > colour[0] + 0.1


@pytest.mark.parametrize("backend", ["pyg", "dgl"])
def test_edges_take_the_sign_and_direction_of_their_scores(backend):
    graph, ax = Sketch(4, [(0, 1), (1, 0), (2, 1), (2, 2)]).on(backend), pyplot.subplots()[1]
    assert viz.draw_graph(graph, torch.tensor([3.0, 1, -1, 0]), labels=[AWKWARD] * 4, ax=ax) is ax
    opposing, supporting = ax.patches
    assert is_blue(opposing.get_edgecolor()) and is_orange(supporting.get_edgecolor())
    assert isinstance(opposing.get_arrowstyle(), ArrowStyle.CurveFilledB)
    assert isinstance(supporting.get_arrowstyle(), ArrowStyle.Curve)
    assert ax.figure.axes[1].get_ylim() == (-2, 2)
    assert [text.get_text() for text in ax.texts] == [AWKWARD] * 4


def test_a_neighbourhood_shows_only_the_strongest_edges():
    path = Sketch(50, [(n + 1, n) for n in range(49)]).on("pyg")
    scores = torch.zeros(2, 49).index_fill(1, torch.arange(5), 1) / (1 + torch.arange(49))
    ax = viz.draw_neighbourhood(path, scores.to_sparse()[1], index=0, max_edges=3)
    assert [t.get_text() for t in ax.texts] == [*"0123", "the strongest 3 of 5 connections"]
    assert len(viz.draw_neighbourhood(path, torch.zeros(49), links=[3, 9]).texts) == 2


def test_node_types_get_a_key():
    graph = Sketch.random(0, typed=True).on("pyg")
    scores = {key: torch.rand(index.shape[1]) for key, index in graph.edge_index_dict.items()}
    ax = viz.draw_graph(graph, scores, node_scores={"a": torch.rand(3)})
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b"]
    assert not viz.draw_graph(Sketch(1, []).on("pyg"), torch.zeros(0)).patches


def test_feature_bars():
    ax = viz.draw_features(torch.tensor([[1.0, -2, 0.1], [1, -1, 0]]), ["a", AWKWARD, "c"], top=2)
    assert [bar.get_width() for bar in ax.patches] == [2, -3]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", AWKWARD]
    assert is_orange(ax.patches[0].get_facecolor()) and is_blue(ax.patches[1].get_facecolor())


def test_fidelity_curves():
    curve = FidelityCurve(torch.tensor([0.1, 0.5]), torch.rand(2, 7), torch.rand(2, 7))
    ax = viz.draw_fidelity_curves({AWKWARD: curve}, "minus")
    expected = torch.stack([1 - curve.fractions, curve.minus.mean(1)], dim=1)
    assert_close(torch.tensor(ax.lines[0].get_xydata()), expected)
    assert ax.get_legend().get_texts()[0].get_text() == AWKWARD


def test_a_grid_has_a_row_per_molecule_and_a_column_per_task():
    scores = [torch.tensor([[1.0] * 4, [-5.0] * 4]), torch.tensor([[-0.1] * 2, [0.1] * 2])]
    axes = viz.draw_molecule_grid(["CCO", "CN"], scores, ["first", AWKWARD])
    tints = [[ax.images[0].get_array().mean((0, 1)) for ax in row] for row in axes]
    assert [[tint[0] > tint[2] for tint in row] for row in tints] == [[True, False], [False, True]]
    assert [ax.get_title() for ax in axes.flat] == ["first", AWKWARD, "", ""]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda g: viz.draw_graph(g, torch.rand(3, 1)), "one graph and one target"),
        (lambda g: viz.draw_graph(g, [torch.rand(1)]), "one graph and one target"),
        (lambda g: viz.draw_graph(g, torch.tensor([torch.nan])), "NaN"),
        (lambda g: viz.draw_graph(g, labels=["a"]), "1 labels for 2"),
        (lambda g: viz.draw_graph(g, max_edges=10**6), "at most"),
        (lambda g: viz.draw_neighbourhood(g, torch.rand(1), [0, 1]), "one node"),
        (lambda g: viz.draw_features(torch.rand(3), ["a"]), "1 names for 3"),
        (lambda g: viz.draw_molecule_grid(["CC"], [torch.rand(2, 2)], ["a"]), r"\[1, 2\] tasks"),
    ],
)
def test_bad_input(draw, message):
    with pytest.raises(InputError, match=message):
        draw(Sketch(2, [(0, 1)]).on("pyg"))
