"""What a method works on: some examples, as a function of one flat vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine import checks
from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.examples import Examples
from captum_graph._engine.job import Job
from captum_graph._engine.leaks import check_leaks
from captum_graph._engine.replays import Model, checked_replay
from captum_graph._engine.results import read_rows
from captum_graph._engine.tasks import Goal, Targets, Task
from captum_graph._engine.variables import Variables, Wrt
from captum_graph._ragged import sum_by
from captum_graph._replay import Tape
from captum_graph.errors import CaptumGraphWarning, InputError, UnsupportedModelError
from captum_graph.masking.primitives import is_finite

_CALLS_WORTH_RECORDING = 5


class Chunk:
    """Independent examples that share each pass through the model.

    A *point* is a vector with a value for every variable: the mask of an edge or a node, or a
    feature. Each example's outputs depend on its own variables alone, so the gradient of a sum
    over examples is every example's own gradient.

    Attributes:
        start: The number of the first example among all those of the call.
    """

    def __init__(
        self,
        job: Job,
        examples: Examples,
        wrt: Sequence[Wrt] = ("edges",),
        targets: Targets | None = None,
        start: int = 0,
    ) -> None:
        self.job, self.examples, self.start = job, examples, start
        self.variables = Variables(job, examples, wrt)
        self.size = examples.size
        self._targets = targets
        self._copies = {1: self.variables}
        self._tapes: dict[tuple[int, bool], Model | None] = {}
        self._masks_checked = self._gradients_checked = False

    @cached_property
    def inputs(self) -> Tensor:
        """The point that is explained."""
        return self.variables.inputs

    @cached_property
    def outputs(self) -> Tensor:
        """``[examples, columns]``: the model's own outputs."""
        with torch.no_grad():
            if self.inputs is not self.variables.inputs:
                return self.model(sanitise=True)(self.inputs)
            return self.job.runner.unchanged(self.examples)

    @cached_property
    def differentiable(self) -> tuple[Tensor, Tensor]:
        """A copy of ``inputs``, and the outputs as a differentiable function of it."""
        point = self.inputs.clone().requires_grad_()
        self.examples.remember(outputs := self.model()(point))
        return point, outputs

    @cached_property
    def dimmed_outputs(self) -> Tensor:
        """``[2, examples, columns]``: the outputs with every variable at 0, and at half."""
        with torch.no_grad():
            model = self.model(sanitise=True)
            return torch.stack([model(self.inputs * level) for level in (0.0, 0.5)])

    @property
    def task(self) -> Task:
        assert self._targets is not None
        return self._targets.task

    def goals(self, outputs: Tensor | None = None) -> list[Goal]:
        """One goal, or one per class for ``target="all"``. Pass the outputs if they are at hand."""
        assert self._targets is not None
        outputs = self.outputs if outputs is None else outputs.detach()
        if self.job.runner.level == "rows":
            self._targets.check_count(len(outputs))
        return self._targets.goals(outputs, self.start)

    @property
    def owner(self) -> Tensor:
        """The example of each variable."""
        return self.variables.owner

    def total(self, values: Tensor) -> Tensor:
        """Add up ``[..., variables]`` by example."""
        return sum_by(self.variables.owner, values, self.size)

    def read(self, given: Any, name: str) -> Tensor:
        """A point, from a number or something shaped like the result."""
        wrt = self.variables.wrt
        parts = given if isinstance(given, tuple) else (given,) * len(wrt)
        if len(parts) != len(wrt):
            raise InputError(f"{name} is a tuple of {len(parts)}, but wrt names {len(wrt)}")
        by_kind = {kind: 0.0 if part is None else part for kind, part in zip(wrt, parts)}
        if self.job.subject.every_edge:  # Rows of a MaskedModel's masks.
            rows = torch.as_tensor(by_kind["edges"]).detach().to(self.inputs)
            if rows.dim() == 2 and len(rows) > 1:
                rows = rows[self.start : self.start + self.size]
            return rows.expand(self.size, self.job.sample.num_edges).flatten()
        return self.variables.from_rows(
            [
                read_rows(by_kind[piece.wrt], name, self.variables, piece, self.start)
                for piece in self.variables.pieces
            ]
        )

    def model(self, calls: int = 1, copies: int = 1, sanitise: bool = False) -> Model:
        """The function from a point to outputs, made fast if it will be called often.

        With several ``copies``, the point is one for ``examples.repeat(copies)``. Points with
        masks of exactly 0 need ``sanitise``.
        """
        job, plain = self.job, self.plain_model(copies, sanitise, repeated=calls * copies > 1)
        if calls < _CALLS_WORTH_RECORDING or job.profile.replayable is False:
            return plain
        if (copies, sanitise) not in self._tapes:
            point = self.variables.tile(self.inputs.expand(copies, -1))
            expected = self.outputs.repeat(copies, 1)
            self._tapes[copies, sanitise] = checked_replay(job, plain, point, expected)
        return self._tapes[copies, sanitise] or plain

    def plain_model(self, copies: int = 1, sanitise: bool = False, repeated: bool = True) -> Model:
        """As ``model``, but never a replay. One that will be ``repeated`` can be recorded."""
        job, in_torch = self.job, False
        if "edges" not in self.variables.wrt:
            in_torch = repeated and checks.check_kernels(job.runner, job.profile, self.examples)
        elif job.routes.refusal is not None:
            raise job.routes.refusal
        elif not self._masks_checked:
            checks.check_masks(job.runner, job.profile, self.examples, job.subject.masking)
            self._masks_checked = True
        return partial(self._repeated(copies).outputs, sanitise=sanitise, in_torch=in_torch)

    def masks_follow(self) -> bool:
        """Whether ``model`` can be had, for a caller that can do without it."""
        passed = self.job.profile.passed
        if "masks fail" not in passed:
            try:
                self.model()
            except UnsupportedModelError:
                passed.add("masks fail")
        return "masks fail" not in passed

    def weighted_model(self) -> Model:
        """As ``model``, but every sum over edges is a weighted one, even if all weights are 1."""
        self.model()
        examples = self.examples
        if examples.multiplicity is None:
            examples = replace(examples, multiplicity=torch.ones_like(examples.edge_place))
        return Variables(self.job, examples, self.variables.wrt).outputs

    def deleting_model(self, calls: int = 1, copies: int = 1) -> Model:
        """As ``model``, for a point or rows of them, whose masks are 0 or 1.

        It works where masks cannot follow.
        """
        variables, job = self._repeated(copies), self.job
        exact: Model = partial(_really_deleted, variables)
        if variables.wrt != ("edges",) or job.subject.masking == "message":
            exact = self.plain_model(copies, sanitise="edges" in variables.wrt, repeated=False)
        tape = None
        if calls >= _CALLS_WORTH_RECORDING and job.profile.replays_delete and self.masks_follow():
            tape = self.model(calls, copies)

        @torch.no_grad()
        def outputs(points: Tensor) -> Tensor:
            # Replaying a mask that was shown to equal deletion is several times faster.
            if isinstance(tape, Tape) and is_finite(masked := _for_each(tape, points)):
                return masked
            try:
                return _for_each(exact, points)
            except UnsupportedModelError:  # Some models fail once no edge is left.
                if not self.masks_follow():
                    raise
            return _for_each(self.plain_model(copies, sanitise=True), points.to(self.inputs.dtype))

        return outputs

    def _repeated(self, copies: int) -> Variables:
        if copies not in self._copies:
            self._copies[copies] = Variables(
                self.job, self.examples.repeat(copies), self.variables.wrt
            )
        return self._copies[copies]

    def switches(
        self, baseline: Tensor, count: int, present: Callable[[slice], Tensor], rounds: int = 1
    ) -> Iterator[Tensor]:
        """The outputs at ``count`` points, where each variable is the input's or the baseline's.

        They come in batches. ``rounds`` is how often the caller will ask for as many.
        """
        ends = torch.cat([self.inputs, baseline])
        deleting = self.variables.wrt != ("edges",) or bool(((ends == 0) | (ends == 1)).all())
        make = self.deleting_model if deleting else partial(self.model, sanitise=True)
        for some, model in self._in_batches(make, count, rounds):
            with torch.no_grad():
                outputs = model(torch.where(present(some), self.inputs, baseline))
            yield outputs

    def after_deleting(self, deleted: Tensor) -> Tensor:
        """``[rows, examples, columns]``: the outputs without each row's units, really deleted."""
        if len(deleted) < _CALLS_WORTH_RECORDING:  # Too few to repay checking a union of copies.
            return self.deleting_model()(~deleted)
        batches = self._in_batches(
            lambda _, copies: self.deleting_model(1, copies), len(deleted), 1, recorded=False
        )
        return torch.cat([model(~deleted[some]) for some, model in batches])

    def in_batches(self, count: int) -> Iterator[tuple[slice, Model]]:
        """Cover ``count`` points with as few passes as suit the cache.

        Yields which points come next, and a function from ``[points, variables]`` to
        ``[points, examples, columns]``.
        """
        return self._in_batches(self.model, count, 1)

    def _in_batches(
        self, make: Callable[[int, int], Model], count: int, rounds: int, recorded: bool = True
    ) -> Iterator[tuple[slice, Model]]:
        job, examples = self.job, self.examples
        total, budget = rounds * count * examples.cost, None
        if recorded and job.profile.replayable is not False and job.sizing.repays_recording(total):
            budget = job.sizing.budget_of_recording(total)
        copies = job.copies(examples, count, budget)
        model = make(rounds * -(-count // copies), copies)

        def batched(points: Tensor) -> Tensor:
            # The last batch is filled up, so that one recording serves them all.
            filler = points[:1].detach().expand(copies - len(points), -1)
            outputs = model(
                self.variables.tile(torch.cat([points, filler]) if len(filler) else points)
            )
            return outputs.view(copies, -1, outputs.shape[-1])[: len(points)]

        for first in range(0, count, copies):
            yield slice(first, min(first + copies, count)), batched

    def by_size(self, level_from: int | None = None) -> Iterator[tuple[Chunk, Tensor, list[Goal]]]:
        """Parts with examples of like size, for work that grows with the size.

        Yields each part, which of this chunk's variables it holds, and its goals. If the passes
        stop growing at ``level_from`` variables, larger examples may differ more.
        """
        goals, owner = self.goals(), self.variables.owner
        counts = owner.bincount(minlength=self.size)
        classes = (2 * counts.double().log2()).ceil()
        if level_from is not None:
            coarse = -((counts.double() / level_from).log2() / 4).ceil()
            classes = torch.where(counts > level_from, coarse, classes)
        for size_class in classes[counts > 0].unique():
            members = classes == size_class
            if members.all():
                yield self, members[owner], goals
                continue
            chosen = members.nonzero().squeeze(1)
            part = Chunk(self.job, self.examples.select(chosen), self.variables.wrt)
            part.inputs, part.outputs = self.inputs[members[owner]], self.outputs[chosen]
            yield part, members[owner], [Goal(goal.task, goal.target[chosen]) for goal in goals]

    def values(self, goals: Sequence[Goal], outputs: Tensor) -> Tensor:
        """``[goals, ..., examples]``: each goal, summed over each example's rows of outputs."""
        return torch.stack([goal(outputs) for goal in goals]).unflatten(-1, (self.size, -1)).sum(-1)

    def gradient(self, values: Tensor, point: Tensor, keep_graph: bool = False) -> Tensor:
        """The gradient of each example's value with respect to its own variables."""
        found = self.gradients(values, [point], keep_graph)[0]
        self.check_gradients()
        return found

    def check_gradients(self) -> None:
        """Raise if they would miss a part of the model."""
        profile = self.job.profile
        if not profile.gaps.leaks or self._gradients_checked or len(self.inputs) == 0:
            return
        check = f"gradients of {self.variables.wrt}"
        if check not in profile.passed and check_leaks(self.job.runner, self.model(), self.inputs):
            profile.passed.add(check)
        self._gradients_checked = True

    def gradients(
        self, values: Tensor, points: Sequence[Tensor], keep_graph: bool = False
    ) -> list[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(points)
        if values.requires_grad:
            found = torch.autograd.grad(values.sum(), points, None, keep_graph, allow_unused=True)
        if all(each is None for each in found) and any(point.numel() for point in points):
            self._explain_missing_gradient()
        return [torch.zeros_like(p) if each is None else each for p, each in zip(points, found)]

    def _explain_missing_gradient(self) -> None:
        with torch.no_grad():
            changed = not self.job.runner.agree(
                self.model(sanitise=True)(self.inputs * 0), self.outputs
            )
        if changed:
            raise UnsupportedModelError(
                "no gradient flows from the model's output to what is attributed. Look for "
                ".numpy(), .item() or .tolist() inside the model, or use a method that "
                "needs none (Occlusion, ShapleyValues)"
            )
        source, target = self.examples.graph.ends
        if "edges" not in self.variables.wrt or (source != target).any():
            checks.warn_once(
                self.job.profile,
                "the model's output does not depend on what is attributed, so all scores are 0. "
                "If it should, check that the model reads the graph that it is given",
                CaptumGraphWarning,
            )


def _really_deleted(variables: Variables, point: Tensor) -> Tensor:
    examples = variables.examples.without(variables.examples.on_edges(point == 0, False))
    try:
        with checked_indices(point.device):
            return variables.job.runner.outputs(examples)
    except torch.cuda.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise checks.deletion_error(error) from error


def _for_each(model: Model, points: Tensor) -> Tensor:
    return model(points) if points.dim() == 1 else torch.stack([model(point) for point in points])
