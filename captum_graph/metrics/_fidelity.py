"""Fidelity: what deleting the best edges, or all the others, does to the prediction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_graph._engine.job import Request
from captum_graph._engine.tasks import Task, TaskName
from captum_graph.metrics._trials import Budget, Trial, measure


class Fidelity(NamedTuple):
    """One value per example, after a leading dimension for ``target="all"``."""

    plus: Tensor
    """The drop when the selection is deleted. High if the selection is necessary."""
    minus: Tensor
    """The drop when only the selection is kept. Low if it is sufficient."""


def fidelity(
    model: Callable[..., Any],
    inputs: Any,
    scores: Any,
    *,
    task: TaskName,
    target: Any = None,
    index: Any = None,
    links: Any = None,
    fraction: float = 0.1,
    k: int | None = None,
    probabilities: bool = False,
    undirected: bool | None = None,
    additional_forward_args: Any = None,
    internal_batch_size: int | None = None,
    show_progress: bool | None = None,
) -> Fidelity:
    """Select each example's best edges, and report the drop in the target's probability.

    The selection is the top ``ceil(fraction * n)`` of the n edges in reach, or the top ``k``. A
    tied pair counts once, with its mean score; equal scores go by edge id; self-loops are neither
    counted nor deleted. For regression, the drop is the absolute change of the output.

    Args:
        scores: Edge scores, in the form that ``attribute`` returns for the same arguments.

    Example:
        >>> fidelity(model, dataset, scores, task="multiclass").plus.mean()
    """
    budget = Budget(fraction, k)

    def drops(trial: Trial) -> Tensor:
        selected = trial.top(budget)
        return torch.stack([trial.drop(selected), trial.drop(trial.candidates & ~selected)])

    request = Request(
        inputs, index, links, additional_forward_args, internal_batch_size, show_progress
    )
    task_ = Task(task, probabilities).required("fidelity")
    return Fidelity(*measure(drops, 2, model, request, scores, task_, target, undirected))
