"""Streams the neighbourhoods of targets, each shown to reproduce the whole graph's output."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from captum_graph._engine import checks, memory
from captum_graph._engine.examples import Examples, consecutive
from captum_graph._engine.neighbourhoods import Context, Neighbourhoods
from captum_graph._engine.reach import on_whole_graph
from captum_graph.graph import Graph

if TYPE_CHECKING:
    from captum_graph._engine.job import Job

NOT_CROPPED = (
    "the model's output on a neighbourhood differs from that on the whole graph, so every target "
    "runs on the whole graph. The usual causes are global attention, normalisation over the graph, "
    "and a parameter per node; to regain the speed for the last, look it up by a node field"
)


def crops(job: Job, graph: Graph, types: tuple[int, ...], focus: Tensor) -> Iterator[Examples]:
    """The targets in order. When a crop fails its check, it and the rest get more context."""
    index = Neighbourhoods(graph, types, job.reach(graph, types), job.subject.undirected)
    profile, done, expected = job.profile, 0, None
    while done < focus.shape[1]:
        context = profile.context[types]
        if context is Context.WHOLE and not job.subject.every_edge:
            checks.warn_once(profile, NOT_CROPPED)
        if context is not Context.WHOLE and expected is None:
            expected = _whole_outputs(job, on_whole_graph(graph, focus, types))
        for part in _parts(job, index, focus, done, context):
            try:
                right = context is Context.WHOLE or _reproduces(job, part, expected, done)
            except torch.cuda.OutOfMemoryError:
                job.sizing.shrink(part)
                break
            if not right:
                profile.context[types] = Context(context + 1)
                if context + 1 == Context.WHOLE:  # So the measured reach was too short.
                    index.reach = profile.reach[types] = replace(index.reach, hops=None)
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


@torch.no_grad()
def _whole_outputs(job: Job, whole: Examples) -> Tensor:
    if job.runner.level == "node":
        return job.runner.rows(job.whole_output(whole.graph), whole)
    return job.runner.outputs(whole)


@torch.no_grad()
def _reproduces(job: Job, part: Examples, expected: Any, start: int) -> bool:
    try:
        actual = job.runner.outputs(part)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception:
        return False
    part.remember(actual)
    return job.runner.agree(actual, expected[start : start + part.size], expected)
