"""What the metrics share: ranking edges by their scores, and really deleting them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.job import Request, Subject, open_job
from captum_graph._engine.tasks import Goal, Targets, Task
from captum_graph._ragged import rank_within
from captum_graph.errors import InputError


@dataclass(frozen=True)
class Budget:
    """How many edges to select: ``k``, or else a ``fraction`` of them, rounded up."""

    fraction: float
    k: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.fraction <= 1:
            raise InputError(f"fraction must lie between 0 and 1, not {self.fraction!r}")
        if self.k is not None and (not isinstance(self.k, int) or self.k < 0):
            raise InputError(f"k must be an integer of at least 0, not {self.k!r}")

    def of(self, counts: Tensor) -> Tensor:
        if self.k is not None:
            return counts.clamp(max=self.k)
        # In floating point, 0.1 * 30 lies just above 3.
        return (counts.double() * self.fraction - 1e-9).ceil().long()


class Trial:
    """Some examples, one goal each, and a score per unit (an edge, or a tied pair)."""

    def __init__(self, chunk: Chunk, goal: Goal, scores: Tensor) -> None:
        if scores.isnan().any():
            raise InputError("scores hold NaN")
        self.chunk, self.goal, self.scores = chunk, goal, scores
        self.candidates = ~chunk.examples.unit_is_loop

    @cached_property
    def counts(self) -> Tensor:
        return self.chunk.total(self.candidates.long())

    @cached_property
    def rank(self) -> Tensor:
        """Each candidate's position in its example, from the best; loops come last."""
        order = self.scores.argsort(descending=True, stable=True)
        order = order[(~self.candidates[order]).argsort(stable=True)]
        ranks = rank_within(self.chunk.variables.owner[order], self.chunk.size)
        return torch.empty_like(ranks).index_copy_(0, order, ranks)

    def top(self, budget: Budget) -> Tensor:
        return self.rank < budget.of(self.counts)[self.chunk.variables.owner]

    def drop(self, deleted: Tensor) -> Tensor:
        """The fall in the target's probability when these units are deleted."""
        before, after = self.goal(self.chunk.outputs), self.goal(self.chunk.without(deleted))
        if self.goal.is_regression:
            return (before - after).abs()
        return torch.sigmoid(before) - torch.sigmoid(after)


def measure(
    metric: Callable[[Trial], Tensor],
    values: int,
    model: Callable[..., Any],
    request: Request,
    scores: Any,
    task: Task,
    target: Any,
    undirected: bool | None,
) -> Tensor:
    """Gather a metric's ``[values, examples]``; with ``target="all"``, ``[values, K, examples]``."""
    targets, parts, count = Targets(task, target), [], 0
    with open_job(Subject(model, undirected=undirected), request, gradients=False) as job:
        for examples in job.examples() if job else ():
            assert job is not None
            chunk = Chunk(job, examples, targets=targets, start=count)
            goals = chunk.goals()
            given = (
                [_of_target(scores, k, len(goals)) for k in range(len(goals))]
                if targets.all
                else [scores]
            )
            trials = (Trial(chunk, g, chunk.read(s, "scores")) for g, s in zip(goals, given))
            parts.append(torch.stack([metric(trial) for trial in trials], dim=1))
            count += examples.size
        targets.check_count(count)
        if job and not job.inputs.single and len(scores) != count:
            raise InputError(f"scores has {len(scores)} entries, but there are {count} graphs")
    result = torch.cat(parts, dim=2) if parts else torch.zeros(values, 1, 0)
    return result if targets.all else result[:, 0]


def _of_target(scores: Any, k: int, count: int) -> Any:
    if isinstance(scores, Mapping):
        return {key: _of_target(value, k, count) for key, value in scores.items()}
    if isinstance(scores, Sequence):
        return [_of_target(value, k, count) for value in scores]
    if scores.dim() < 2 or len(scores) != count:
        raise InputError(f'with target="all", scores need a leading dimension of {count}')
    return scores[k]
