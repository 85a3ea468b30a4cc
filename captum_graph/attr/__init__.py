"""Attribution methods. Each is a subclass of Captum's ``Attribution``."""

from captum_graph.attr.deep_lift import DeepLift
from captum_graph.attr.gnn_explainer import GNNExplainer
from captum_graph.attr.grad_cam import GradCam
from captum_graph.attr.guided_backprop import GuidedBackprop
from captum_graph.attr.input_x_gradient import InputXGradient
from captum_graph.attr.integrated_gradients import IntegratedGradients
from captum_graph.attr.linear_tage import LinearTAGE
from captum_graph.attr.occlusion import Occlusion
from captum_graph.attr.pg_explainer import PGExplainer
from captum_graph.attr.pooling_attention import PoolingAttention
from captum_graph.attr.saliency import Saliency
from captum_graph.attr.shapley_values import ShapleyValues
from captum_graph.attr.subgraph_x import SubgraphX
from captum_graph.attr.tage import TAGE

__all__ = [
    "TAGE",
    "DeepLift",
    "GNNExplainer",
    "GradCam",
    "GuidedBackprop",
    "InputXGradient",
    "IntegratedGradients",
    "LinearTAGE",
    "Occlusion",
    "PGExplainer",
    "PoolingAttention",
    "Saliency",
    "ShapleyValues",
    "SubgraphX",
]
