"""PGExplainer: Luo et al., Parameterized Explainer for Graph Neural Network, 2020."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from captum.log import log_usage
from torch import Tensor, nn

from captum_graph._engine.request import Request
from captum_graph._engine.runner import Masking
from captum_graph._engine.tasks import Goal, TaskName
from captum_graph._learning.course import Course, random_like
from captum_graph._learning.networks import EdgeNetwork, Sizes
from captum_graph._learning.views import View, Viewer
from captum_graph.attr._base import WrtArgument
from captum_graph.attr._learned import ExplainerLevel, LearnedAttribution
from captum_graph.attr._masks import concrete, mask_entropy, prediction_loss
from captum_graph.errors import InputError

_OTHER_CLASSES = 0.1
"""The weight of classes that are not predicted, whose losses are far steeper."""

_OFFSET_RATE = 10
"""The offset is all that a far edge has, so it learns faster than a weight would."""


class PGExplainer(LearnedAttribution):
    """A network, trained for one model, that tells from node embeddings which edges to keep.

    Its loss is :class:`GNNExplainer`'s, over many examples at once. It has an output per class or
    column, so it can be asked about any target. Scores run from 0 to 1, and ``task`` is required.

    Args:
        level: What is explained: ``"graph"``, ``"node"`` or ``"link"``.
        layer: The module whose output is the node embeddings. The default is the last four
            message-passing layers, side by side.
        steps: Adam steps, each on ``batch_size`` examples, at the rate ``lr``.
        width: Of the network.
        size: The penalty on the sum of the mask.
        entropy: The penalty on the sum of its entropy. The paper's is positive, which makes the
            mask 0 or 1; the default is negative, which keeps it graded, so that edges rank.
        prior: The logit at which the mask starts, and towards which a negative ``entropy`` pulls
            it. At the paper's 0 half the edges go, and many models then predict by other means.

    Example:
        >>> explainer = PGExplainer(model, task="multiclass").fit(dataset)
        >>> scores = explainer.attribute(graph)
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        task: TaskName | None = None,
        level: ExplainerLevel = "graph",
        layer: nn.Module | None = None,
        steps: int = 500,
        batch_size: int = 32,
        lr: float = 3e-3,
        width: int = 64,
        size: float = 0.0,
        entropy: float = -0.03,
        prior: float = 2.0,
        seed: int = 0,
        probabilities: bool = False,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        super().__init__(model, layer, self._keywords(locals()))
        self.task.required("PGExplainer")

    def fit(
        self,
        graphs: Any,
        target: int | None = None,
        *,
        index: Any = None,
        links: Any = None,
        additional_forward_args: Any = None,
        show_progress: bool | None = None,
        distributed: bool = False,
    ) -> PGExplainer:
        """Train on graphs, which need no labels.

        Args:
            target: The one class or column to train for. By default all are, and the predicted
                class most.
            index: The nodes to draw examples from, or ``links`` the links. The default is all.
            distributed: As in :meth:`TAGE.fit`.
        """
        if target is not None and not isinstance(target, int):
            raise InputError(f"fit takes one target for all examples, or None, not {target!r}")
        request = Request(graphs, index, links, additional_forward_args, None, show_progress)
        return self._fit(request, distributed, "all" if target is None else target)

    @classmethod
    def load(
        cls, path: str | os.PathLike, model: Callable[..., Any], *, layer: nn.Module | None = None
    ) -> PGExplainer:
        """Read a saved explainer, for the model that it was fitted on, on either backend."""
        return cls._load(path, model, layer)

    def _build(self, sizes: Sizes) -> nn.Module:
        # On whole graphs, a deeper network ranks edges no better.
        network = EdgeNetwork(sizes, self.settings["width"], sizes.targets, deep=sizes.has_target)
        network.head.weight.data /= 20  # Else a short fit ranks edges by the first weights.
        network.register_parameter(
            "offset", nn.Parameter(torch.tensor(self.settings["prior"] / _OFFSET_RATE))
        )
        network.register_buffer("trained", torch.zeros(sizes.targets))
        return network

    def _train(self, network: Any, course: Course, viewer: Viewer) -> None:
        course.check_gradients()
        allowed = torch.stack([goal.target[0] for goal in course.sample[0].chunk.goals()])
        network.trained[allowed] = 1
        has_prediction = len(allowed) > 1 and self.task.name in ("multiclass", "binary")
        size, entropy, prior = (self.settings[name] for name in ("size", "entropy", "prior"))

        def loss(batch: list[View], progress: float) -> Tensor:
            losses = []
            for view in batch:
                chunk, draws = view.chunk, random_like(view.chunk.outputs, 2, view.chunk.size)
                target = allowed[(draws[0] * len(allowed)).long().clamp(max=len(allowed) - 1)]
                weight: Any = 1.0
                if has_prediction:
                    predicted = self.task.predicted(chunk.outputs)
                    target = torch.where(draws[1] < 0.75, predicted, target)
                    weight = torch.where(target == predicted, 1.0, _OTHER_CLASSES)
                logits = _logits(network, view, target[None])[0]
                outputs = chunk.model(calls=course.visits)(concrete(logits, 1.0).to(chunk.inputs))
                # At full weight from the start, it would empty the mask before anything is learned.
                per_edge = size * min(1, 2 * progress) + min(entropy, 0) * prior
                penalty = per_edge * logits.sigmoid() + entropy * mask_entropy(logits)
                error = prediction_loss(chunk, Goal(self.task, target), self.level != "graph")
                losses.append((weight * error(outputs)).sum() + penalty.sum())
            return torch.stack(losses).sum() / sum(view.chunk.size for view in batch)

        network.calibrate(course)
        course.train(network, self.settings["lr"], loss)

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        internal_batch_size: int | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score the edges of ``inputs``, in one pass of the model."""

        def score(view: View, viewer: Viewer) -> Tensor:
            network, targets = self.network, torch.stack([g.target for g in view.chunk.goals()])
            if not network.trained[targets].all():
                only = int(network.trained.argmax())
                raise InputError(f"this PGExplainer was fitted for target={only} alone")
            return _logits(network, view, targets).sigmoid()

        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        return self._attribute_views(score, request, target, wrt)


def _logits(network: Any, view: View, targets: Tensor) -> Tensor:
    lifts = network.outputs(view, targets).to(network.offset)  # Autocast would round them to ties.
    return lifts.add(network.offset, alpha=_OFFSET_RATE)
