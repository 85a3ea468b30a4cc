"""Molecules and synthetic graphs, for either backend."""

from captum_graph.datasets.molecules import from_smiles
from captum_graph.datasets.synthetic import ba_2motifs, ba_shapes, tree_cycles

__all__ = ["ba_2motifs", "ba_shapes", "from_smiles", "tree_cycles"]
