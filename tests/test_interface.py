"""Binding, tasks, targets, ties, and the errors for bad input."""

import captum.attr
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import coalesce, to_undirected

from captum_graph import MaskedModel, attr
from captum_graph.attr import GNNExplainer, InputXGradient, IntegratedGradients, Saliency
from captum_graph.errors import (
    BindingError,
    CaptumGraphWarning,
    InputError,
    UnsupportedModelError,
)
from helpers import FEATURES as D
from zoo import METHODS, GraphNet, NodeNet, explainer, make_dataset, make_graph


def signed(model, graph, target=0, **options):
    return InputXGradient(model, **options).attribute(graph, target=target)


@pytest.mark.parametrize("method", METHODS)
def test_methods_are_captum_attributions_with_named_keywords(method):
    assert issubclass(getattr(attr, method), captum.attr.Attribution)
    assert getattr(attr, method).get_name() == method
    with pytest.raises(TypeError, match="stepz"):
        getattr(attr, method)(GraphNet(), stepz=3)


def test_ways_to_take_a_graph():
    net, graph = GraphNet().eval(), make_graph()

    class Takes(nn.Module):
        def forward(self, data):
            return net(data.x, data.edge_index, data.batch)

    for model in (
        Takes(),
        net.forward,
        lambda batch: net(batch.x, batch.edge_index, batch.batch),
        lambda edge_index, x, *, batch: net(x, edge_index, batch),
        lambda x, edge_index, edge_attr, batch: net(x, edge_index, batch),
        lambda *args: net(args[0].x, args[0].edge_index),
        lambda g: (net(g.x, g.edge_index), "extra")[0][0],
    ):
        assert_close(signed(model, graph), signed(net, graph))
    scaled = InputXGradient(lambda x, edge_index, factor: factor * net(x, edge_index))
    assert_close(scaled.attribute(graph, 0, additional_forward_args=3), 3 * signed(net, graph))


def test_the_binding_error_shows_a_lambda():
    net, graph = GraphNet(), make_graph()
    with pytest.raises(BindingError, match=r"'adjacency'.*lambda g: model\(g.x, g.edge_index"):
        signed(lambda features, adjacency: net(features, adjacency), graph)
    with pytest.raises(BindingError, match=r"not a tuple.*lambda g: .*\[0\]"):
        signed(lambda x, edge_index: (net(x, edge_index), x), graph)


def test_fields_are_bound_by_name_even_with_as_many_edges_as_nodes():
    layer = gnn.GINEConv(nn.Linear(D, 2))
    graph = make_graph(8, 8, kind="directed")
    graph.edge_attr, graph.charge = torch.randn(8, D), torch.randn(8, 1)

    def model(x, edge_index, edge_weight=None, edge_attr=None, charge=None, batch=None):
        assert edge_weight is None
        return gnn.global_add_pool(layer(x * charge, edge_index, edge_attr), batch)

    kept = torch.arange(8) % 3 > 0
    expected = model(graph.x, graph.edge_index[:, kept], None, graph.edge_attr[kept], graph.charge)
    assert_close(MaskedModel(model, graph)(kept[None].double()), expected)


def test_a_per_edge_field_is_never_guessed_from_an_ambiguous_length():
    layer, graph = gnn.GraphConv(D, 2), make_graph(8, 8, kind="directed")
    graph.strength = torch.rand(8)
    with pytest.raises(UnsupportedModelError, match="edge_"):
        signed(lambda g: layer(g.x, g.edge_index, g.strength).sum(0), graph)


def test_attributes_of_the_whole_graph_follow_unions():
    net, dataset = GraphNet(), make_dataset()
    for number, graph in enumerate(dataset):
        graph.heat, graph.name = torch.tensor([[number + 1.0]]), f"graph {number}"
        graph.y = torch.tensor([[torch.nan]])

    def model(g):
        return net(g.x, g.edge_index, g.batch) * g.heat

    expected = [(i + 1) * signed(net, graph) for i, graph in enumerate(dataset)]
    assert_close(signed(model, dataset), expected)
    assert_close(signed(model, Batch.from_data_list(dataset)), torch.cat(expected))


