"""Layers, encoders and their training.

The modules here hold the logic. Make them by the same names in ``captum_graph_pyg`` or
``captum_graph_dgl``, which supply the convolutions.
"""

from captum_graph.nn.encoders import GCNEncoder, GINEncoder
from captum_graph.nn.heads import embed, train_head
from captum_graph.nn.pretraining import (
    pretrain_autoencoder,
    pretrain_context_prediction,
    pretrain_grace,
)
from captum_graph.nn.sag_pool import SAGPool, SAGPoolNet
from captum_graph.nn.structure import Structure

__all__ = [
    "GCNEncoder",
    "GINEncoder",
    "SAGPool",
    "SAGPoolNet",
    "Structure",
    "embed",
    "pretrain_autoencoder",
    "pretrain_context_prediction",
    "pretrain_grace",
    "train_head",
]
