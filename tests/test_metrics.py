"""The metrics beside plain fidelity, each against a direct computation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.explain import Explainer
from torch_geometric.explain import fidelity as pyg_fidelity
from torch_geometric.explain.metric import characterization_score
from torch_geometric.loader import DataLoader

from captum_graph import attr, metrics
from captum_graph._ragged import descending_order
from captum_graph.attr import TAGE, Occlusion, Saliency
from captum_graph.errors import InputError
from captum_graph_pyg import CaptumGraphAlgorithm
from test_fidelity import units_of
from test_heterogeneous import CITES
from test_heterogeneous import make_graph as typed_graph
from zoo import METHODS, ON_ENCODERS, QUICK, GraphNet, NodeNet, make_dataset, make_graph

TASK = {"task": "multiclass"}


def job():
    dataset = make_dataset()
    return GraphNet().eval(), dataset, [torch.rand(graph.num_edges) for graph in dataset]


def test_curves_are_fidelity_at_each_fraction():
    arguments = job()
    curve = metrics.fidelity_curve(*arguments, **TASK, fractions=[1, 0, 0.5])
    half, full = (metrics.fidelity(*arguments, **TASK, fraction=f) for f in (0.5, 1))
    assert_close(curve.plus, torch.stack([torch.zeros(6), half.plus, full.plus]))
    assert_close(curve.minus, torch.stack([full.plus, half.minus, torch.zeros(6)]))
    assert_close(curve.area.plus, half.plus / 2 + full.plus / 4)


def test_characterisation_equals_pyg():
    result = metrics.Fidelity(torch.rand(9), torch.rand(9))
    assert_close(metrics.characterisation(result, 0.3), characterization_score(*result, 0.3, 0.7))
    assert metrics.characterisation(metrics.Fidelity(torch.tensor(-0.1), torch.tensor(0.2))) == 0


def test_robust_fidelity_is_the_expected_drop():
    arguments = job()
    plain = metrics.fidelity(*arguments, **TASK, k=1)
    certain = metrics.robust_fidelity(
        *arguments, **TASK, k=1, plus_rate=1, minus_rate=1, n_samples=2
    )
    assert_close(certain, plain)
    partial = metrics.robust_fidelity(
        *arguments, **TASK, k=1, plus_rate=0.3, minus_rate=0, n_samples=400
    )
    assert_close(partial.plus, 0.3 * plain.plus, rtol=0.25, atol=1e-9)
    assert not partial.minus.any()


def test_node_removal_fidelity():
    model, dataset, scores = job()
    result = metrics.node_removal_fidelity(model, dataset, scores, **TASK, k=3, target=0)
    for number, (graph, own) in enumerate(zip(dataset, scores)):
        units = sorted(units_of(graph), key=lambda unit: -float(own[unit].mean()))
        nodes = graph.edge_index[:, [e for unit in units for e in unit][:3]].unique()
        source, target = graph.edge_index
        kept = ~torch.isin(graph.edge_index, nodes).any(0) | (source == target)
        before, after = (
            model(graph.x, i).softmax(1)[0, 0]
            for i in (graph.edge_index, graph.edge_index[:, kept])
        )
        assert_close(result.fidelity[number], before - after)
        assert_close(float(result.sparsity[number]), 1 - len(nodes) / graph.num_nodes)


def slow_auc(scores, truth):
    pairs = scores[truth][:, None] - scores[~truth]
    return ((pairs > 0) + (pairs == 0) / 2).mean()


def test_ground_truth():
    scores = [torch.randint(4, (n,)).double() for n in (9, 14, 3)]
    truth = [torch.arange(9) < 4, torch.arange(14) % 3 == 0, torch.zeros(3, dtype=torch.bool)]
    result = metrics.ground_truth(scores, truth, k=2)
    assert_close(result.auc, torch.stack(list(map(slow_auc, scores, truth))), equal_nan=True)
    assert_close(result.pooled_auc, slow_auc(torch.cat(scores), torch.cat(truth)))
    hits = truth[1][scores[1].argsort(descending=True, stable=True)[:2]].sum()
    assert_close([result.precision[1], result.recall[1]], [hits / 2, hits / 5])
    with pytest.raises(InputError, match="shape"):
        metrics.ground_truth(scores, truth[::-1])


def test_ground_truth_counts_only_edges_in_reach():
    graph = make_graph(30, 40)
    scores, truth = Saliency(NodeNet()).attribute(graph, index=[1, 2]), torch.rand(80) < 0.5
    row = scores.to_dense()[1]
    assert_close(
        metrics.ground_truth(scores, truth).auc[1], slow_auc(row[row != 0], truth[row != 0])
    )


def test_selections_are_those_of_fidelity():
    model, dataset, scores = job()
    result = metrics.fidelity(model, dataset, scores, **TASK, fraction=0.3, target=0)
    for graph, own, plus in zip(dataset, scores, result.plus):
        selected = metrics.select_edges(graph, own, fraction=0.3)
        before, after = (
            model(graph.x, graph.edge_index[:, k]).softmax(1)[0, 0]
            for k in (slice(None), ~selected)
        )
        assert_close(before - after, plus)
        part = metrics.subgraph(graph, own, fraction=0.3)
        assert type(part) is type(graph)
        assert torch.equal(part.edge_index, graph.edge_index[:, selected])
    together = metrics.select_edges(Batch.from_data_list(dataset), torch.cat(scores), k=2)
    assert torch.equal(
        together, torch.cat([metrics.select_edges(*pair, k=2) for pair in zip(dataset, scores)])
    )
    assert torch.equal(metrics.select_edges(dataset[1], scores[1], threshold=0.5), scores[1] >= 0.5)


def test_subgraphs_of_other_kinds():
    graph = typed_graph()
    scores = {r: torch.rand(graph[r].num_edges) + (r == CITES) for r in graph.edge_types}
    part = metrics.subgraph(graph, scores, k=3)
    assert part.num_edges == part[CITES].num_edges == 3
    assert graph[CITES].num_edges == 15
    dgl = pytest.importorskip("dgl")
    twin = dgl.graph(([0, 1, 2], [1, 2, 0]))
    twin.edata["w"] = torch.tensor([1.0, 3, 2])
    assert metrics.subgraph(twin, twin.edata["w"], k=2).edata["w"].tolist() == [3, 2]


def test_stability():
    model, dataset = GraphNet(), [make_graph(12, 30, seed) for seed in range(4)]

    def by_features(graphs):
        return [g.x[g.edge_index, 0].sum(0) for g in graphs]

    assert_close(metrics.stability(by_features, dataset, rate=0.3), torch.ones(4))
    noisy = metrics.stability(lambda graphs: [torch.rand(g.num_edges) for g in graphs], dataset)
    assert noisy.abs().max() < 0.3
    explain = lambda inputs: Saliency(model).attribute(inputs, 1)  # noqa: E731
    values = metrics.stability(explain, dataset)
    assert ((values > 0.5) & (values < 1)).all()
    assert_close(metrics.stability(explain, DataLoader(dataset, 3)), values)
    assert_close(metrics.stability(explain, Batch.from_data_list(dataset)), values)
    net = NodeNet()
    many = metrics.stability(lambda g: Saliency(net).attribute(g, 1, index=[0, 5]), dataset[0])
    assert many.shape == (2,)
    assert (many > 0.5).all()


def test_stability_is_the_correlation_on_the_edges_that_remain():
    model, dataset, seen = GraphNet(), make_dataset(), []
    for graph in dataset:
        graph.edge_number = torch.arange(graph.num_edges)

    def explain(graphs):
        seen.append((graphs, Saliency(model).attribute(graphs, "all")))
        return seen[-1][1]

    values = metrics.stability(explain, dataset, rate=0.2, n_samples=1)
    (_, before), (changed, after) = seen
    assert sum(g.num_edges for g in changed) < sum(g.num_edges for g in dataset)
    expected = [
        [torch.corrcoef(torch.stack(rows))[0, 1] for rows in zip(old[:, g.edge_number], new)]
        for g, old, new in zip(changed, before, after)
    ]
    assert_close(values, torch.tensor(expected).T)


def test_compare():
    model, dataset = GraphNet().eval(), make_dataset(12)
    tage = TAGE(model, steps=2).fit(dataset)
    explainers = [Occlusion(model, **TASK), Saliency(model), Saliency(model), tage]
    table = metrics.compare(model, iter(dataset), explainers, **TASK, head=torch.nn.Identity(), k=1)
    assert list(table.rows) == ["Occlusion", "Saliency", "Saliency (3)", "TAGE", "Random"]
    expected = metrics.fidelity(model, dataset, explainers[0].attribute(dataset), **TASK, k=1)
    assert table["Occlusion"]["fidelity+"] == pytest.approx(float(expected.plus.mean()))
    assert table["Occlusion"]["fidelity+"] > table["Random"]["fidelity+"]
    named = metrics.compare(
        NodeNet(), dataset[0], {"<b>\n": lambda g: torch.ones(2, g.num_edges)}, **TASK, index=[0, 1]
    )
    assert "&lt;b&gt;" in named._repr_html_()
    assert len(str(named).splitlines()) == 3


def pyg_explainer(model, algorithm, level, mode="multiclass_classification", **masks):
    config = {"mode": mode, "task_level": level, "return_type": "raw"}
    return Explainer(model, algorithm, "model", config, edge_mask_type="object", **masks)


@pytest.mark.parametrize("level", ["graph", "node"])
@pytest.mark.parametrize("method", METHODS)
def test_any_method_runs_in_pygs_explainer(method, level):
    model, graph = (GraphNet if level == "graph" else NodeNet)().eval(), make_graph()
    kind, (settings, arguments) = getattr(attr, method), QUICK[method]
    where, algorithm = (
        {"index": 3} if level == "node" else {},
        CaptumGraphAlgorithm(kind, settings, **arguments),
    )
    task = {} if method in ON_ENCODERS else TASK
    if hasattr(kind, "fit"):
        ours = kind(model, level=level, **settings, **task).fit(graph)
        arguments = {"head": torch.nn.Identity(), **TASK} if method in ON_ENCODERS else {}
        algorithm = CaptumGraphAlgorithm(ours, **arguments)
    else:
        ours = kind(model, **settings, **task)
    peer = pyg_explainer(model, algorithm, level)
    explanation = peer(graph.x, graph.edge_index, **where)
    assert_close(explanation.edge_mask, ours.attribute(graph, **where, **arguments))
    assert len(pyg_fidelity(peer, explanation)) == 2


def test_pygs_explainer_with_batches_node_masks_and_links():
    model, batch = GraphNet().eval(), Batch.from_data_list(make_dataset(3))
    peer = pyg_explainer(
        model, CaptumGraphAlgorithm(Saliency), "graph", node_mask_type="attributes"
    )
    explanation = peer(batch.x, batch.edge_index, batch=batch.batch, index=1)
    edges, features = Saliency(model, **TASK).attribute(batch, wrt=("edges", "node_features"))
    assert_close(explanation.edge_mask, edges * (batch.batch[batch.edge_index[0]] == 1))
    assert_close(explanation.node_mask, features * (batch.batch == 1)[:, None])

    class Links(NodeNet):
        def forward(self, x, edge_index, edge_label_index):
            return super().forward(x, edge_index)[edge_label_index].prod(0).sum(1)

    model, graph, links = Links(), make_graph(), torch.tensor([[0, 1], [4, 5]])
    peer = pyg_explainer(model, CaptumGraphAlgorithm(Saliency), "edge", "binary_classification")
    explanation = peer(graph.x, graph.edge_index, edge_label_index=links, index=1)
    assert_close(
        explanation.edge_mask, Saliency(model, task="binary").attribute(graph, links=links[:, 1])
    )


def test_infidelity_runs_on_our_scores():
    from captum.metrics import infidelity

    from captum_graph import MaskedModel

    masked = MaskedModel(GraphNet(), make_graph())
    ones = torch.ones(1, masked.num_edges)

    def perturb(masks):
        change = 0.01 * torch.rand_like(masks)
        return change, masks - change

    scores = Saliency(masked).attribute(ones, 1, abs=False)
    good, bad = (infidelity(masked, perturb, ones, each, target=1) for each in (scores, -scores))
    assert good < 1e-3 * bad


@given(st.lists(st.floats(width=32, allow_nan=False) | st.sampled_from([0.0, -0.0, 1.0])))
def test_single_precision_ranks_as_a_stable_sort_does(numbers):
    values = torch.tensor(numbers, dtype=torch.float32).repeat(300)
    assert torch.equal(descending_order(values), values.argsort(descending=True, stable=True))