def test_kinds_of_input():
    net, dataset = GraphNet(), make_dataset(3)
    expected = signed(net, dataset)
    records = [("name", graph, 1) for graph in dataset]
    for inputs in (tuple(dataset), iter(dataset), records, DataLoader(records, batch_size=2)):
        assert_close(signed(net, inputs), expected)
    assert_close(signed(net, records[0]), expected[0])
    assert signed(net, []) == []
    with pytest.raises(InputError, match="shuffle"):
        signed(net, DataLoader(dataset, shuffle=True))
    with pytest.raises(InputError, match="not str"):
        signed(net, "CCO")


@pytest.mark.parametrize("change", [coalesce, to_undirected, "cache"])
@pytest.mark.parametrize("method", ["Saliency", "IntegratedGradients", "GNNExplainer"])
def test_coalescing_symmetrising_and_caching_change_nothing(method, change):
    net, graph = GraphNet().eval(), make_graph()
    expected = explainer(method, net)(graph)
    if change == "cache":
        for layer in net.nodes.layers:
            layer.cached = True
        net(graph.x, graph.edge_index)
        cache = net.nodes.layers[0]._cached_edge_index
        assert_close(explainer(method, net)(graph), expected)
        assert net.nodes.layers[0]._cached_edge_index is cache
    else:
        changed = explainer(method, lambda g: net(g.x, change(g.edge_index), g.batch))
        assert_close(changed(graph), expected)


@pytest.mark.parametrize("masking", ["delete", "message"])
@pytest.mark.parametrize("layer", ["GCN", "GAT", "GIN"])
def test_each_score_belongs_to_its_own_edge_among_self_loops(layer, masking):
    net, graph = GraphNet(layer), make_graph(kind="directed")
    loops = torch.arange(graph.num_nodes).repeat(2, 1)
    looped = Data(x=graph.x, edge_index=torch.cat([graph.edge_index, loops], dim=1))
    scores = signed(net, looped, masking=masking)
    order = (looped.edge_index[0] * 99 + looped.edge_index[1]).argsort()
    looped.edge_index = looped.edge_index[:, order]
    assert_close(signed(net, looped, masking=masking), scores[order])
    if layer != "GIN":  # These replace loops with their own.
        assert_close(scores[: graph.num_edges], signed(net, graph, masking=masking))
        assert not scores[graph.num_edges :].any()


@pytest.mark.parametrize("masking", ["delete", "message"])
def test_a_hand_written_aggregation_after_a_stock_layer_is_masked(masking):
    stock, graph = gnn.GraphConv(D, D), make_graph(kind="directed")

    def model(g, weight=None):
        hidden, (source, target) = stock(g.x, g.edge_index, weight), g.edge_index
        messages = hidden[source] if weight is None else hidden[source] * weight[:, None]
        return torch.zeros_like(hidden).index_add(0, target, messages).sin().sum(0)

    weight = torch.ones(graph.num_edges, requires_grad=True)
    model(graph, weight)[0].backward()
    assert_close(signed(model, graph, masking=masking), weight.grad)


@pytest.mark.parametrize("masking", ["delete", "message"])
def test_an_aggregation_out_of_sight_is_an_error(masking):
    stock = gnn.GraphConv(D, D)

    def model(g):
        source, target = torch.tensor(g.edge_index.tolist(), dtype=torch.long)
        hidden = stock(g.x, g.edge_index)
        return torch.zeros_like(hidden).index_add(0, target, hidden[source]).sin().sum(0)

    with pytest.raises(UnsupportedModelError, match="cannot follow"):
        signed(model, make_graph(), masking=masking)


def test_message_masks_tell_scalar_messages_from_degrees():
    graph = make_graph(kind="directed")

    def model(g, weight=1.0):
        (source, target), empty = g.edge_index, g.x.new_zeros(len(g.x))
        messages = g.x[source].sum(1)
        degrees = empty.index_add(0, target, torch.ones_like(messages))
        return (empty.index_add(0, target, messages * weight) / (degrees + 1)).sin().sum()

    weight = torch.ones(graph.num_edges, requires_grad=True)
    model(graph, weight).backward()
    assert_close(signed(model, graph, masking="message"), weight.grad)


def test_a_model_that_ignores_its_edges_scores_zero_and_is_told():
    net, graph = GraphNet(), make_graph()
    with pytest.warns(CaptumGraphWarning, match="does not depend"):
        assert not signed(lambda g: net(g.x, graph.edge_index), graph).any()


