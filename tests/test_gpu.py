"""What only a GPU can show: its kernels, its precisions and its memory."""

import warnings
from copy import deepcopy

import pytest
import torch
import torch_geometric.nn as gnn
from captum.attr import NoiseTunnel
from matplotlib import pyplot
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

import captum_graph.nn as training
import test_masks_pyg as layers
from captum_graph import MaskedModel, metrics, viz
from captum_graph.attr import TAGE, GNNExplainer, IntegratedGradients, Saliency
from captum_graph.errors import InputError
from captum_graph.testing import check_model
from captum_graph_pyg import CaptumGraphAlgorithm, GCNEncoder
from elsewhere import moved
from helpers import FEATURES as D
from test_fast_paths import fused
from zoo import LAYERS, METHODS, GraphNet, NodeNet, explainer, make_dataset, make_graph

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::captum_graph.errors.SlowPathWarning"),
]
GPU, TASK = "cuda", {"task": "multiclass"}


def assert_as_on_the_cpu(work, *given):
    expected = work(*given)
    assert_close(work(*moved(list(given))), expected, atol=1e-4, rtol=0, check_device=False)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", layers.FOLLOWED)
def test_every_layer(name, large):
    make, call = layers.FOLLOWED[name]

    def work(layer, graph):
        def model(graph):
            with torch.device(graph.x.device):  # Hand-written layers make tensors of their own.
                return call(layer, graph).sin().sum(0)[None, :2]

        def scores():
            methods = Saliency(model), GNNExplainer(model, task="regression", steps=12)
            return [method.attribute(graph, 0) for method in methods]

        return fused(scores)[0] if large else scores()

    assert_as_on_the_cpu(work, make().eval(), layers.make_graph("messy"))


@pytest.mark.parametrize("layer", LAYERS)
def test_steps_never_wait_for_the_device(layer):
    model, dataset = moved([GraphNet(layer), make_dataset(60)])

    def waits(steps):
        fresh = deepcopy(model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            GNNExplainer(fresh, steps=steps, **TASK).attribute(dataset)
            IntegratedGradients(fresh).attribute(dataset, n_steps=steps, internal_batch_size=60)
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA" in str(each.message) for each in caught)

    waits(6)
    assert 0 < waits(6) == waits(12)


class Wide(nn.Module):
    def __init__(self, kind=gnn.GCN, width=64):
        super().__init__()
        self.nodes = kind(D, width, 3, 3, act="tanh")

    def forward(self, x, edge_index, batch):
        return gnn.global_mean_pool(self.nodes(x, edge_index), batch)


@pytest.mark.parametrize("precision", ["TF32", "autocast", "autocast to bfloat16", "half"])
@pytest.mark.parametrize("kind", [gnn.GCN, gnn.GAT])
@pytest.mark.parametrize("method", sorted({*METHODS} - {"GuidedBackprop", "SubgraphX"}))
def test_lower_precisions(method, kind, precision, request):
    torch.set_default_dtype(torch.float32)
    model, dataset = moved([Wide(kind), make_dataset(60)])

    def scores():
        options = {"steps": 30} if method == "GNNExplainer" else {}
        return torch.cat(explainer(method, model, dataset, **options)(dataset, target=0)).float()

    expected = scores()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if precision == "TF32" else "highest")
    if precision == "half":
        model, dataset = model.half(), [graph.apply(torch.Tensor.half, "x") for graph in dataset]
    dtype = torch.bfloat16 if "bfloat16" in precision else torch.float16
    with torch.autocast(GPU, dtype, enabled="autocast" in precision):
        coarse = scores()
    assert torch.corrcoef(torch.stack([coarse, expected]))[0, 1] > 0.97


@pytest.mark.parametrize("method", ["Saliency", "IntegratedGradients", "GNNExplainer", "Occlusion"])
def test_really_running_out_of_memory(method):
    model, dataset = moved([Wide(width=512), make_dataset(30) * 200])
    expected = explainer(method, model)(dataset)
    torch.cuda.empty_cache()
    before, room = torch.cuda.memory_stats()["num_ooms"], torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        scores = explainer(method, model)(dataset)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert_close(torch.cat(scores), torch.cat(expected))


