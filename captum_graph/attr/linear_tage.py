"""LinearTAGE: a task-agnostic explainer that is linear in the condition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._engine.runner import Masking
from captum_graph._engine.tasks import Goal, check_positive
from captum_graph._learning.course import Course, random_like
from captum_graph._learning.heads import Head
from captum_graph._learning.networks import EffectNetwork, Sizes
from captum_graph._learning.views import View, Viewer
from captum_graph.attr._learned import ExplainerLevel
from captum_graph.attr._task_agnostic import TaskAgnosticAttribution
from captum_graph.errors import InputError


class LinearTAGE(TaskAgnosticAttribution):
    """Learns what deleting each edge does to the embedding, and so explains every task at once.

    A network maps an edge to a vector in the embedding's space. Training really deletes random
    edges, and regresses the embedding's change on the sum of their vectors. An edge's score is
    what the head makes of its vector, so any number of tasks cost one pass of the encoder.

    Args:
        encoder: As in :class:`TAGE`, and so are ``level``, ``layer`` and the training settings.
        rate: The share of edges that each draw deletes.
        draws: The deletions tried on each example in each step: by default 10 for a graph, and
            20 for a neighbourhood.

    Example:
        >>> explainer = LinearTAGE(encoder).fit(dataset)
        >>> scores = explainer.attribute(graph, head=head, task="multilabel", target="all")
    """

    additive = True

    def __init__(
        self,
        encoder: Callable[..., Any],
        *,
        level: ExplainerLevel = "graph",
        layer: nn.Module | None = None,
        rate: float = 0.15,
        draws: int | None = None,
        steps: int = 1000,
        batch_size: int = 16,
        lr: float = 8e-3,
        width: int = 128,
        seed: int = 0,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        if not 0 < rate < 1:
            raise InputError(f"rate must lie between 0 and 1, not {rate!r}")
        draws = (10 if level == "graph" else 20) if draws is None else draws
        check_positive("draws", draws)
        super().__init__(encoder, layer, self._keywords(locals()))

    def _build(self, sizes: Sizes) -> nn.Module:
        return EffectNetwork(sizes, self.settings["width"])

    def _train(self, network: Any, course: Course, viewer: Viewer) -> None:
        def experiment(view: View) -> tuple[Tensor, Tensor]:
            """``[draws, units]`` deletions, and the ``[draws, examples, d]`` changes they cause."""
            chunk, draws = view.chunk, self.settings["draws"]
            # The draws take turns, so that each step tries every edge about equally often.
            turns = torch.arange(draws, device=chunk.inputs.device)[:, None] / draws
            kept = ((random_like(chunk.inputs) + turns) % 1 >= self.settings["rate"]).to(
                chunk.inputs
            )
            outputs = chunk.deleting_model(calls=draws * course.visits)(kept)
            return 1 - kept, viewer.like_context(view, chunk.outputs - outputs)

        def loss(batch: list[View], progress: float) -> Tensor:
            errors = []
            for view in batch:
                deleted, change = experiment(view)
                members = F.one_hot(view.unit_owner, view.chunk.size).T
                chosen = (deleted[:, None] * members).to(whiten)
                error = network.head(chosen @ network(view)) - change.to(whiten) @ whiten
                # What all draws share grows with the edges deleted, and would drown the rest.
                shared = 1 - (1 + chosen.sum(2, keepdim=True).mean(0)).rsqrt()
                errors.append((error - shared * error.mean(0)).square().mean(-1).flatten())
            return (1 + torch.cat(errors)).sqrt().mean()  # Linear in large errors.

        network.calibrate(course)
        changes = [experiment(view)[1].flatten(0, 1) for view in course.sample]
        whiten = network.choose_basis(torch.cat(changes))
        course.train(network, self.settings["lr"], loss)

    def _score(self, view: View, conditions: Tensor) -> Tensor:
        network = self.network
        return network.along(view, network(view), network.directions(conditions))

    def _score_head(self, view: View, viewer: Viewer, head: Head) -> Tensor:
        """Ask the head itself about each edge's effect: it may curve, and it answers all tasks."""
        network, owner = self.network, view.unit_owner
        effects = viewer.like_output(
            view, network(view) @ (network.head.weight.T @ network.unwhiten)
        )
        with torch.no_grad():
            whole = head(head.embeddings)
            targets = torch.stack([goal.target for goal in view.chunk.goals(whole)])
            if len(owner) == 0:
                return whole.new_zeros(len(targets), 0)
            without = head(head.embeddings[owner] - effects.to(head.embeddings.dtype))
        task = view.chunk.task
        return Goal(task, targets)(whole)[:, owner] - Goal(task, targets[:, owner])(without)