TASKS = [("binary", 1, None), ("regression", 1, None), ("multiclass", 3, None)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("task", "outputs", "target"), [*TASKS, ("multilabel", 617, 600)])
def test_every_task_gives_scores_that_depend_on_the_model(method, task, outputs, target):
    graph = make_graph(30, 40)
    first, second = (
        explainer(method, GraphNet(outputs=outputs), task=task)(graph, target=target) for _ in "ab"
    )
    assert first.isfinite().all()
    assert len(torch.cat([first, second]).unique()) > 2
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("method", METHODS)
def test_targets(method):
    net, dataset = GraphNet().eval(), make_dataset(3)
    attribute = explainer(method, net)
    each = [attribute(dataset, target=target) for target in range(3)]
    assert_close(attribute(dataset, target="all"), [torch.stack(of) for of in zip(*each)])
    chosen = attribute(dataset, target=[2, 0, 1], internal_batch_size=2)
    assert_close(chosen, [each[2][0], each[0][1], each[1][2]])
    predicted = [int(net(graph.x, graph.edge_index).argmax()) for graph in dataset]
    assert_close(attribute(dataset), attribute(dataset, target=torch.tensor(predicted)))


def test_a_task_explains_the_log_odds():
    net, graph = GraphNet(), make_graph()

    def probabilities(g):
        return net(g.x, g.edge_index).softmax(1)

    expected = signed(lambda g: probabilities(g).logit(), graph, 1)
    assert_close(signed(net, graph, 1, task="multiclass"), expected)
    assert_close(signed(lambda g: probabilities(g).log(), graph, 1, task="multiclass"), expected)
    assert_close(signed(probabilities, graph, 1, task="multiclass", probabilities=True), expected)
    one = GraphNet(outputs=1)
    assert_close(signed(one, graph, 0, task="binary"), -signed(one, graph))
    squashed = lambda g: one(g.x, g.edge_index).sigmoid().squeeze()  # noqa: E731
    assert_close(signed(squashed, graph, 1, task="binary", probabilities=True), signed(one, graph))


@pytest.mark.parametrize(
    ("outputs", "options", "target", "message"),
    [
        (3, {"task": "binary"}, None, "one output"),
        (1, {"task": "multiclass"}, None, "a column per class"),
        (3, {"task": "multilabel"}, None, "choose one"),
        (3, {"task": "regression"}, None, "choose one"),
        (3, {"task": "multiclass", "probabilities": True}, None, "outside"),
        (3, {"task": "classification"}, None, "task must be"),
        (3, {"masking": "soft"}, None, "masking must be"),
        (3, {}, 3, "target 3"),
        (3, {}, -1, "target -1"),
        (3, {}, [0, 1], "2 entries"),
        (3, {}, 0.5, "integers"),
        (3, {}, "every", "'all'"),
    ],
)
def test_contradictions_are_refused(outputs, options, target, message):
    with pytest.raises(InputError, match=message):
        signed(GraphNet(outputs=outputs), make_graph(), target, **options)


@pytest.mark.parametrize(
    ("task", "squash"),
    [
        ("multiclass", lambda logits: logits.softmax(-1)),
        ("multiclass", lambda logits: logits.log_softmax(1).exp()),
        ("multilabel", lambda logits: logits.sigmoid().squeeze()),
    ],
)
def test_probabilities_that_round_to_one_lose_nothing(task, squash):
    net, graph, margin = GraphNet(), make_graph(), torch.tensor([900.0, 0, 0])
    scores = signed(
        lambda g: squash(net(g.x, g.edge_index) + margin), graph, task=task, probabilities=True
    )
    assert_close(scores, signed(net, graph, task=task))


def test_probabilities_of_any_other_making():
    net, graph = GraphNet(outputs=1), make_graph()
    scores = signed(
        lambda g: 1 / (1 + (-net(g.x, g.edge_index)).exp()),
        graph,
        1,
        task="binary",
        probabilities=True,
    )
    assert_close(scores, signed(net, graph))


def test_a_task_is_never_guessed():
    with pytest.raises(InputError, match="task="):
        GNNExplainer(GraphNet())


@pytest.mark.parametrize("squeeze", [False, True])
def test_a_row_per_node_needs_an_index(squeeze):
    net = NodeNet(outputs=1)
    with pytest.raises(InputError, match="index="):
        signed(lambda g: net(g.x, g.edge_index).squeeze(1 if squeeze else 0), make_graph())
    with pytest.raises(InputError, match="a row per node"):
        Saliency(GraphNet()).attribute(make_graph(), index=0)


