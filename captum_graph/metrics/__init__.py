"""Measures of how good an explanation is. Those that ask the model delete edges for real."""

from captum_graph.metrics._compare import Comparison, compare
from captum_graph.metrics._fidelity import (
    Fidelity,
    FidelityCurve,
    NodeFidelity,
    characterisation,
    fidelity,
    fidelity_curve,
    node_removal_fidelity,
    robust_fidelity,
)
from captum_graph.metrics._ground_truth import GroundTruth, ground_truth
from captum_graph.metrics._selection import select_edges, subgraph
from captum_graph.metrics._stability import stability

__all__ = [
    "Comparison",
    "Fidelity",
    "FidelityCurve",
    "GroundTruth",
    "NodeFidelity",
    "characterisation",
    "compare",
    "fidelity",
    "fidelity_curve",
    "ground_truth",
    "node_removal_fidelity",
    "robust_fidelity",
    "select_edges",
    "stability",
    "subgraph",
]
