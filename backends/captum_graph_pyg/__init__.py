"""PyTorch Geometric support for captum_graph."""

from captum_graph_pyg.backend import PyGBackend
from captum_graph_pyg.explain import CaptumGraphAlgorithm
from captum_graph_pyg.nn import GCNEncoder, GINEncoder, SAGPool, SAGPoolNet

__all__ = [
    "CaptumGraphAlgorithm",
    "GCNEncoder",
    "GINEncoder",
    "PyGBackend",
    "SAGPool",
    "SAGPoolNet",
]
