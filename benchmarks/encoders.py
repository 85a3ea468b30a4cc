"""The pretrained encoders that the benchmarks explain."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import add_self_loops, scatter

from benchmarks import data, models
from captum_graph.nn import pretrain_autoencoder, pretrain_context_prediction, pretrain_grace
from captum_graph_pyg import GCNEncoder, GINEncoder

WIDTH, ZINC = 128, 20_000


class BondConv(gnn.MessagePassing):
    """The layer of Hu et al.'s GCN: a neighbour's features plus its bond's, scaled by degrees."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(300, 300)
        self.edge_embedding1, self.edge_embedding2 = nn.Embedding(6, 300), nn.Embedding(3, 300)

    def forward(self, x, edge_index, edge_attr):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        codes = torch.cat([edge_attr, edge_attr.new_tensor([[4, 0]]).expand(len(x), 2)])
        bonds = self.edge_embedding1(codes[:, 0]) + self.edge_embedding2(codes[:, 1])
        scale = scatter(x.new_ones(len(codes)), edge_index[0], dim_size=len(x)).pow(-0.5)
        norm = scale[edge_index[0]] * scale[edge_index[1]]
        return self.propagate(edge_index, x=self.linear(x), bonds=bonds, norm=norm)

    def message(self, x_j, bonds, norm):
        return norm.view(-1, 1) * (x_j + bonds)


class PublicGCN(nn.Module):
    """Five layers of width 300, pretrained by context prediction (Hu et al., 2020)."""

    def __init__(self):
        super().__init__()
        self.x_embedding1, self.x_embedding2 = nn.Embedding(120, 300), nn.Embedding(3, 300)
        self.gnns = nn.ModuleList(BondConv() for _ in range(5))
        self.batch_norms = nn.ModuleList(nn.BatchNorm1d(300) for _ in range(5))
        self.load_state_dict(data.arrays("pretrained/gcn_contextpred.npz"))
        self.eval()

    def forward(self, x, edge_index, edge_attr, batch=None):
        x = self.x_embedding1(x[:, 0]) + self.x_embedding2(x[:, 1])
        for depth, (layer, norm) in enumerate(zip(self.gnns, self.batch_norms)):
            x = norm(layer(F.relu(x) if depth else x, edge_index, edge_attr))
        return gnn.global_mean_pool(x, batch)


class MoleculeModel(nn.Module):
    def __init__(self, encoder, head):
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, x, edge_index, edge_attr, batch=None):
        return self.head(self.encoder(x, edge_index, edge_attr, batch))


class NodeModel(MoleculeModel):
    def forward(self, x, edge_index):
        return self.head(self.encoder(x, edge_index))


RECIPES = {
    "ZINC": (pretrain_context_prediction, lambda: data.zinc(ZINC, "codes"), None),
    "Cora": (pretrain_grace, data.cora, 1433),
    "PPI": (pretrain_grace, lambda: data.ppi()[:20], 50),
    "ACM": (pretrain_autoencoder, lambda: data.acm_as_one_type()[0], 1902),
}


def untrained(name, seed=0):
    torch.manual_seed(seed)
    features = RECIPES[name][2]
    return (GINEncoder(WIDTH, 5) if features is None else GCNEncoder(features, WIDTH, 2)).eval()


@cache
def pretrained(name, seed=0):
    """By the default settings of its pretraining."""
    pretrain, graphs, _ = RECIPES[name]
    return models.trained(
        f"encoder-{name}-{seed}", untrained(name, seed), lambda e: pretrain(e, graphs(), seed=seed)
    )
