"""Property-based checks of explainers, backends and models. Needs the ``testing`` extra."""

from captum_graph.testing._backend import check_backend
from captum_graph.testing._model_report import ModelReport, check_model
from captum_graph.testing._runner import CHECKS, check_attribution, parametrize_with_checks
from captum_graph.testing.models import ProbeModel
from captum_graph.testing.sketch import Sketch
from captum_graph.testing.strategies import batches, graphs, probe_models, sketches

__all__ = [
    "CHECKS",
    "ModelReport",
    "ProbeModel",
    "Sketch",
    "batches",
    "check_attribution",
    "check_backend",
    "check_model",
    "graphs",
    "parametrize_with_checks",
    "probe_models",
    "sketches",
]
