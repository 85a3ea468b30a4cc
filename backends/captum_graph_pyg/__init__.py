"""PyTorch Geometric support for captum_graph."""

from captum_graph_pyg.backend import PyGBackend

__all__ = ["PyGBackend"]
