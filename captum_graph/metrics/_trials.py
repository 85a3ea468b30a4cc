"""What the metrics share: ranking edges by their scores, and really deleting them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import torch
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.examples import Examples
from captum_graph._engine.job import open_job
from captum_graph._engine.request import Request, Subject
from captum_graph._engine.tasks import Goal, Targets, Task, TaskName, check_share
from captum_graph._ragged import descending_order, inverse, share_of, sort_keys, starts_of, sum_by
from captum_graph.errors import InputError


@dataclass(frozen=True)
class Budget:
    """How many edges to select: ``k``, or else a ``fraction`` of them, rounded up."""

    fraction: float
    k: int | None = None

    def __post_init__(self) -> None:
        check_share("fraction", self.fraction)
        if self.k is not None and (not isinstance(self.k, int) or self.k < 0):
            raise InputError(f"k must be an integer of at least 0, not {self.k!r}")

    def of(self, counts: Tensor) -> Tensor:
        if self.k is not None:
            return counts.clamp(max=self.k)
        return share_of(counts, self.fraction)


class Ranking:
    """The order of each example's candidates, from the best. Equal scores go by position."""

    def __init__(self, scores: Tensor, candidates: Tensor, owner: Tensor, size: int) -> None:
        if scores.isnan().any():
            raise InputError("scores hold NaN")
        self.candidates, self.owner = candidates, owner
        self.counts = sum_by(owner, candidates.long(), size)
        order = descending_order(scores)
        group = 2 * owner + ~candidates
        order = order.index_select(0, sort_keys(group.index_select(0, order), 2 * size)[1])
        self.rank = inverse(order) - starts_of(owner.bincount(minlength=size)).index_select(
            0, owner
        )

    def top(self, budget: Budget) -> Tensor:
        return self.rank < budget.of(self.counts).index_select(0, self.owner)


@dataclass
class Trial:
    """Some examples, one goal each, and a score per unit (an edge, or a tied pair)."""

    chunk: Chunk
    goal: Goal
    scores: Tensor

    @cached_property
    def ranking(self) -> Ranking:
        examples = self.chunk.examples
        return Ranking(self.scores, ~examples.unit_is_loop, examples.unit_owner, examples.size)

    def sides(self, budget: Budget) -> Tensor:
        """``[2, units]``: the selection, and all the other candidates."""
        selected = self.ranking.top(budget)
        return torch.stack([selected, self.ranking.candidates & ~selected])

    def drops(self, deleted: Tensor) -> Tensor:
        """The fall in the target's probability for each ``[..., units]`` deletion."""
        outputs = self.chunk.after_deleting(deleted.flatten(0, -2))
        before = self.goal(self.chunk.outputs)
        after = self.goal(outputs).unflatten(0, deleted.shape[:-1])
        if self.goal.is_regression:
            return (before - after).abs()
        return torch.sigmoid(before) - torch.sigmoid(after)


class Setting(TypedDict, total=False):
    """The arguments that metrics share with ``attribute``, and mean the same there."""

    target: Any
    index: Any
    links: Any
    probabilities: bool
    undirected: bool | None
    additional_forward_args: Any
    internal_batch_size: int | None
    show_progress: bool | None


def measure(
    metric: Callable[[Trial], Tensor],
    model: Callable[..., Any],
    inputs: Any,
    scores: Any,
    task: TaskName | None,
    *,
    target: Any = None,
    probabilities: bool = False,
    undirected: bool | None = None,
    **request: Any,
) -> Tensor:
    """Gather a metric's ``[values, ..., examples]``. "all" targets come after the values."""
    targets, parts, count = Targets(Task(task, probabilities), target), [], 0
    subject = Subject(model, undirected=undirected, task=targets.task)
    with open_job(subject, Request(inputs, **request), gradients=False) as job:
        if job is None or (job.focus is not None and job.focus.nodes.numel() == 0):
            raise InputError("there are no examples to measure")

        def try_out(examples: Examples) -> Tensor:
            chunk = Chunk(job, examples, targets=targets, start=count)
            goals = chunk.goals()
            given = [_of_target(scores, k, len(goals)) for k in range(len(goals)) if targets.all]
            trials = (
                Trial(chunk, g, chunk.read(s, "scores")) for g, s in zip(goals, given or [scores])
            )
            return torch.stack([metric(trial) for trial in trials], dim=1)

        for part in job.map(try_out):
            parts.append(part)
            count += part.shape[-1]
        targets.check_count(count)
        if not job.inputs.single and len(scores) != count:
            raise InputError(f"scores has {len(scores)} entries, but there are {count} graphs")
    result = torch.cat(parts, dim=-1)
    return result if targets.all else result[:, 0]


def _of_target(scores: Any, k: int, count: int) -> Any:
    if isinstance(scores, Mapping):
        return {key: _of_target(value, k, count) for key, value in scores.items()}
    if isinstance(scores, Sequence):
        return [_of_target(value, k, count) for value in scores]
    if scores.dim() < 2 or len(scores) != count:
        raise InputError(f'with target="all", scores need a leading dimension of {count}')
    return scores[k]
