"""Occlusion on the rows that a change reaches gives what whole passes on changed graphs give."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import degree

import test_heterogeneous
import test_masks_dgl
import test_masks_pyg
from captum_graph import MaskedModel
from captum_graph._engine import chunk, local
from captum_graph._replay.incremental import Incremental, rules
from captum_graph.attr import Occlusion, occlusion
from captum_graph.testing import graphs
from helpers import FEATURES as D
from test_real_models import READOUTS, MoleculeNet, molecules
from zoo import LAYERS, GraphNet, NodeNet, make_dataset, make_graph


def went_local(model, inputs, *, making=(), long=rules._LONG, within=1e-9, **call):
    """Compares the two ways, and says whether the local one did the work."""

    def scores():
        return Occlusion(model, **dict(making)).attribute(inputs, **call)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "_LEAST_PASSES", torch.inf)
        patch.setattr(chunk, "_CALLS_WORTH_RECORDING", torch.inf)  # So edges are really deleted.
        expected = scores()
    results = []
    with pytest.MonkeyPatch.context() as patch:
        forced = {"_LEAST_PASSES": 0, "_LEAST_ELEMENTS": 0, "_MOST_SHARE": torch.inf}
        for name, value in (forced | {"_ROUND_ELEMENTS": 2**12}).items():
            patch.setattr(local, name, value)
        patch.setattr(rules, "_LONG", long)
        patch.setattr(
            occlusion,
            "local_drops",
            lambda *args: results.append(local.local_drops(*args)) or results[-1],
        )
        assert_close(scores(), expected, atol=within, rtol=0)
    return all(result is not None for result in results)


@pytest.mark.parametrize("long", [0, rules._LONG], ids=["sums corrected", "as usual"])
@pytest.mark.parametrize("layer", LAYERS)
@given(
    dataset=st.lists(graphs(), max_size=3),
    wrt=st.sampled_from(["edges", "nodes", "node_features", ("nodes", "edges")]),
    masking=st.sampled_from(["delete", "message"]),
    baseline=st.sampled_from([None, 0.3]),
)
def test_whole_graphs(layer, long, dataset, wrt, masking, baseline):
    assert went_local(
        GraphNet(layer),
        [make_graph(), *dataset],
        making={"masking": masking, "task": "multiclass"},
        long=long,
        wrt=wrt,
        baselines=baseline,
        target="all",
    )


@pytest.mark.parametrize("long", [0, rules._LONG])
@pytest.mark.parametrize("wrt", ["edges", "nodes", "node_features"])
@pytest.mark.parametrize("layer", LAYERS)
def test_nodes_and_links(layer, wrt, long):
    net, graph = NodeNet(layer), make_graph(30, 45, kind="messy")

    def linking(x, edge_index, edge_label_index):
        ends = net(x, edge_index)
        return (ends[edge_label_index[0]] * ends[edge_label_index[1]]).sum(1)

    assert went_local(net, graph, index=range(30), wrt=wrt, long=long)
    assert went_local(linking, graph, links=graph.edge_index[:, :9], wrt=wrt, long=long)


NEED_WHOLE_PASSES = {
    test_masks_pyg: """ARMAConv MFConv ClusterGCNConv ChebConv FastRGCNConv PDNConv""".split(),
    test_masks_dgl: """ChebConv TWIRLSConv PNAConv DGNConv""".split(),
}
NEED_AN_EDGE = {test_masks_pyg: set(), test_masks_dgl: {"AtomicConv", "GatedGraphConv"}}


@pytest.mark.filterwarnings("ignore::captum_graph.errors.SlowPathWarning")
@pytest.mark.parametrize(
    ("library", "name"),
    [
        (library, name)
        for library in NEED_WHOLE_PASSES
        for name in sorted(library.LAYERS.keys() - NEED_AN_EDGE[library])
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_libraries_layers(library, name):
    make, call = library.LAYERS[name]
    layer, graph = make().eval(), library.make_graph("messy")
    result = went_local(lambda g: call(layer, g).flatten(1).tanh(), graph, index=range(12))
    assert result or name in NEED_WHOLE_PASSES[library]


@pytest.mark.parametrize("aggr", ["max", "min", "mul", "std", "softmax"])
def test_other_aggregations(aggr):
    model = GraphNet(lambda inputs, outputs: gnn.SAGEConv(inputs, outputs, aggr=aggr))
    assert went_local(model, make_dataset())


@pytest.mark.parametrize("wrt", ["edges", ("nodes", "edges"), "node_features"])
@pytest.mark.parametrize("name", ["to_hetero", "HeteroConv", "HGT"])
def test_heterogeneous_graphs(name, wrt):
    model, graph = test_heterogeneous.MODELS[name](), test_heterogeneous.make_graph()
    result = went_local(model, graph, index=("paper", range(10)), wrt=wrt)
    assert result or name == "HGT"


@pytest.mark.parametrize("wrt", ["nodes", "node_features", "edge_features"])
def test_codes(wrt):
    assert went_local(MoleculeNet(READOUTS["mean"]()), molecules(), wrt=wrt)


def test_captums_own_forms():
    net, graph = NodeNet(), make_graph()
    assert went_local(net, graph.x, additional_forward_args=(graph.edge_index,), target=1)
    masks = torch.rand(3, graph.num_edges)
    assert went_local(MaskedModel(GraphNet(), graph), masks, target=1)


def test_a_hand_written_normalisation():
    def model(x, edge_index, batch):
        source, target = edge_index
        scale = degree(target, len(x)).pow(-0.5)
        scale[scale == torch.inf] = 0
        messages = (scale[source] * scale[target])[:, None] * x[source]
        return gnn.global_add_pool(torch.zeros_like(x).index_add(0, target, messages).sin(), batch)

    assert went_local(model, make_dataset())


def test_a_sum_that_cancels_is_redone():
    """Normalising would blow up what rounding leaves of a huge message that was taken away."""
    graph = star(41)
    graph.x = graph.x.float()
    graph.x[7] *= 1e6
    model = lambda x, edge_index: F.normalize(gnn.SimpleConv()(x, edge_index))  # noqa: E731
    assert went_local(model, graph, index=0, target="all", long=0, within=1e-5)


def test_what_is_not_finite_under_a_mask_is_really_deleted():
    def model(x, edge_index, batch):
        source, target = edge_index
        messages = x[source] * degree(target, len(x)).log()[target, None]
        return gnn.global_add_pool(torch.zeros_like(x).index_add(0, target, messages), batch)

    assert not went_local(model, make_dataset())


def test_a_wrong_rule_is_caught_on_first_use(monkeypatch):
    original = rules._Product.values
    monkeypatch.setattr(rules._Product, "values", lambda *args: 1.01 * original(*args))
    assert not went_local(GraphNet(), make_dataset())


def ring(nodes):
    step = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    return Data(x=torch.randn(nodes, D), edge_index=torch.cat([step, step.flip(0)], dim=1))


@pytest.fixture
def work(monkeypatch):
    """That of each round."""
    rounds, original = [], Incremental.__call__

    def counting(self, turn, place, values):
        rounds.append(self.measure(turn, place)[0])
        return original(self, turn, place, values)

    monkeypatch.setattr(Incremental, "__call__", counting)
    return rounds


def star(nodes):
    leaves = torch.arange(1, nodes)
    return Data(x=torch.randn(nodes, D), edge_index=torch.stack([leaves, 0 * leaves]))


@pytest.mark.parametrize(("shape", "layer"), [(ring, "GCN"), (ring, "GAT"), (star, "SAGE")])
def test_the_work_grows_with_the_edges_not_with_their_square(shape, layer, work):
    totals = []
    for nodes in (1000, 10_000):
        work.clear()
        Occlusion(GraphNet(layer)).attribute(shape(nodes))
        totals.append(sum(work[1:]))  # The first round is the self-check.
    assert 0 < totals[1] < 11 * totals[0]


def test_a_change_that_reaches_everything_takes_whole_passes(work):
    net, mixer = NodeNet(outputs=D), nn.Linear(D, D)

    def with_virtual_node(x, edge_index, batch):
        x = gnn.SimpleConv()(x, edge_index)
        x = net(x + mixer(gnn.global_mean_pool(x, batch))[batch], edge_index)
        return gnn.global_add_pool(x, batch)

    assert Occlusion(with_virtual_node).attribute(ring(500)).any()
    assert len(work) == 1  # The self-check.
