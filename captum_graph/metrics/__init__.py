"""Measures of how good an explanation is. All of them delete edges for real."""

from captum_graph.metrics._fidelity import Fidelity, fidelity

__all__ = ["Fidelity", "fidelity"]
