"""The losses that the mask-learning methods share."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.tasks import Goal
from captum_graph._learning.course import random_like

_SURE = 3.0
"""Log-odds past which the cross-entropy has almost no gradient."""


def mask_entropy(logits: Tensor) -> Tensor:
    return F.softplus(logits) - logits * torch.sigmoid(logits)


def divergence(lift: Tensor, prior: float) -> Tensor:
    """Up to a constant, the KL divergence of a mask with logits ``prior + lift`` from the prior."""
    return lift * torch.sigmoid(prior + lift) - F.softplus(prior + lift)


def concrete(logits: Tensor, temperature: float) -> Tensor:
    """A differentiable draw of a 0/1 mask, during ``fit``."""
    return torch.sigmoid((logits + random_like(logits).logit()) / temperature)


def prediction_loss(
    chunk: Chunk, goal: Goal, two_sided: bool = False
) -> Callable[[Tensor], Tensor]:
    """Per example, how far outputs under a mask are from supporting the target.

    ``two_sided`` also counts it against a mask if the model gets far surer of its prediction: that
    subgraph works by another pattern than the graph does.
    """
    original = goal(chunk.outputs)
    if goal.is_regression:
        # In units of what masking can change, so that the penalties suit any scale of output.
        scale = (goal(chunk.dimmed_outputs) - original).abs().amax(0)
        scale = torch.where(scale > 0, scale, 1.0)
        return lambda outputs: ((goal(outputs) - original) / scale).square()
    # A very sure model is softened, or every edge would look dispensable.
    excess = (original - _SURE).clamp(min=0)
    if not two_sided:
        return lambda outputs: F.softplus(excess - goal(outputs))

    def loss(outputs: Tensor) -> Tensor:
        value = goal(outputs)
        return F.softplus(excess - value) + (original > 0) * F.softplus(value - original - _SURE)

    return loss
