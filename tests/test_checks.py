"""Every method passes the public checks, and each check catches an explainer broken on purpose."""

from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import find, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from captum_graph import MaskedModel, attr, testing
from captum_graph.attr import IntegratedGradients, LinearTAGE, Saliency
from captum_graph.backend import Backend
from captum_graph.errors import InputError
from captum_graph.graph import Field, Graph, Schema
from captum_graph.testing import Sketch, check_attribution, check_backend, check_model
from zoo import ON_ENCODERS, QUICK, GraphNet, NodeNet, make_graph

EXAMPLES = max(settings().max_examples // 3, 1)


def factory(method, **options):
    task = {} if method in ON_ENCODERS else {"task": "multiclass"}
    quick = {"steps": 20, "width": 16} if hasattr(getattr(attr, method), "fit") else {}
    return partial(getattr(attr, method), **QUICK.get(method, [{}])[0] | quick | task | options)


FACTORIES = {method: factory(method) for method in attr.__all__}
FACTORIES["LinearTAGE on nodes"] = factory("LinearTAGE", level="node")


@pytest.mark.parametrize("name", FACTORIES)
def test_every_method_passes_on_both_backends(name):
    applied = check_attribution(FACTORIES[name], max_examples=EXAMPLES)
    assert {"backend_agreement", "planted_motif", "heterogeneous_graphs"} < set(applied)
    assert ("completeness" in applied) == (
        name in ("DeepLift", "IntegratedGradients", "ShapleyValues")
    )
    assert ("saving_and_loading" in applied) == ("TAGE" in name or name == "PGExplainer")


@testing.parametrize_with_checks(
    {"binary": partial(IntegratedGradients, task="binary")}, backends=["pyg"], max_examples=2
)
def test_as_pytest_cases(factory, check):
    check(factory)


def broken(change, base=Saliency):
    """``change(scores, self, inputs, options)`` makes the result of a correct explainer wrong."""

    class Broken(base):
        def attribute(self, inputs, **options):
            scores = super().attribute(inputs, **options)
            return change(scores, self, inputs, options) if torch.is_tensor(scores) else scores

    return Broken


class Fixed(Saliency):
    def __init__(self, model):
        super().__init__(testing.ProbeModel(model.backend, model.level))


class OneClass(Saliency):
    def attribute(self, inputs, target, **options):
        return super().attribute(inputs, 0, **options)


class Flattening(Saliency):
    def attribute(self, inputs, **options):
        return torch.cat(list(super().attribute(inputs, **options).values()))


class Chunky(Saliency):
    def attribute(self, inputs, **options):
        return [
            s / options.get("internal_batch_size", 1) for s in super().attribute(inputs, **options)
        ]


class Forgetful(LinearTAGE):
    @classmethod
    def load(cls, path, encoder):
        loaded = super().load(path, encoder)
        loaded.network.unwhiten.fill_(1)
        return loaded


BROKEN = {
    "shape_and_finiteness": broken(lambda s, *_: s.to_dense() / s.to_dense().sum().floor()),
    "no_side_effects": broken(lambda s, self, *_: (self.forward_func.eval(), s)[1]),
    "determinism": broken(lambda s, *_: s + 1e-3 * torch.rand(s.shape)),
    "batch_invariance": broken(lambda s, _, g, __: s * getattr(g, "num_graphs", 1)),
    "chunk_invariance": Chunky,
    "equivariance": broken(lambda s, *_: s.sort().values),
    "receptive_field": broken(lambda s, *_: s + 1e-3),
    "heterogeneous_graphs": Flattening,
    "dependence_on_weights": Fixed,
    "dependence_on_target": OneClass,
    "completeness": broken(lambda s, *_: 1.1 * s, IntegratedGradients),
    "planted_motif": broken(lambda s, *_: -s),
    "backend_agreement": broken(lambda s, _, g, __: s * (1 + hasattr(g, "ndata"))),
    "saving_and_loading": partial(Forgetful, steps=4),
}


@pytest.mark.parametrize("name", testing.CHECKS)
def test_each_check_catches_its_fault(name):
    with pytest.raises(AssertionError, match=f"^{name} failed") as caught:
        check_attribution(BROKEN[name], only=[name])
    assert "Smallest input: " in str(caught.value)
    assert "Error" not in str(caught.value)  # The property failed; nothing crashed.


def test_the_smallest_graph_is_shown():
    def nan_on_loops(scores, _, graph, __):
        return scores.to_dense().masked_fill(graph.edge_index[0] == graph.edge_index[1], torch.nan)

    with pytest.raises(AssertionError, match=r"Sketch\(nodes=1, edges=\[\(0, 0\)\], seed=0"):
        check_attribution(broken(nan_on_loops), backends=["pyg"])


def test_bad_arguments():
    for options in ({"skip": ["determinsm"]}, {"backends": ["jax"]}, {"max_examples": 0}):
        with pytest.raises(InputError):
            check_attribution(Saliency, **options)
    with pytest.raises(InputError, match="not an instance"):
        check_attribution(Saliency(GraphNet()))


def test_the_strategies_reach_every_kind_of_graph():
    assert (
        find(testing.sketches(), lambda s: len(set(s.edges)) < len(s.edges)).edges == [(0, 0)] * 2
    )
    assert find(testing.sketches(), lambda s: not s.edges) == Sketch(1, [])
    assert find(testing.graphs(), lambda graph: graph.is_directed()).num_edges == 1
    assert find(testing.batches("dgl", heterogeneous=True), lambda g: g.batch_size > 1).ntypes == [
        "a",
        "b",
    ]


@given(testing.graphs(directed=False, loops=False, parallel=False))
def test_the_strategies_obey_their_options(graph):
    assert graph.is_undirected() and not graph.has_self_loops()
    assert graph.coalesce().num_edges == graph.num_edges


@pytest.mark.parametrize("backend", ["pyg", "dgl"])
@given(data=st.data(), sketch=testing.sketches())
def test_masks_equal_deletion_on_any_model(backend, data, sketch):
    model = data.draw(testing.probe_models(backend))
    kept = data.draw(
        st.lists(st.booleans(), min_size=len(sketch.edges), max_size=len(sketch.edges))
    )
    rest = Sketch(sketch.nodes, [e for e, k in zip(sketch.edges, kept) if k], sketch.seed)
    masked = MaskedModel(model, sketch.on(backend))(torch.tensor([kept]).double())
    assert_close(masked, model(rest.on(backend)))


@dataclass
class EdgeList:
    pairs: torch.Tensor
    """``[E, 2]``."""
    features: torch.Tensor
    sizes: list = field(default_factory=list)


class EdgeListBackend(Backend):
    """A third backend, for plain tensors, written against the public protocol alone."""

    graph_classes = (EdgeList,)
    feature_names: ClassVar = {"node": ("features",), "edge": ()}
    example_lambda = "lambda g: model(g.features, g.pairs)"

    def describe(self, samples):
        return Schema(("node",), (("node", "to", "node"),), False, (Field("node", 0, "features"),))

    def read(self, native, schema):
        sizes = torch.tensor(native.sizes or [len(native.features)])
        origins = [(native, position) for position in range(len(sizes))]
        batch = torch.repeat_interleave(sizes) if len(sizes) > 1 else None
        fields = {schema.fields[0]: native.features}
        return Graph(schema, (len(native.features),), (native.pairs.T,), fields, origins, batch)

    def build(self, graph, masks, links):
        sizes = graph.node_graph.bincount(minlength=graph.num_graphs).tolist()
        return EdgeList(graph.ends.T, *graph.fields.values(), sizes)

    def bind(self, schema, names, required):
        return {names[0]: lambda native: native}

    def from_tensors(self, edge_index, x, edge_attr=None):
        return EdgeList(edge_index.T, x)


THIRD = EdgeListBackend()


@pytest.mark.parametrize("backend", ["pyg", "dgl", THIRD], ids=["pyg", "dgl", "third"])
def test_backends_pass(backend):
    check_backend(backend, max_examples=EXAMPLES)


def test_the_third_backend_agrees_with_pyg_on_a_learned_method():
    check_backend(THIRD, max_examples=1)
    options = {"backends": ["pyg", THIRD], "only": ["backend_agreement"]}
    assert check_attribution(FACTORIES["TAGE"], **options) == ["backend_agreement"]


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (
            lambda native: EdgeList(native.pairs.flip(1), native.features, native.sizes),
            "changes ends",
        ),
        (lambda native: EdgeList(native.pairs, native.features), "has 1 graphs"),
    ],
)
def test_a_broken_backend_fails(flaw, message):
    class Broken(EdgeListBackend):
        def build(self, *args):
            return flaw(super().build(*args))

    check_backend(THIRD, max_examples=1)
    with pytest.raises(AssertionError, match=message):
        check_backend(Broken())


def test_reports_on_models():
    graph, nodes = make_graph(40, 60), NodeNet()
    assert str(check_model(GraphNet(), graph)) == "maskable: yes\nbatchable: yes"
    assert str(check_model(nodes, graph)).endswith("croppable: yes, to 2 hops")
    mixing = check_model(lambda x, edge_index: nodes(x, edge_index).mean(0), graph)
    assert (mixing.maskable, mixing.batchable) == (True, False)
    assert "`batch`" in mixing.reasons["batchable"]
    centred = check_model(lambda g: (z := nodes(g.x, g.edge_index)) - z.mean(0), graph, index=3)
    assert centred.croppable is False
    assert "croppable: no, the model's output on a neighbourhood differs" in str(centred)
    lstm = GraphNet(lambda i, o: gnn.SAGEConv(i, o, aggr="lstm"))
    report = check_model(lstm, graph.sort(sort_by_row=False))
    assert not report.maskable and "Occlusion" in report.reasons["maskable"]
