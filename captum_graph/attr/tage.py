"""TAGE: Xie et al., Task-Agnostic Graph Explanations, 2022."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._engine.runner import Masking
from captum_graph._engine.tasks import check_choice
from captum_graph._learning.course import Course, random_like
from captum_graph._learning.networks import RIDGE, EffectNetwork, GatedNetwork, Sizes, spread
from captum_graph._learning.views import View, Viewer
from captum_graph.attr._learned import ExplainerLevel
from captum_graph.attr._masks import concrete, divergence, mask_entropy
from captum_graph.attr._task_agnostic import TaskAgnosticAttribution

_PRIORS = (1.0, 2.0, 3.0, 4.0, 5.0)
"""The logit that an edge has unless the condition moves it. At 1, three in four are kept."""

_FARTHEST = 0.75
"""How far masks may move an embedding, in units of the spread between examples."""

_NOTABLE = 0.3
"""In the same units, the effect from which on an edge gets the whole of the floor."""

_CONDITIONS = 4
"""Drawn per example and step. They share the network's pass, which is the larger cost."""


class TAGE(TaskAgnosticAttribution):
    """One explainer, trained with no head and no label, for every task on an encoder.

    Training draws random directions in the embedding, and teaches a network to keep the edges
    that matter along each. To explain a head, the direction is that head's gradient. Scores run
    from 0 up. docs/methods.md lists how the default objective departs from the paper's.

    Args:
        encoder: Returns what heads consume: a row per graph, per node, or a dict by node type.
        level: What is explained: ``"graph"``, ``"node"`` or ``"link"``.
        layer: The module whose output is the node embeddings. The default is the last four
            message-passing layers. At node and link level the encoder's output is read too.
        objective: ``"linear"``, or the paper's ``"jse"`` or ``"infonce"``, which bring the
            paper's network, conditions and last layer with them, and scores from 0 to 1.
        floor: An edge that moves the embedding much scores at least this share of what it does to
            an average direction. So it ranks above those that do nothing, even if it opposes the
            condition, and motifs are found whole. ``None`` gives signed scores.
        steps: Adam steps, each on ``batch_size`` examples, at the rate ``lr``.
        width: Of the network.
        size: The paper's penalty on the mask's mean. ``entropy`` is that on its entropy.
        scale: Of the Laplace distribution that the paper's conditions are drawn from.

    Example:
        >>> tage = TAGE(encoder).fit(dataset)
        >>> scores = tage.attribute(graph, head=head, task="multiclass")
    """

    def __init__(
        self,
        encoder: Callable[..., Any],
        *,
        level: ExplainerLevel = "graph",
        layer: nn.Module | None = None,
        objective: Literal["linear", "jse", "infonce"] = "linear",
        floor: float | None = 0.1,
        steps: int = 600,
        batch_size: int = 16,
        lr: float | None = None,
        width: int = 128,
        size: float = 0.05,
        entropy: float = 0.002,
        scale: float = 0.2,
        seed: int = 0,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        check_choice("objective", objective, ("linear", "jse", "infonce"))
        self._linear = objective == "linear"
        lr = (4e-3 if self._linear else 1e-3) if lr is None else lr
        super().__init__(encoder, layer, self._keywords(locals()))

    @property
    def _layers_read(self) -> int:
        return super()._layers_read if self._linear else int(self.level == "graph")

    def _build(self, sizes: Sizes) -> nn.Module:
        if self._linear:
            return EffectNetwork(sizes, self.settings["width"])
        return GatedNetwork(sizes, self.settings["width"])

    def _score(self, view: View, conditions: Tensor) -> Tensor:
        network = self.network
        if self._linear:
            directions = F.normalize(network.directions(conditions), dim=-1)
            hidden, floor = network(view), self.settings["floor"]
            lifts = network.along(view, hidden, directions)
            if floor is None:
                return lifts
            effects = network.head(hidden)
            # Among many slight edges, those that oppose would crowd out those that support.
            notable = (_size(network.beside_the_data(view, effects)) / _NOTABLE).clamp(max=1)
            return lifts.maximum(floor * notable * _size(effects))
        scaled = conditions / conditions.abs().mean(-1, keepdim=True).clamp(min=1e-30)
        return torch.stack([network(view, p) for p in scaled.relu()]).sigmoid()

    def _train(self, network: Any, course: Course, viewer: Viewer) -> None:
        def masked(view: View, mask: Tensor) -> Tensor:
            model = view.chunk.model(calls=_CONDITIONS * course.visits)
            return viewer.like_context(view, model(mask.to(view.chunk.inputs)))

        def linear_loss(batch: list[View], progress: float) -> Tensor:
            """Keep what moves the embedding along the condition, and stay near the prior."""
            losses = []
            for view in batch:
                hidden = network(view)
                for _ in range(_CONDITIONS):
                    direction = F.normalize(_laplace(view.context).to(whiten), dim=-1)
                    lift = network.along(view, hidden, direction[None])[0]
                    change = masked(view, concrete(prior + lift, 1.0)) - view.context
                    gain = (direction @ whiten.T * change).sum()
                    losses.append(divergence(lift, prior).sum() - gain)
            return torch.stack(losses).sum() / sum(_CONDITIONS * view.chunk.size for view in batch)

        def contrastive_loss(batch: list[View], progress: float) -> Tensor:
            """The masked embedding should tell which graph it came from, along the condition."""
            settings, temperature = self.settings, 5 * (1 / 5) ** progress
            p = (settings["scale"] * _laplace(batch[0].context[0])).relu()
            logits = [network(view, p.expand_as(view.context)) for view in batch]
            whole = p * torch.cat([view.context for view in batch])
            kept = p * torch.cat(
                [masked(v, concrete(w, temperature)) for v, w in zip(batch, logits)]
            )
            information = {"jse": jse_loss, "infonce": infonce_loss}[settings["objective"]]
            joined = torch.cat(logits)
            size, entropy = joined.sigmoid().mean(), mask_entropy(joined).mean()
            penalty = settings["size"] * size + settings["entropy"] * entropy
            return information(whole, kept) + penalty

        course.check_gradients()
        if self._linear:
            network.calibrate(course)
            prior, effects = _gentle_prior(course.sample, masked)
            # A condition teaches one direction, and a pooled embedding has few that are worth it.
            whiten = network.choose_basis(effects, 30.0 if self.level == "graph" else RIDGE)
        course.train(
            network, self.settings["lr"], linear_loss if self._linear else contrastive_loss
        )


@torch.no_grad()
def _gentle_prior(
    views: list[View], masked: Callable[[View, Tensor], Tensor]
) -> tuple[float, Tensor]:
    """The lowest prior that keeps embeddings among real ones, and changes of one edge's size.

    Some pretrained encoders land far from all their data after a few deletions, and what an edge
    does out there says nothing about the graph as it is.
    """
    whole = torch.cat([view.context for view in views])
    for prior in _PRIORS:
        masks = [concrete(torch.full_like(view.chunk.inputs, prior), 1.0) for view in views]
        changes = torch.cat([masked(view, mask) for view, mask in zip(views, masks)]) - whole
        if _size(changes / spread(whole - whole.mean(0))).median() <= _FARTHEST:
            break
    lost = torch.cat([view.chunk.total((1 - mask).square()) for view, mask in zip(views, masks)])
    # Of thousands of edges a few dozen make most of the change, and their masks would saturate.
    return prior, changes / lost.sqrt().clamp(0.1, 4)[:, None]


def _size(rows: Tensor) -> Tensor:
    return rows.square().mean(1).sqrt()


def _laplace(like: Tensor) -> Tensor:
    return random_like(like).log() - random_like(like).log()


def jse_loss(whole: Tensor, kept: Tensor) -> Tensor:
    scores = whole @ kept.T
    others = F.softplus(scores).sum() - F.softplus(scores.diagonal()).sum()
    return F.softplus(-scores.diagonal()).mean() + others / max(scores.numel() - len(scores), 1)


def infonce_loss(whole: Tensor, kept: Tensor) -> Tensor:
    scores = F.normalize(whole, dim=1) @ F.normalize(kept, dim=1).T / 0.5
    same = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    return (scores.masked_fill(same, -1e4).logsumexp(1) - scores.diagonal()).mean()
