"""Scores do not depend on the device, and all is made on the device of the graphs.

Without a GPU, a second device is simulated. Torch's default device is also set to one that holds no
values, so that a tensor fails if it is made there, and not beside the graphs.
"""

from contextlib import nullcontext

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch_geometric.nn import EdgeConv, Set2Set

import test_heterogeneous as typed
from captum_graph import MaskedModel, metrics
from captum_graph._engine import local
from captum_graph.attr import TAGE, IntegratedGradients, Occlusion, PoolingAttention, Saliency
from captum_graph_pyg import GINEncoder, SAGPoolNet
from elsewhere import moved, second_device
from helpers import FEATURES as D
from test_fast_paths import REWRITTEN, fused
from test_real_models import molecules
from test_shelves import Stored
from zoo import METHODS, ON_ENCODERS, GraphNet, NodeNet, explainer, make_dataset, make_graph


@pytest.fixture(params=["by default", "simulated", pytest.param("GPU", marks=pytest.mark.gpu)])
def assert_same_elsewhere(request):
    def check(work, *given):
        expected = work(*given)
        if request.param == "by default":
            with torch.device("meta"):
                result = work(*given)
        else:
            with second_device() if request.param == "simulated" else nullcontext("cuda") as device:
                result = tree_map_only(Tensor, Tensor.cpu, work(*moved(list(given), device)))
        assert_close(result, expected, atol=1e-4, rtol=0)

    return check


@pytest.mark.parametrize("layer", ["GCN", "GAT"])
@pytest.mark.parametrize("method", METHODS)
def test_graphs(method, layer, assert_same_elsewhere):
    def work(model, dataset):
        return explainer(method, model, dataset)(dataset)

    assert_same_elsewhere(work, GraphNet(layer), make_dataset())


@pytest.mark.parametrize("method", METHODS)
def test_nodes(method, assert_same_elsewhere):
    def work(model, graph):
        return explainer(method, model, graph, "node")(graph, index=[0, 5]).to_dense()

    assert_same_elsewhere(work, NodeNet(), make_graph(40, 60))


class LinkNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes = NodeNet()

    def forward(self, x, edge_index, edge_label_index):
        source, target = self.nodes(x, edge_index)[edge_label_index]
        return source * target


@pytest.mark.parametrize("method", sorted(set(METHODS) - ON_ENCODERS))
def test_links(method, assert_same_elsewhere):
    def work(model, graph):
        return explainer(method, model, graph, "link")(graph, links=[[0, 1], [5, 7]]).to_dense()

    assert_same_elsewhere(work, LinkNet(), make_graph(40, 60))


@pytest.mark.parametrize("method", METHODS)
def test_heterogeneous_graphs(method, assert_same_elsewhere, request):
    if "simulated" in request.node.name and method not in ("GNNExplainer", "GradCam", "TAGE"):
        pytest.skip("the simulation is slow on the probe, which is the same for every method")

    def work(model, graph):
        return typed.flat(explainer(method, model, graph, "node")(graph, index=("paper", [0, 3])))

    assert_same_elsewhere(work, typed.MODELS["HeteroConv"](), typed.make_graph())


@pytest.mark.parametrize("wrt", ["edges", "nodes", "node_features"])
@pytest.mark.parametrize("layer", ["GAT", "Transformer", "max", "softmax", "batch norm"])
def test_large_replays(layer, wrt, assert_same_elsewhere):
    def work(model, graph):
        method = IntegratedGradients(model)
        options = {"index": [0, 5], "n_steps": 6, "internal_batch_size": 2, "wrt": wrt}
        return fused(lambda: method.attribute(graph, **options))[0].to_dense()

    make = REWRITTEN[layer][0]
    assert_same_elsewhere(work, NodeNet(lambda inputs, _: make(inputs), depth=1), make_graph())


