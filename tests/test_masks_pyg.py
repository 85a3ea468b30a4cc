"""A 0/1 mask equals real deletion on PyG's layers and on hand-written models."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import conv
from torch_geometric.utils import (
    coalesce,
    degree,
    scatter,
    softmax,
    sort_edge_index,
    to_dense_adj,
    to_undirected,
)

from captum_graph import MaskedModel
from captum_graph.attr import IntegratedGradients, Saliency
from captum_graph.errors import UnsupportedModelError
from helpers import FEATURES as D
from helpers import assert_gradients_match_differences, assert_masks_delete, random_edges


def mlp(inputs, outputs=D):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def make_graph(kind, nodes=12, edges=26):
    index = random_edges(nodes, edges, kind=kind)
    count = index.shape[1]
    return Data(
        x=torch.randn(nodes, D),
        edge_index=index,
        edge_attr=torch.rand(count, D),
        edge_weight=torch.rand(count) + 0.5,
        edge_type=torch.randint(3, (count,)),
        node_type=torch.randint(2, (nodes,)),
        pos=torch.randn(nodes, 3),
    )


def plain(layer, g):
    return layer(g.x, g.edge_index)


def with_attr(layer, g):
    return layer(g.x, g.edge_index, edge_attr=g.edge_attr)


def with_weight(layer, g):
    return layer(g.x, g.edge_index, edge_weight=g.edge_weight)


def with_type(layer, g):
    return layer(g.x, g.edge_index, g.edge_type)


def with_start(layer, g):
    return layer(g.x, g.x.tanh(), g.edge_index)


def with_pos(layer, g):
    return layer(g.x, g.pos, g.edge_index)


def sorted_edges(layer, g):
    return layer(g.x, sort_edge_index(g.edge_index, sort_by_row=False))


PNA = {
    "aggregators": ["mean", "min", "max", "std", "sum", "var"],
    "scalers": ["identity", "amplification", "attenuation", "linear", "inverse_linear"],
    "deg": torch.tensor([1, 3, 4, 2]),
}
SQUARE = """GCNConv SAGEConv GraphConv ResGatedGraphConv GATConv GATv2Conv TransformerConv
    TAGConv ARMAConv SGConv MFConv FeaStConv LEConv ClusterGCNConv GENConv FiLMConv
    SuperGATConv EGConv GeneralConv MixHopConv""".split()

LAYERS = {name: (lambda name=name: getattr(conv, name)(D, 8), plain) for name in SQUARE} | {
    "SimpleConv": (conv.SimpleConv, with_weight),
    "ChebConv": (lambda: conv.ChebConv(D, D, 3), plain),
    "GatedGraphConv": (lambda: conv.GatedGraphConv(D, 2), plain),
    "AGNNConv": (conv.AGNNConv, plain),
    "GINConv": (lambda: conv.GINConv(mlp(D)), plain),
    "GINEConv": (lambda: conv.GINEConv(mlp(D)), with_attr),
    "SSGConv": (lambda: conv.SSGConv(D, D, 0.1, K=2), plain),
    "APPNP": (lambda: conv.APPNP(3, 0.1), plain),
    "RGCNConv": (lambda: conv.RGCNConv(D, D, 3), with_type),
    "FastRGCNConv": (lambda: conv.FastRGCNConv(D, D, 3), with_type),
    "RGATConv": (lambda: conv.RGATConv(D, D, 3), with_type),
    "SignedConv": (
        lambda: conv.SignedConv(D, D, True),
        lambda m, g: m(g.x, g.edge_index[:, g.edge_type > 0], g.edge_index[:, g.edge_type == 0]),
    ),
    "DNAConv": (lambda: conv.DNAConv(D), lambda m, g: m(g.x[:, None], g.edge_index)),
    "PointNetConv": (lambda: conv.PointNetConv(mlp(D + 3)), with_pos),
    "GMMConv": (lambda: conv.GMMConv(D, D, D, 2), with_attr),
    "NNConv": (lambda: conv.NNConv(D, D, mlp(D, D * D), aggr="mean"), with_attr),
    "CGConv": (lambda: conv.CGConv(D, D), with_attr),
    "EdgeConv": (lambda: conv.EdgeConv(mlp(2 * D)), plain),
    "PPFConv": (
        lambda: conv.PPFConv(mlp(D + 4)),
        lambda m, g: m(g.x, g.pos, F.normalize(g.pos.flip(1)), g.edge_index),
    ),
    "PointTransformerConv": (lambda: conv.PointTransformerConv(D, D), with_pos),
    "HypergraphConv": (
        lambda: conv.HypergraphConv(D, D),
        lambda m, g: m(g.x, g.edge_index, num_edges=len(g.x)),
    ),
    "PNAConv": (lambda: conv.PNAConv(D, D, **PNA, edge_dim=D), with_attr),
    "GCN2Conv": (lambda: conv.GCN2Conv(D, 0.1), with_start),
    "WLConvContinuous": (conv.WLConvContinuous, plain),
    "FAConv": (lambda: conv.FAConv(D), with_start),
    "PDNConv": (lambda: conv.PDNConv(D, D, D, 8), with_attr),
    "HEATConv": (
        lambda: conv.HEATConv(D, D, 2, 3, 2, D, 2),
        lambda m, g: m(g.x, g.edge_index, g.node_type, g.edge_type, g.edge_attr),
    ),
    "LGConv": (conv.LGConv, plain),
    "PointGNNConv": (lambda: conv.PointGNNConv(mlp(D, 3), mlp(D + 3), mlp(D)), with_pos),
    "GPSConv": (lambda: conv.GPSConv(D, conv.GINConv(mlp(D))), plain),
    "AntiSymmetricConv": (lambda: conv.AntiSymmetricConv(D, num_iters=2), plain),
    "DirGNNConv": (lambda: conv.DirGNNConv(conv.GCNConv(D, D)), plain),
}
VARIANTS = {
    "weighted GCN": (lambda: conv.GCNConv(D, D, improved=True), with_weight),
    "GCN without loops": (lambda: conv.GCNConv(D, D, add_self_loops=False), with_weight),
    "reversed GCN": (lambda: conv.GCNConv(D, D, flow="target_to_source"), plain),
    "weighted Cheb": (lambda: conv.ChebConv(D, D, 3, normalization="rw"), with_weight),
    "GAT with attributes": (lambda: conv.GATConv(D, D, heads=2, edge_dim=D), with_attr),
    "GAT without loops": (lambda: conv.GATConv(D, D, add_self_loops=False), plain),
    "EG with all": (lambda: conv.EGConv(D, 8, ["symnorm", "max", "std", "mean"]), plain),
    "GEN power mean": (lambda: conv.GENConv(D, D, aggr="powermean", p=2.0), with_attr),
    "RGAT within": (
        lambda: conv.RGATConv(D, D, 3, attention_mechanism="within-relation"),
        with_type,
    ),
    "AttentiveFP": (
        lambda: gnn.AttentiveFP(D, 8, D, D, 2, 2),
        lambda m, g: m(g.x, g.edge_index, g.edge_attr, torch.zeros(len(g.x), dtype=torch.long)),
    ),
    "GraphUNet": (lambda: gnn.GraphUNet(D, 8, D, depth=2), plain),
} | {
    f"SAGE {aggr}": (lambda aggr=aggr: conv.SAGEConv(D, D, aggr=aggr), plain)
    for aggr in ("max", "min", "mul", "std", "softmax", "variance_preserving")
}
REFUSED = {
    "WLConv": (conv.WLConv, lambda m, g: m(g.node_type, g.edge_index)[:, None].double()),
    "SAGE median": (lambda: conv.SAGEConv(D, D, aggr="median"), plain),
    "SAGE lstm": (lambda: conv.SAGEConv(D, D, aggr="lstm"), sorted_edges),
    "TorchScript": (lambda: torch.jit.script(conv.GraphConv(D, D)), plain),
    "mean over edges": (nn.Identity, lambda m, g: g.x + g.x[g.edge_index[0]].mean(0)),
}
NEEDS_MORE_THAN_AN_EDGE_INDEX = {
    *("CuGraphSAGEConv", "CuGraphGATConv", "CuGraphRGCNConv", "SplineConv", "PANConv"),
    "MeshCNNConv",  # Exactly four neighbours each, so no edge can be deleted.
}


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.before, self.pool, self.after = conv.GCNConv(D, D), pool, conv.GraphConv(D, D)

    def forward(self, x, edge_index):
        batch = torch.zeros(len(x), dtype=torch.long)
        x, edge_index, *_ = self.pool(self.before(x, edge_index).tanh(), edge_index, batch=batch)
        return self.after(x, edge_index)


POOLS = {
    name: (lambda name=name: Pooled(getattr(gnn, name)(D)), plain)
    for name in ("TopKPooling", "SAGPooling", "ASAPooling", "EdgePooling")
}


def index_add(x, row, col):
    return torch.zeros_like(x).index_add_(0, col, x[row])


def by_bincount(x, row, col):
    return index_add(x, row, col) / torch.bincount(col, minlength=len(x)).clamp(min=1)[:, None]


def by_reciprocal(x, row, col):
    inverse = 1 / degree(col, len(x))
    inverse[inverse == torch.inf] = 0
    return index_add(x * inverse[:, None], row, col)


def by_root_of_product(x, row, col):
    row, col = (torch.cat([end, torch.arange(len(x))]) for end in (row, col))
    count = degree(col, len(x))
    return scatter(x[row] * (count[row] * count[col]).rsqrt()[:, None], col, dim_size=len(x))


def by_own_softmax(x, row, col):
    logits = (x[row] * x[col]).sum(1)
    peak = x.new_full((len(x),), -torch.inf).scatter_reduce(0, col, logits, "amax")
    weights = (logits - peak[col]).exp()
    weights = weights / x.new_zeros(len(x)).index_add(0, col, weights)[col]
    return torch.zeros_like(x).index_add(0, col, weights[:, None] * x[row])


def by_dense_matrix(x, row, col):
    adjacency = x.new_zeros(len(x), len(x))
    adjacency[col, row] = 1
    return adjacency @ x / (adjacency.sum(1, keepdim=True) + 1)


def by_sparse_matrix(x, row, col):
    shape = (len(x), len(x))
    matrix = torch.sparse_coo_tensor(torch.stack([col, row]), torch.ones(len(row)), shape)
    return torch.sparse.mm(matrix, x) / (torch.sparse.sum(matrix, 1).to_dense()[:, None] + 1)


def merged(x, row, col, reduce):
    pairs = torch.stack([row, col])
    pairs, attr = to_undirected(pairs, x[row] * x[col].flip(1) + x[row], len(x), reduce)
    return scatter(attr * x[pairs[0]], pairs[1], dim_size=len(x), reduce="mean")


def repeated(col):
    return col[:, None].repeat(1, D)


HAND_WRITTEN = {
    "index_add": index_add,
    "bincount": by_bincount,
    "reciprocal": by_reciprocal,
    "root of product": by_root_of_product,
    "own softmax": by_own_softmax,
    "dense matrix": by_dense_matrix,
    "sparse matrix": by_sparse_matrix,
    "merged by sum": lambda x, r, c: merged(x, r, c, "add"),
    "merged by mean": lambda x, r, c: merged(x, r, c, "mean"),
    "coalesced": lambda x, r, c: index_add(x, *coalesce(torch.stack([r, c]), num_nodes=len(x))),
    "unique": lambda x, r, c: index_add(x, *torch.stack([r, c]).unique(dim=1)),
    "sorted": lambda x, r, c: index_add(x, r[c.argsort()], c.sort().values),
    "to_dense_adj": lambda x, r, c: to_dense_adj(torch.stack([r, c]), max_num_nodes=len(x))[0] @ x,
    "index_put": lambda x, r, c: torch.zeros_like(x).index_put_((c,), x[r], accumulate=True),
    "repeated index": lambda x, r, c: x.scatter_add(0, repeated(c), x[r]),
    "keywords": lambda x, r, c: torch.scatter_add(x, dim=0, index=repeated(c), src=x[r]),
    "mean with self": lambda x, r, c: x.scatter_reduce(0, repeated(c), x[r], "mean"),
    "max with self": lambda x, r, c: x.scatter_reduce(0, repeated(c), x[r], "amax"),
    "index_reduce": lambda x, r, c: x.index_reduce(0, c, x[r], "mean", include_self=False),
    "last dimension": lambda x, r, c: x.T.index_add(-1, c, x.T[:, r]).T,
    "huge logits": lambda x, r, c: scatter(
        softmax(2000 * x[r, :1], c, num_nodes=len(x)) * x[r], c, dim_size=len(x)
    ),
}
SCATTERS = {
    name: (nn.Identity, lambda m, g, f=f: f(f(g.x, *g.edge_index).tanh() + g.x, *g.edge_index))
    for name, f in HAND_WRITTEN.items()
}
FOLLOWED = LAYERS | VARIANTS | POOLS | SCATTERS
STEPWISE = {"MFConv", "huge logits"}


def readout(make, call):
    layer = make().eval()

    def model(graph):
        rows = call(layer, graph)
        return torch.cat([rows.sin().sum(0), rows.square().mean(0)])[None]

    return model


def test_every_layer_is_listed():
    def takes_edges(name):
        return any(
            "edge_index" in p for p in inspect.signature(getattr(conv, name).forward).parameters
        )

    heterogeneous = {"HGTConv", "HANConv"}  # In test_heterogeneous.py.
    expected = set(filter(takes_edges, conv.__all__)) - NEEDS_MORE_THAN_AN_EDGE_INDEX
    assert expected - heterogeneous - set(LAYERS) == {"WLConv"}


@pytest.mark.parametrize("kind", ["directed", "undirected", "messy"])
@pytest.mark.parametrize("name", FOLLOWED)
def test_mask_equals_deletion(name, kind):
    graph, model = make_graph(kind), readout(*FOLLOWED[name])
    masked = assert_masks_delete(
        model, graph, lambda kept: model(graph.edge_subgraph(kept)), graph.num_edges
    )
    if name not in STEPWISE:
        assert_gradients_match_differences(masked)
    assert masked(3 * torch.randn(2, graph.num_edges)).isfinite().all()


@pytest.mark.parametrize("name", FOLLOWED)
def test_replay_equals_the_plain_path(name):
    graph, model = make_graph("messy"), readout(*FOLLOWED[name])
    explainer = IntegratedGradients(model, undirected=False)
    replayed = explainer.attribute(graph, target=0, n_steps=6, internal_batch_size=1)
    masked, expected = MaskedModel(model, graph), 0
    for position, weight in zip(*map(torch.tensor, gauss_legendre(6))):
        point = torch.full((1, graph.num_edges), float(position), requires_grad=True)
        expected += weight * torch.autograd.grad(masked(point)[0, 0], point)[0][0]
    assert_close(replayed, expected, atol=1e-6, rtol=1e-6)


def gauss_legendre(steps):
    import numpy as np

    positions, weights = np.polynomial.legendre.leggauss(steps)
    return (positions + 1) / 2, weights / 2


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_followed_raises(name):
    with pytest.raises(UnsupportedModelError):
        Saliency(readout(*REFUSED[name])).attribute(make_graph("directed"), target=0)


@pytest.mark.parametrize(
    "name",
    [
        *("GCN without loops", "GAT without loops", "TransformerConv", "SAGEConv", "SAGE max"),
        *("TAGConv", "PNAConv", "GENConv", "reciprocal", "own softmax", "bincount"),
    ],
)
def test_paths_to_the_empty_graph_have_no_jump(name):
    graph, model = make_graph("directed"), readout(*FOLLOWED[name])
    masked = MaskedModel(model, graph)
    assert_close(
        masked(torch.full((1, graph.num_edges), 1e-9)),
        masked(torch.zeros(1, graph.num_edges)),
        atol=1e-6,
        rtol=0,
    )


@pytest.mark.parametrize("name", ["SAGEConv", "TransformerConv", "TAGConv", "SAGE max", "bincount"])
def test_saliency_is_the_slope_towards_deletion(name):
    """A node with one edge sits on a kink, and only one side of it is about deletion."""
    graph, model = make_graph("directed", edges=12), readout(*FOLLOWED[name])
    masked, ones = MaskedModel(model, graph), torch.ones(1, graph.num_edges)
    slopes = (masked(ones) - masked(ones - 1e-7 * torch.eye(graph.num_edges)))[:, 0] / 1e-7
    assert_close(
        Saliency(model).attribute(graph, target=0, abs=False), slopes, atol=1e-4, rtol=1e-4
    )
