"""DGL support for captum_graph."""

from captum_graph_dgl.backend import DGLBackend

__all__ = ["DGLBackend"]
