"""Streams the neighbourhoods of targets, each shown to reproduce the whole graph's output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captum_graph._engine import checks, memory
from captum_graph._engine.adjacency import Reach
from captum_graph._engine.examples import Examples, consecutive
from captum_graph._engine.neighbourhoods import Context, Neighbourhoods
from captum_graph._engine.reach import on_whole_graph, reach_holds
from captum_graph._engine.visits import Visit, visit
from captum_graph.graph import Graph

if TYPE_CHECKING:
    from captum_graph._engine.job import Job

NOT_CROPPED = (
    "the model's output on a neighbourhood differs from that on the whole graph, so every target "
    "runs on the whole graph. The usual causes are global attention, normalisation over the graph, "
    "and a parameter per node; to regain the speed for the last, look it up by a node field"
)


Begin = Callable[[Examples], object]
"""Starts the work on a crop with a pass whose outputs it remembers, which saves the check's own."""


def crops(
    job: Job, graph: Graph, types: tuple[int, ...], focus: Tensor, begin: Begin | None = None
) -> Iterator[Examples]:
    """The targets in order. When a crop fails its check, it and the rest get more context."""
    profile, done, may_widen, index = job.profile, 0, True, None
    while done < focus.shape[1]:
        reach, context = job.reach(graph, types), profile.context[types]
        if index is None or index.reach != reach:
            whole = _Whole(job, graph, types, focus, visit(job, graph, reach))
            index = Neighbourhoods(graph, types, reach, whole.visit.adjacency)
        if context is Context.WHOLE and not job.subject.every_edge:
            checks.warn_once(profile, NOT_CROPPED)
        for part in _parts(job, index, focus, done, context):
            try:
                ran = context is not Context.WHOLE and _runs(job, part, begin)
            except torch.cuda.OutOfMemoryError:
                job.sizing.shrink(part)
                break
            if context is not Context.WHOLE and not (ran and whole.agrees(part, done)):
                profile.context[types] = Context(context + 1)
                if context + 1 == Context.WHOLE:  # So the measured reach was too short.
                    profile.reach[types] = Reach(None)
                break
            # Real edges in the context would make up for a reach that is too short.
            unproven = context >= Context.RIM and reach != Reach(None)
            if unproven and not reach_holds(job.runner, part, reach):
                if may_widen and reach.hops is not None:
                    profile.reach[types], may_widen = replace(reach, hops=reach.hops + 1), False
                    profile.context[types] = Context.STAND_INS if ran else context
                else:
                    profile.reach[types], profile.context[types] = Reach(None), Context.WHOLE
                break
            done += part.size
            yield part


def _parts(
    job: Job, index: Neighbourhoods, focus: Tensor, start: int, context: Context
) -> Iterator[Examples]:
    focus, device = focus[:, start:], focus.device
    costs = index.costs(focus, context)
    # A hub is found before the work starts, not when its turn comes.
    worst, rows = int(costs.argmax()), int(costs.max())
    if not memory.fits(memory.pass_bytes(job.profile, rows), device):
        rows = rows if context is Context.WHOLE else index.size(focus[:, worst, None])
        what = f"the neighbourhood of target number {start + worst}"
        memory.check_pass(job.profile, rows, device, what)
    several = context is not Context.WHOLE or index.graph.num_graphs == 1
    for chosen in consecutive(costs, job.sizing.budget, job.sizing.most if several else 1):
        yield from job.passes(index.crop(focus[:, chosen], context))


def _runs(job: Job, part: Examples, begin: Begin | None) -> bool:
    """Whether the model takes the crop, which then remembers its outputs."""
    if begin is not None:
        with suppress(Exception):  # If the crop is not to blame, the work meets it again.
            begin(part)
    try:
        job.runner.unchanged(part)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception:
        return False
    return True


@dataclass
class _Whole:
    """The targets on the whole graph."""

    job: Job
    graph: Graph
    types: tuple[int, ...]
    focus: Tensor
    visit: Visit

    @torch.no_grad()
    def agrees(self, part: Examples, start: int) -> bool:
        actual = self.job.runner.unchanged(part)

        def equals(expected: Tensor) -> bool:
            return self.job.runner.agree(actual, expected[start : start + part.size], expected)

        return equals(self._recalled) or equals(self._current)

    @cached_property
    def _targets(self) -> Examples:
        return on_whole_graph(self.graph, self.focus, self.types)

    @cached_property
    def _recalled(self) -> Tensor:
        """From the last call on the same tensors.

        It may be out of date, so it can confirm a crop, but neither refute nor replace one.
        """
        output = self.visit.output_on(self.graph)
        return self._current if output is None else self.job.runner.rows(output, self._targets)

    @cached_property
    def _current(self) -> Tensor:
        job = self.job
        if job.runner.level != "node":
            return job.runner.outputs(self._targets)
        output = job.whole_output(self.graph)
        self.visit.keep(self.graph, output)
        return job.runner.rows(output, self._targets)
