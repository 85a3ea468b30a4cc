"""The attention of a model's own top-k pooling layers, on the input's nodes."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from captum_graph._engine.chunk import Chunk
from captum_graph._learning.layers import any_link
from captum_graph.attr._base import LayerAttribution
from captum_graph.errors import InputError, UnsupportedModelError
from captum_graph.graph import Graph
from captum_graph.nn.top_k import Selection

_SCORE_RANGE = 2.0
"""Of tanh, so that a node that got further always scores higher."""


class PoolingAttention(LayerAttribution):
    """A node's score in the last pooling layer that saw it, and for an edge the mean of its ends.

    Each earlier layer that a node got through adds 2, so with one layer these are its own scores.
    They show where the model looks, and do not depend on the target.
    It reads :class:`~captum_graph.nn.SAGPool`, and PyG's ``SAGPooling``, ``TopKPooling`` and
    ``ASAPooling``. The other arguments are those of :class:`GraphAttribution`.

    Args:
        layer: The pooling layer to stop at, in place of the last.

    Example:
        >>> from captum_graph_pyg import SAGPoolNet
        >>> attention = PoolingAttention(SAGPoolNet(13, 32, 2)).attribute(graph, wrt="nodes")
    """

    def _explain(self, chunk: Chunk) -> Tensor:
        # Scores at a crop's rim would be wrong, so they come from the whole graph.
        examples = chunk.examples
        graph = examples.whole or examples.graph
        nodes = torch.arange(graph.num_nodes, device=graph.device)
        attention = nodes.new_zeros(graph.num_nodes, dtype=chunk.job.profile.dtype)
        for passed, selection in enumerate(self._selections(chunk, graph)):
            if len(selection.scores) != len(nodes):
                raise UnsupportedModelError(
                    f"a pooling layer scores {len(selection.scores)} nodes where {len(nodes)} were "
                    "left, so the layers are not in one chain: pass the first of them as layer="
                )
            attention[nodes] = selection.scores.to(attention) + passed * _SCORE_RANGE
            nodes = nodes[selection.nodes]
        attention = attention if examples.whole is None else attention[examples.node_source]
        scores = chunk.variables.from_flat(attention, attention[examples.graph.ends].mean(0))
        return scores.expand(len(chunk.goals()), -1)

    @torch.no_grad()
    def _selections(self, chunk: Chunk, graph: Graph) -> list[Selection]:
        """What each pooling layer chose in one pass, up to ``layer``."""
        runner, passes = chunk.job.runner, defaultdict(list)

        def listen(module: nn.Module, args: tuple, output: Any) -> None:
            found: Any = output if isinstance(output, Selection) else None
            if found or (found := runner.backend.selection(module, args, output)):
                passes[runner.passes].append((module, Selection(*found)))

        with ExitStack() as stack:
            for module in runner.guard.modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(listen))
            output = runner.on_copy(graph, any_link(chunk.job, graph))
        if graph is chunk.examples.graph and chunk.examples.focus is None:
            chunk.examples.remember(runner.rows(output, chunk.examples))
        heard = passes[runner.passes]
        within = None if self.layer is None else set(self.layer.modules())
        stops = [n for n, (module, _) in enumerate(heard, 1) if within is None or module in within]
        if not stops:
            where = "the model" if self.layer is None else "layer="
            raise InputError(f"{where} runs no top-k pooling layer, such as SAGPool or TopKPooling")
        return [selection for _, selection in heard[: stops[-1]]]
