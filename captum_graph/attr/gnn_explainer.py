"""GNNExplainer: Ying et al., Generating Explanations for Graph Neural Networks, 2019."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.noise import Noise
from captum_graph._engine.replays import Model
from captum_graph._engine.runner import Masking
from captum_graph._engine.tasks import Goal, TaskName, check_positive
from captum_graph._training import adam
from captum_graph.attr._base import PlainAttribution
from captum_graph.attr._masks import prediction_loss

_ROUNDING = 1e-14
_TRIALS = 3
_HIGHEST_START = 3.0
_SIZE, _FULL_SIZE_UP_TO = 0.05, 100


class GNNExplainer(PlainAttribution):
    """Learns, for each example, a small soft mask under which the model still predicts the target.

    The loss is the cross-entropy to the target (for regression, the squared change of the output)
    plus penalties on the mask. Scores are the mask, from 0 to 1; what the output never depends on
    scores 0. The other arguments are those of :class:`GraphAttribution`, and ``task`` is required.

    Args:
        steps: Adam steps on the mask's logits.
        lr: Their learning rate.
        size: The penalty on the sum of an edge or node mask. The default is 0.05, times
            ``(100 / n) ** 2`` for a mask of n > 100 values, where each one matters less.
        feature_size: The penalty on the mean of a feature mask.
        entropy: The penalty on the mask's mean entropy.
        noise: The scale of the logistic noise on the logits. It pushes the mask towards subgraphs
            that really work, not towards a uniform dimming; 0 turns it off.
        seed: Of that noise.

    Example:
        >>> scores = GNNExplainer(model, task="multiclass").attribute(dataset)
    """

    additive = False

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        task: TaskName | None = None,
        steps: int = 100,
        lr: float = 0.02,
        size: float | None = None,
        feature_size: float = 1.0,
        entropy: float = 0.0,
        noise: float = 1.0,
        seed: int = 0,
        probabilities: bool = False,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        super().__init__(
            model, task=task, probabilities=probabilities, masking=masking, undirected=undirected
        )
        self.task.required("GNNExplainer")
        check_positive("steps", steps)
        check_positive("lr", lr, float)
        self.steps, self.lr, self.noise, self.seed = steps, lr, noise, seed
        self.size, self.feature_size, self.entropy = size, feature_size, entropy

    def _explain(self, chunk: Chunk) -> Tensor:
        return torch.stack([self._learn_mask(chunk, goal) for goal in chunk.goals()])

    def _learn_mask(self, chunk: Chunk, goal: Goal) -> Tensor:
        inputs, model = chunk.inputs, chunk.model(calls=self.steps)
        loss_of = prediction_loss(chunk, goal)
        dtype = chunk.job.profile.training_dtype
        noise = Noise(self.seed, chunk.variables.place, dtype)
        share = chunk.variables.share_of_kind
        default = _SIZE * (_FULL_SIZE_UP_TO * share).clamp(max=1).square()
        size = default if self.size is None else torch.full_like(share, self.size)
        size = torch.where(chunk.variables.is_feature, self.feature_size * share, size)
        logits = self._start(chunk, goal, model, noise).to(dtype)
        influence = torch.zeros_like(inputs)
        optimiser = adam([logits], self.lr)
        for draw in noise.logistic(self.steps):
            mask = torch.sigmoid(logits.add(draw, alpha=self.noise))
            point = (mask * inputs).to(inputs.dtype).requires_grad_()
            slope = chunk.gradient(loss_of(model(point)), point) * inputs
            torch.maximum(influence, slope.abs(), out=influence)
            logits.grad = (slope + size) * mask * (1 - mask)
            if self.entropy:
                mean = torch.sigmoid(logits)
                logits.grad -= self.entropy * share * logits * mean * (1 - mean)
            optimiser.step()
        return torch.sigmoid(logits) * (influence > _ROUNDING)

    @torch.no_grad()
    def _start(self, chunk: Chunk, goal: Goal, model: Model, noise: Noise) -> Tensor:
        """Logits of 1, and higher the further such masks throw an example's log-odds.

        Far from the model's data, the gradient says nothing about the graph as it is.
        """
        if goal.is_regression or not self.noise:
            return torch.ones_like(chunk.inputs)
        masks = (torch.sigmoid(1 + self.noise * draw) for draw in noise.logistic(_TRIALS))
        outputs = torch.stack([model(mask.to(chunk.inputs) * chunk.inputs) for mask in masks])
        shift = chunk.values([goal], outputs)[0] - chunk.values([goal], chunk.outputs)[0]
        return (1 + shift.abs().mean(0) / 2).clamp(max=_HIGHEST_START)[chunk.owner]
