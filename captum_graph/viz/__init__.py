"""Pictures of explanations. Needs the ``viz`` extra, and for molecules ``chem``."""

from captum_graph.viz.charts import draw_features, draw_fidelity_curves
from captum_graph.viz.graphs import draw_graph, draw_neighbourhood
from captum_graph.viz.molecules import draw_molecule, draw_molecule_grid

__all__ = [
    "draw_features",
    "draw_fidelity_curves",
    "draw_graph",
    "draw_molecule",
    "draw_molecule_grid",
    "draw_neighbourhood",
]
