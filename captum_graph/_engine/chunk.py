"""What a method works on: some examples, as a function of one flat vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine import checks
from captum_graph._engine.examples import Examples
from captum_graph._engine.job import Job
from captum_graph._engine.results import read_rows
from captum_graph._engine.survey import agree
from captum_graph._engine.tasks import Goal, Targets
from captum_graph._engine.variables import Variables, Wrt
from captum_graph._ragged import sum_by
from captum_graph._replay import record
from captum_graph.errors import CaptumGraphWarning, InputError, UnsupportedModelError

Model = Callable[[Tensor], Tensor]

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
        self._models: dict[tuple[int, bool, bool], Model] = {}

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
            known = self.examples.known_outputs
            return self.job.runner.outputs(self.examples) if known is None else known

    def goals(self, outputs: Tensor | None = None) -> list[Goal]:
        """One goal, or one per class for ``target="all"``. Pass the outputs if they are at hand."""
        assert self._targets is not None
        outputs = self.outputs if outputs is None else outputs.detach()
        if self.job.runner.level == "rows":
            self._targets.check_count(len(outputs))
        return self._targets.goals(outputs, self.start)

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
        replay = calls >= _CALLS_WORTH_RECORDING and self.job.profile.replayable is not False
        key = (copies, replay, sanitise)
        if key not in self._models:
            job, variables = self.job, self.variables
            if "edges" in variables.wrt:
                checks.check_masks(job.runner, job.profile, self.examples, job.subject.masking)
            if copies > 1:
                variables = Variables(job, self.examples.repeat(copies), variables.wrt)
            model = partial(variables.outputs, sanitise=sanitise)
            self._models[key] = self._replayed(model, variables.inputs) if replay else model
        return self._models[key]

    def _replayed(self, model: Model, point: Tensor) -> Model:
        profile = self.job.profile
        if len(point) == 0:
            return model
        with torch.enable_grad():
            tape = record(model, point)
        if tape is None:
            profile.replayable = profile.replayable or False
            return model
        if profile.replayable is None:
            other = point * checks.chance(len(point), 0, point.device).to(point.dtype)
            with torch.no_grad():
                profile.replayable = agree(tape(other), model(other))
        return tape if profile.replayable else model

    @torch.no_grad()
    def without(self, deleted: Tensor) -> Tensor:
        """The outputs when the marked units of edges are really deleted."""
        return self.job.runner.outputs(
            self.examples.without(self.examples.on_edges(deleted, False))
        )

    def in_batches(self, count: int) -> Iterator[tuple[slice, Model]]:
        """Cover ``count`` points with as few passes as suit the cache.

        Yields which points come next, and a function from ``[points, variables]`` to
        ``[points, examples, columns]``.
        """
        copies = self.job.copies(self.examples, count)
        for first in range(0, count, copies):
            size = min(copies, count - first)
            model = self.model(count // copies if size == copies else 1, size)

            def batched(points: Tensor, model: Model = model) -> Tensor:
                outputs = model(self.variables.tile(points))
                return outputs.view(len(points), -1, outputs.shape[-1])

            yield slice(first, first + size), batched

    def gradient(self, values: Tensor, point: Tensor, keep_graph: bool = False) -> Tensor:
        """The gradient of each example's value with respect to its own variables."""
        gradient = None
        if values.requires_grad:
            (gradient,) = torch.autograd.grad(
                values.sum(), point, retain_graph=keep_graph, allow_unused=True
            )
        if gradient is None and point.numel() > 0:
            self._explain_missing_gradient()
        return torch.zeros_like(point) if gradient is None else gradient

    def _explain_missing_gradient(self) -> None:
        with torch.no_grad():
            changed = not agree(self.model(sanitise=True)(self.inputs * 0), self.outputs)
        if changed:
            raise UnsupportedModelError(
                "no gradient flows from the model's output to what is attributed. Look for "
                ".detach(), .numpy() or inference_mode() inside the model, or use a method that "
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
