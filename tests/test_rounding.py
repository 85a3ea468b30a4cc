"""The self-checks allow for coarse rounding, and lose no edges to it."""

from contextlib import contextmanager

import pytest
import torch
import torch_geometric.nn as gnn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.utils import k_hop_subgraph

from captum_graph._engine import rounding
from captum_graph._engine.neighbourhoods import Context
from captum_graph._learning.networks import whitening
from captum_graph.attr import IntegratedGradients, Saliency
from captum_graph.errors import UnsupportedModelError
from captum_graph.nn import train_head
from helpers import FEATURES as D
from zoo import GraphNet, explainer, make_dataset, make_graph

pytestmark = pytest.mark.filterwarnings("error::captum_graph.errors.SlowPathWarning")


class AsOnAGPU(TorchDispatchMode):
    """Sums come in a new order each time, and products read 10 bits of each number, as in TF32."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if name in ("mm", "addmm") and args[-1].dtype == torch.float32:
            bits = (matrix.contiguous().view(torch.int32) for matrix in args[-2:])
            args = (*args[:-2], *((b + 0x1000 & ~0x1FFF).view(torch.float32) for b in bits))
        elif name == "scatter_add_" and args[1] == 0:
            order = torch.randperm(len(args[2]), generator=self.generator)
            args = (args[0], 0, args[2][order], args[3][order])
        return func(*args, **(kwargs or {}))


@contextmanager
def autocast_on_a_gpu():
    with AsOnAGPU(), torch.autocast("cpu"):
        yield


@pytest.fixture(autouse=True)
def single_precision():
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("setting", [AsOnAGPU, autocast_on_a_gpu])
@pytest.mark.parametrize("kind", [gnn.GCN, gnn.GAT, gnn.GraphSAGE])
@pytest.mark.parametrize("seed", range(3))
def test_a_sound_model_is_batched_and_replayed(kind, setting, seed):
    torch.manual_seed(seed)
    net, dataset = kind(D, 256, 5, 1).eval(), [make_graph(20, 24, seed) for seed in range(6)]

    def model(x, edge_index, batch):
        return gnn.global_mean_pool(net(x, edge_index), batch).float()

    def scores(method):
        return torch.cat(method.attribute(dataset, n_steps=6, internal_batch_size=6))

    with setting():
        coarse = scores(method := IntegratedGradients(model))
    assert [profile.replayable for profile in method._subject.profiles.values()] == [True]
    assert torch.corrcoef(torch.stack([coarse, scores(IntegratedGradients(model))]))[0, 1] > 0.95


@pytest.mark.parametrize("setting", [AsOnAGPU, autocast_on_a_gpu])
def test_an_unsound_model_is_still_refused(setting):
    layer = gnn.SAGEConv(D, 8)

    def model(x, edge_index):
        return layer(x, torch.tensor(edge_index.tolist(), dtype=torch.long)).float().sum(0)

    with setting(), pytest.raises(UnsupportedModelError, match="masks cannot follow"):
        Saliency(model).attribute(make_graph(), target=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["PGExplainer", "TAGE", "LinearTAGE", "GNNExplainer"])
def test_training_under_autocast_goes_as_without(method, dtype):
    model, dataset = GraphNet(), make_dataset(12)

    def scores():
        return torch.cat(explainer(method, model, dataset, steps=60)(dataset, target=0)).float()

    with torch.autocast("cpu", dtype):
        coarse = scores()
        assert torch.is_autocast_cache_enabled()
    assert torch.corrcoef(torch.stack([coarse, scores()]))[0, 1] > 0.99


def test_a_head_learns_under_autocast():
    rows = torch.randn(200, 8)
    with torch.autocast("cpu"):
        head = train_head(rows, rows[:, :2].prod(1) > 0, task="binary", steps=200)
    assert ((head(rows)[:, 0] > 0) == (rows[:, :2].prod(1) > 0)).float().mean() > 0.9


def test_whitening_many_rows_in_half_precision():
    rows = torch.randn(100_000, 4) @ torch.randn(4, 4)
    with torch.autocast("cpu", torch.float16):
        coarse = whitening(rows)
    torch.testing.assert_close(coarse, whitening(rows), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("seed", range(8))
def test_a_choice_that_the_order_of_a_sum_tips(seed, monkeypatch):
    monkeypatch.setattr(rounding, "_EXACTLY_REPEATABLE", ())
    conv, tipping = gnn.GCNConv(D, 3), torch.Generator().manual_seed(seed)

    def model(x, edge_index):
        return conv(x, edge_index).tanh().sum(0) + (torch.rand((), generator=tipping) < 0.5)

    expected = Saliency(lambda x, edge_index: conv(x, edge_index).tanh().sum(0))
    scores, graph = Saliency(model), make_graph()
    torch.testing.assert_close(scores.attribute(graph, 0), expected.attribute(graph, 0))
    with pytest.raises(UnsupportedModelError, match="different outputs"):
        Saliency(lambda x, edge_index: model(x.bernoulli(0.5), edge_index)).attribute(graph, 0)


def test_what_was_learned_under_autocast_stays_there():
    net, graph = gnn.GCN(D, 8, 2, 3), make_graph()
    method = Saliency(net)
    with torch.autocast("cpu"):
        method.attribute(graph, target=0, index=0)
    scores, fresh = (each.attribute(graph, target=0, index=0) for each in (method, Saliency(net)))
    torch.testing.assert_close(scores, fresh)


@pytest.mark.parametrize("kind", [gnn.GCN, gnn.GIN, gnn.GraphSAGE])
@pytest.mark.parametrize("precision", ["bfloat16", "TF32"])
def test_far_edges_stay_in_reach(kind, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    method, graph = Saliency(kind(D, 32, 4, 3).to(dtype)), make_graph(300, 400)
    graph.x = graph.x.to(dtype)
    with AsOnAGPU():
        scores = method.attribute(graph, target=0, index=[0])
    in_reach = k_hop_subgraph(0, 4, graph.edge_index, directed=True)[3].nonzero()
    assert set(in_reach.flatten().tolist()) <= set(scores.indices()[1].tolist())
    (profile,) = method._subject.profiles.values()
    assert profile.context[(0,)] is Context.STAND_INS
