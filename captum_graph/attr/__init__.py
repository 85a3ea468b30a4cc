"""Attribution methods. Each is a subclass of Captum's ``Attribution``."""

from captum_graph.attr.gnn_explainer import GNNExplainer
from captum_graph.attr.input_x_gradient import InputXGradient
from captum_graph.attr.integrated_gradients import IntegratedGradients
from captum_graph.attr.saliency import Saliency
from captum_graph.attr.tage import TAGE

__all__ = ["TAGE", "GNNExplainer", "InputXGradient", "IntegratedGradients", "Saliency"]