@pytest.mark.parametrize("sparse", [to_torch_coo_tensor, to_torch_csr_tensor])
@pytest.mark.parametrize("method", ["Saliency", "GNNExplainer", "Occlusion"])
def test_sparse_adjacencies(method, sparse):
    def work(model, graph):
        graph = Data(x=graph.x, adj_t=sparse(graph.edge_index, size=graph.num_nodes))
        return explainer(method, model)(graph, index=[0, 5]).to_dense()

    assert_as_on_the_cpu(work, NodeNet(), make_graph(40, 60))


@pytest.mark.parametrize("name", ["context_prediction", "grace", "autoencoder"])
def test_pretraining_and_a_head_on_graphs_that_stay_on_the_cpu(name):
    encoder, dataset = GCNEncoder(D, 16, 2).to(GPU), make_dataset(20)
    before = training.embed(encoder, dataset)
    getattr(training, f"pretrain_{name}")(encoder, dataset, epochs=3)
    rows = training.embed(encoder, dataset)
    assert rows.is_cuda and not torch.allclose(rows, before)
    labels = rows[:, 0].cpu() > rows[:, 0].median().cpu()
    head = training.train_head(rows, labels, task="binary", steps=200)
    assert ((head(rows)[:, 0].cpu() > 0) == labels).double().mean() > 0.9


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_arguments_may_be_on_either_device(device):
    def work(model, graph):
        place = device if graph.x.is_cuda else "cpu"
        index, target = torch.tensor([[0, 5], [1, 2]], device=place)
        baselines = torch.full((graph.num_edges,), 0.5, device=place)
        scores = IntegratedGradients(model).attribute(graph, baselines, target, index=index)
        given = scores.to(place)
        return [
            scores.to_dense(),
            metrics.fidelity(model, graph, given, target=target, index=index, **TASK),
            metrics.ground_truth(scores, torch.arange(graph.num_edges, device=place) % 2),
            metrics.select_edges(graph, given[0], k=2),
            metrics.subgraph(moved(graph, place), scores[0], k=2).edge_index,
            MaskedModel(model, graph, index=index[0])(baselines[None]),
        ]

    assert_as_on_the_cpu(work, NodeNet(), make_graph(40, 60))


def test_graphs_that_were_left_on_the_cpu_are_named():
    dataset = make_dataset(20)
    with pytest.raises(InputError, match="on device cpu, but the model is on cuda"):
        Saliency(moved(GraphNet())).attribute(dataset)
    with pytest.raises(InputError, match="device"):
        Saliency(moved(GraphNet())).attribute(moved(dataset[:19]) + dataset[19:])


def test_other_ways_in():
    def work(model, dataset):
        batch, config = Batch.from_data_list(dataset), {"mode": "multiclass_classification"}
        config |= {"task_level": "graph", "return_type": "raw"}
        in_pyg = Explainer(model, CaptumGraphAlgorithm(Saliency), "model", config, None, "object")
        table = metrics.compare(model, dataset, [Saliency(model)], **TASK)
        report, tunnel = check_model(model, batch), NoiseTunnel(Saliency(model))
        extra = {"additional_forward_args": (dataset[0].edge_index,), "target": 0}
        return [
            Saliency(model).attribute(DataLoader(dataset, batch_size=5)),
            in_pyg(batch.x, batch.edge_index, batch=batch.batch, index=1).edge_mask,
            [row["fidelity+"] for row in table.rows.values()],
            [report.maskable, report.batchable],
            Saliency(model).attribute(dataset[0].x, **extra),
            tunnel.attribute(dataset[0].x, stdevs=0.0, nt_samples=1, **extra),
        ]

    assert_as_on_the_cpu(work, GraphNet().eval(), make_dataset(12))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_pictures(device):
    model, graph = moved([NodeNet(), make_graph()])
    edges, nodes = Saliency(model).attribute(graph, index=0, wrt=("edges", "nodes"))
    drawn = viz.draw_neighbourhood(moved(graph, device), edges, 0, node_scores=nodes)
    expected = viz.draw_neighbourhood(graph.cpu(), edges.cpu(), 0, node_scores=nodes.cpu())
    assert [p.get_edgecolor() for p in drawn.patches] == [
        p.get_edgecolor() for p in expected.patches
    ]
    assert drawn.patches
    pyplot.close("all")


def test_fitting_in_a_process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    model, dataset = moved([GraphNet(), make_dataset()])

    def scores(distributed):
        tage = TAGE(model, steps=6, width=8).fit(dataset, distributed=distributed)
        return tage.attribute(dataset, condition=[1.0, 0, 0])

    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        assert_close(scores(distributed=True), scores(distributed=False))
    finally:
        torch.distributed.destroy_process_group()