@pytest.mark.parametrize("method", METHODS)
def test_a_huge_margin_isolated_nodes_and_empty_graphs(method):
    torch.set_default_dtype(torch.float32)
    net, graph = GraphNet(outputs=2).eval(), make_graph(12, 7)
    with torch.no_grad():
        net.head[1].bias[0] += 124 - net(graph.x, graph.edge_index)[0].diff().neg()[0]
    empty = Data(x=graph.x[:1], edge_index=graph.edge_index[:, :0])
    scores = explainer(method, net)([empty, graph, empty])
    assert scores[0].shape == scores[2].shape == (0,)
    assert scores[1].isfinite().all()
    assert len(scores[1].unique()) >= (2 if method in ("GradCam", "SubgraphX") else 7)


@pytest.mark.parametrize("method", METHODS)
def test_directions_are_tied_only_in_undirected_graphs(method):
    net, graph = GraphNet(), make_graph(kind="directed")
    one_way = torch.cat([graph.edge_index, graph.edge_index[:, :2]], dim=1)  # With duplicates.
    both = Data(x=graph.x, edge_index=torch.cat([one_way, one_way.flip(0)], dim=1))
    almost = Data(x=graph.x, edge_index=both.edge_index[:, :-1])
    tied, separate = explainer(method, net)([both, almost])
    assert torch.equal(*tied.chunk(2))
    if method in ("GradCam", "SubgraphX"):  # They score nodes, so directions never differ.
        return
    assert not torch.allclose(separate[:10], separate[16:26])
    assert not torch.allclose(*explainer(method, net, undirected=False)(both).chunk(2))
    forced = explainer(method, net, undirected=True)(almost)
    assert torch.equal(forced[:15], forced[16:])


def test_tied_edges_split_an_additive_score():
    net, graph = GraphNet(), make_graph(kind="directed")
    graph.edge_index = torch.cat([graph.edge_index, graph.edge_index.flip(0)], dim=1)
    tied, separate = (
        IntegratedGradients(net, undirected=tie).attribute(graph).view(2, -1)
        for tie in (None, False)
    )
    assert_close(tied.sum(0), separate.sum(0))


def broken(**fields):
    graph = make_graph()
    graph.update(fields)
    return graph


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": torch.full((9, D), torch.nan)}, "'x' of graph 700 holds NaN"),
        ({"edge_index": torch.tensor([[0], [9]])}, "edge_index of graph 700 refers to node 9"),
        ({"edge_index": torch.tensor([[-1], [0]])}, "refers to node -1"),
        ({"edge_index": torch.zeros(3, 2).long()}, r"edge_index must be .*\[3, 2\]"),
        ({"edge_index": torch.zeros(2, 2)}, "edge_index must be integers"),
        ({"x": torch.zeros(9, D + 1)}, r"rows of .x. have shape \[5\] on device cpu in graph 700"),
    ],
)
def test_a_broken_graph_is_named_before_any_long_work(fields, message):
    dataset = [make_graph()] * 700 + [broken(**fields), make_graph()]
    with pytest.raises(InputError, match=message):
        GNNExplainer(GraphNet(), task="multiclass", steps=10**9).attribute(dataset)
    with pytest.raises(InputError, match=message.replace("700", "1")):
        Saliency(GraphNet()).attribute([make_graph(), broken(**fields)])


def test_a_graph_on_another_device_is_named():
    with pytest.raises(InputError, match="graph is on device cpu, but the model is on meta"):
        Saliency(GraphNet().to("meta")).attribute(make_graph())


def test_checks_are_kept_for_further_arguments_that_cannot_change():
    net, graph, calls = GraphNet(), make_graph(), []

    def model(x, edge_index, scale):
        calls.append(scale)
        return net(x, edge_index) * scale

    def passes(scale):
        calls.clear()
        scores = method.attribute(graph.x, 0, False, (graph.edge_index, scale))
        assert_close(scores, scale * Saliency(net).attribute(graph, 0, False, wrt="node_features"))
        return len(calls)

    method, tensor = Saliency(model), torch.tensor(2.0)
    first = passes(2)
    assert first > 1 and [passes(scale) for scale in (2, 3, tensor, tensor)] == [1, *[first] * 3]
