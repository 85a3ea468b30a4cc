"""Pictures of explanations."""

from captum_graph.viz.molecules import draw_molecule

__all__ = ["draw_molecule"]
