"""Exact masks on unmodified models. Backends use these names; methods never do."""

from captum_graph.masking.codes import CodeGates
from captum_graph.masking.edges import EdgeMasks

__all__ = ["CodeGates", "EdgeMasks"]
