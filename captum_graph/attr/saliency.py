"""Saliency: Simonyan et al., Deep Inside Convolutional Networks, 2013."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from captum.log import log_usage
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.request import Request
from captum_graph.attr._base import GraphAttribution, WrtArgument


def gradients_at_inputs(
    chunk: Chunk, around: Callable[[Tensor], AbstractContextManager] = nullcontext
) -> Tensor:
    """``[goals, variables]``, from one forward pass. Backward passes run in ``around(outputs)``."""
    point, outputs = chunk.differentiable
    goals = chunk.goals(outputs)
    with around(outputs):
        return torch.stack([chunk.gradient(goal(outputs), point, len(goals) > 1) for goal in goals])


class Saliency(GraphAttribution):
    """The gradient of the target with respect to each edge's mask, or each feature.

    Example:
        >>> scores = Saliency(model).attribute(graph, target=1, abs=False)
    """

    single_pass = one_gradient = True

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        target: Any = None,
        abs: bool = True,
        additional_forward_args: Any = None,
        *,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        internal_batch_size: int | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score ``inputs``. With ``abs=False``, what opposes the target scores below 0."""

        def explain(chunk: Chunk) -> Tensor:
            gradients = gradients_at_inputs(chunk)
            return gradients.abs() if abs else gradients

        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        return self._attribute(explain, request, target, wrt)
