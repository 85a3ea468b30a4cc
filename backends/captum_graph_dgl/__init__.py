"""DGL support for captum_graph."""

from captum_graph_dgl.backend import DGLBackend
from captum_graph_dgl.nn import GCNEncoder, GINEncoder, SAGPool, SAGPoolNet

__all__ = ["DGLBackend", "GCNEncoder", "GINEncoder", "SAGPool", "SAGPoolNet"]
