"""PyTorch Geometric support for captum_graph."""

from captum_graph_pyg.backend import PyGBackend
from captum_graph_pyg.explain import CaptumGraphAlgorithm

__all__ = ["CaptumGraphAlgorithm", "PyGBackend"]
