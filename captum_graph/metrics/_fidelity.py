"""Fidelity: what deleting the best edges, or all the others, does to the prediction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from captum_graph._engine.noise import Noise
from captum_graph._engine.tasks import Task, TaskName, check_positive, check_share
from captum_graph._ragged import starts_of
from captum_graph.metrics._trials import Budget, Setting, Trial, measure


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
    fraction: float = 0.1,
    k: int | None = None,
    **setting: Unpack[Setting],
) -> Fidelity:
    """Select each example's best edges, and report the drop in the target's probability.

    The selection is the top ``ceil(fraction * n)`` of the n edges in reach, or the top ``k``. A
    tied pair counts once, with its mean score; equal scores go by edge id; self-loops are neither
    counted nor deleted. For regression, the drop is the absolute change of the output.

    Args:
        scores: Edge scores, in the form that ``attribute`` returns for the same arguments.
        setting: ``target``, ``index``, ``links``, ``probabilities``, ``undirected``,
            ``additional_forward_args``, ``internal_batch_size`` and ``show_progress``.

    Example:
        >>> fidelity(model, dataset, scores, task="multiclass").plus.shape == (len(dataset),)
        True
    """
    Task(task).required("fidelity")
    budget = Budget(fraction, k)

    def drops(trial: Trial) -> Tensor:
        return trial.drops(trial.sides(budget))

    return Fidelity(*measure(drops, model, inputs, scores, task, **setting))


def characterisation(result: Fidelity, plus_weight: float = 0.5) -> Tensor:
    """The weighted harmonic mean of fidelity+ and 1 - fidelity- (Amara et al., GraphFramEx, 2022).

    Both are first clipped to [0, 1], so this suits probabilities, not regression.
    """
    check_share("plus_weight", plus_weight)
    necessary, sufficient = result.plus.clamp(0, 1), (1 - result.minus).clamp(0, 1)
    terms = ((plus_weight, necessary), (1 - plus_weight, sufficient))
    return (
        torch.stack([weight / value for weight, value in terms if weight > 0]).sum(0).reciprocal()
    )


class FidelityCurve(NamedTuple):
    """``plus`` and ``minus`` are ``[fractions, examples]``. Sparsity is one less the fraction."""

    fractions: Tensor
    plus: Tensor
    minus: Tensor

    @property
    def area(self) -> Fidelity:
        """Per example, the area under each curve, by the trapezoid rule."""
        return Fidelity(*(torch.trapezoid(y, self.fractions, dim=-2) for y in self[1:]))


def fidelity_curve(
    model: Callable[..., Any],
    inputs: Any,
    scores: Any,
    *,
    task: TaskName,
    fractions: Sequence[float] = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1),
    **setting: Unpack[Setting],
) -> FidelityCurve:
    """:func:`fidelity` at each of several fractions."""
    Task(task).required("fidelity_curve")
    budgets = [Budget(float(fraction)) for fraction in sorted(fractions)]
    check_positive("the number of fractions", len(budgets))

    def drops(trial: Trial) -> Tensor:
        return trial.drops(torch.stack([trial.sides(budget) for budget in budgets], dim=1))

    plus, minus = measure(drops, model, inputs, scores, task, **setting)
    return FidelityCurve(plus.new_tensor([budget.fraction for budget in budgets]), plus, minus)


def robust_fidelity(
    model: Callable[..., Any],
    inputs: Any,
    scores: Any,
    *,
    task: TaskName,
    fraction: float = 0.1,
    k: int | None = None,
    plus_rate: float = 0.1,
    minus_rate: float = 0.1,
    n_samples: int = 50,
    seed: int = 0,
    **setting: Unpack[Setting],
) -> Fidelity:
    """Fidelity under random partial deletion, which stays nearer to the graphs the model knows.

    ``plus`` deletes each selected edge with probability ``plus_rate``, and ``minus`` each other
    edge with probability ``minus_rate`` (Zheng et al., Towards Robust Fidelity, 2024).
    """
    Task(task).required("robust_fidelity")
    check_positive("n_samples", n_samples)
    check_share("plus_rate", plus_rate)
    check_share("minus_rate", minus_rate)
    budget = Budget(fraction, k)

    def drops(trial: Trial) -> Tensor:
        draws = Noise(seed, trial.chunk.variables.place, trial.scores.dtype).uniform(
            range(n_samples)
        )
        chosen = torch.stack([draws < plus_rate, draws < minus_rate])
        return trial.drops(trial.sides(budget)[:, None] & chosen).mean(1)

    return Fidelity(*measure(drops, model, inputs, scores, task, **setting))


class NodeFidelity(NamedTuple):
    fidelity: Tensor
    sparsity: Tensor
    """The share of the example's nodes that the selection does not touch."""


def node_removal_fidelity(
    model: Callable[..., Any],
    inputs: Any,
    scores: Any,
    *,
    task: TaskName,
    k: int = 5,
    **setting: Unpack[Setting],
) -> NodeFidelity:
    """The TAGE paper's measure: delete every edge in reach that touches an end of the top ``k``.

    As in the paper, ``k`` counts directions, so a tied pair takes up two.
    """
    Task(task).required("node_removal_fidelity")
    check_positive("k", k)

    def removal(trial: Trial) -> Tensor:
        examples, ranking = trial.chunk.examples, trial.ranking
        order = (ranking.owner * len(ranking.rank) + ranking.rank).argsort()
        before = starts_of(examples.unit_sizes[order])
        before = before - before[torch.searchsorted(ranking.owner[order], ranking.owner[order])]
        selected = order[(before < k) & ranking.candidates[order]]
        ends = examples.graph.ends[:, examples.unit_edge]
        removed = ends[:, selected].unique()
        drop = trial.drops((torch.isin(ends, removed).any(0) & ranking.candidates)[None])[0]
        nodes, lost = (
            owners.bincount(minlength=examples.size).to(drop.dtype)
            for owners in (
                examples.node_owner[examples.node_source >= 0],
                examples.node_owner[removed],
            )
        )
        return torch.stack([drop, 1 - lost / nodes])

    return NodeFidelity(*measure(removal, model, inputs, scores, task, **setting))
