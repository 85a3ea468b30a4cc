"""Explain graph neural networks with Captum, on unmodified PyG and DGL models."""

from captum_graph._masked_model import MaskedModel
from captum_graph.errors import CaptumGraphError

__all__ = ["CaptumGraphError", "MaskedModel"]
