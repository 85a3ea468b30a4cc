"""Graphs to try explainers on."""

from captum_graph.datasets.molecules import from_smiles

__all__ = ["from_smiles"]