class Recurrent(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.nodes, self.readout, self.note = NodeNet(), Set2Set(3, 2), note

    def forward(self, x, edge_index, batch):
        self.note(torch.backends.cudnn.enabled)
        return self.readout(self.nodes(x, edge_index), batch)


def test_recurrent_layers_run_without_cudnn(assert_same_elsewhere):
    cudnn = set()
    model = Recurrent(lambda enabled: cudnn.add(enabled))  # Copies of the model share it.
    assert_same_elsewhere(lambda *a: Saliency(a[0]).attribute(a[1], 0), model, make_dataset())
    assert torch.backends.cudnn.enabled and cudnn == {False}


@pytest.mark.parametrize("wrt", ["edges", "edge_features"])
def test_integer_codes(wrt, assert_same_elsewhere):
    def work(model, dataset):
        return explainer("GNNExplainer", model)(dataset, wrt=wrt)

    assert_same_elsewhere(work, GINEncoder(8, 2, atom_codes=(9, 9)), molecules())


@pytest.mark.parametrize("architecture", ["hierarchical", "global"])
@pytest.mark.parametrize("kind", [PoolingAttention, Saliency])
def test_sag_pool(kind, architecture, assert_same_elsewhere):
    model = SAGPoolNet(D, 8, 3, architecture)
    assert_same_elsewhere(lambda m, graphs: kind(m).attribute(graphs), model, make_dataset())


def test_metrics(assert_same_elsewhere):
    def work(model, dataset):
        scores = Saliency(model).attribute(dataset)
        asking = ("fidelity", "fidelity_curve", "robust_fidelity", "node_removal_fidelity")
        return [
            *(getattr(metrics, name)(model, dataset, scores, task="multiclass") for name in asking),
            metrics.stability(Saliency(model).attribute, dataset),
            metrics.select_edges(dataset[0], scores[0], k=2),
            metrics.select_edges(dataset[0], scores[0].cpu(), k=2),
            metrics.ground_truth(scores, [(own > own.mean()).cpu() for own in scores]),
        ]

    assert_same_elsewhere(work, GraphNet(), make_dataset())


@pytest.mark.parametrize("stored", [False, True])
def test_graphs_that_are_read_in_bulk(stored, assert_same_elsewhere):
    def work(model, graphs):
        with torch.device("cpu"):
            dataset = Stored(graphs) if stored else graphs
        return Saliency(model).attribute(dataset, 0)

    assert_same_elsewhere(work, GraphNet(), make_dataset(12))


def test_masked_model(assert_same_elsewhere):
    def work(model, graph):
        return MaskedModel(model, graph)(graph.x.new_full((2, graph.num_edges), 0.5))

    assert_same_elsewhere(work, GraphNet(), make_graph())


def test_saved_explainers(tmp_path, assert_same_elsewhere):
    model, dataset = GraphNet(), make_dataset()
    TAGE(model, steps=6, width=8).fit(dataset).save(tmp_path / "tage")

    def work(model, dataset):
        return TAGE.load(tmp_path / "tage", model).attribute(dataset, condition=[1.0, 0, 0])

    assert_same_elsewhere(work, model, dataset)


@pytest.mark.parametrize("wrt", ["edges", "nodes", "node_features"])
def test_local_changes(wrt, assert_same_elsewhere, monkeypatch):
    monkeypatch.setattr(local, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(local, "_MOST_SHARE", torch.inf)

    def work(model, graph):
        return Occlusion(model).attribute(graph, index=[0, 5], wrt=wrt).to_dense()

    assert_same_elsewhere(work, NodeNet("GAT"), make_graph(40, 90))


def test_message_networks(assert_same_elsewhere):
    def layer(inputs, outputs):
        network = nn.Sequential(nn.Linear(2 * inputs, 32), nn.Tanh(), nn.Linear(32, outputs))
        return EdgeConv(network, aggr="mean")

    def work(model, graph):
        return IntegratedGradients(model).attribute(graph, n_steps=6, internal_batch_size=1)

    assert_same_elsewhere(work, GraphNet(layer), make_graph(300, 1500))
