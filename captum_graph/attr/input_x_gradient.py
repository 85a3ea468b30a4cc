"""Input times gradient: Shrikumar et al., Not Just a Black Box, 2016."""

from __future__ import annotations

from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph.attr._base import PlainAttribution
from captum_graph.attr.saliency import gradients_at_inputs


class InputXGradient(PlainAttribution):
    """Each input times the target's gradient. An edge's input is its mask, which is 1.

    Example:
        >>> scores = InputXGradient(model).attribute(graph, target=1, wrt="node_features")
    """

    single_pass = one_gradient = True

    @property
    def multiplies_by_inputs(self) -> bool:
        return True

    def _explain(self, chunk: Chunk) -> Tensor:
        return chunk.inputs * gradients_at_inputs(chunk)
