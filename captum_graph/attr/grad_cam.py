"""Grad-CAM: Pope et al., Explainability Methods for Graph Convolutional Networks, 2019."""

from __future__ import annotations

import torch
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._learning.layers import stack_types, tapping
from captum_graph._learning.views import Viewer
from captum_graph.attr._base import LayerAttribution


class GradCam(LayerAttribution):
    """A node's heat is ``ReLU(sum_k alpha_k F_nk)``, and an edge takes the mean of its ends.

    ``F`` is a layer's output, and ``alpha_k`` the target's gradient in channel k, averaged over
    the example's nodes. The other arguments are those of :class:`GraphAttribution`.

    Args:
        layer: The default is the last message-passing layer that runs on all the nodes.

    Example:
        >>> heat = GradCam(model).attribute(graph, target=1, wrt="nodes")
    """

    def _explain(self, chunk: Chunk) -> Tensor:
        examples, viewer = chunk.examples, Viewer.of(chunk.job, self.layer)
        graph, taps = examples.graph, viewer.sources.taps
        with tapping(chunk.job.runner, taps, graph) as tapped:
            examples.remember(outputs := chunk.job.runner.outputs(examples))
        features = stack_types(graph, [(tap.node_type, tapped[tap]) for tap in taps])
        if examples.whole is not None:  # A crop's rim lacks neighbours.
            features = viewer.embeddings(examples.whole).table[examples.node_source]
        types = len(graph.node_counts)
        group = examples.node_owner * types + graph.node_type
        counts = group[examples.node_source >= 0].bincount(minlength=chunk.size * types)
        scores = []
        for goal in chunk.goals(outputs):
            found = chunk.gradients(goal(outputs), [tapped[tap] for tap in taps], keep_graph=True)
            slopes = [(tap.node_type, slope) for tap, slope in zip(taps, found)]
            alpha = features.new_zeros(len(counts), features.shape[1])
            alpha = (
                alpha.index_add(0, group, stack_types(graph, slopes)) / counts.clamp(min=1)[:, None]
            )
            heat = (alpha[group] * features).sum(1).relu()
            scores.append(chunk.variables.from_flat(heat, heat[graph.ends].mean(0)))
        return torch.stack(scores)
