"""The embeddings of all the nodes of a graph whose targets are explained on crops."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_graph._engine.job import Job
from captum_graph._engine.neighbourhoods import Context
from captum_graph._engine.variables import feature_fields
from captum_graph._learning.layers import Tap, any_link, stack_types, tapping
from captum_graph.graph import Graph, join

_MOST_FEATURES = 512
"""Wider input features are left out, since whitening them would cost too much."""


class Sources(NamedTuple):
    """What makes up an embedding."""

    taps: list[Tap]
    output: bool
    """Whether the model is an encoder, whose output is an embedding too."""
    features: bool
    """Whether the nodes' input features join it, around a target."""


class Embeddings(NamedTuple):
    table: Tensor
    context_width: int
    """How many leading columns make a target's context."""
    output_widths: dict[int, int]
    """Of an encoder's output, by node type."""


class _Kept(NamedTuple):
    output: Any
    sources: Sources
    features: list[Tensor]
    embeddings: Embeddings


def embeddings_of(job: Job, graph: Graph, sources: Sources) -> Embeddings:
    """From the second call on a graph, they are kept for as long as nothing changes."""
    subject, visit = job.subject, job.subject.visit
    kept, subject.embeddings = subject.embeddings, None
    # The visit vouches for the weights and the edges, and a crop has just agreed with its output.
    cropped = job.focus is not None and job.profile.context[job.focus.types] is not Context.WHOLE
    if not (cropped and visit and visit.repeated and visit.output is not None):
        return _computed(job, graph, sources)
    features = [graph.fields[field] for field in job.profile.read]
    if not (
        kept is not None
        and kept.output is visit.output
        and kept.sources == sources
        and all(map(torch.equal, features, kept.features))
    ):
        copies = [values.clone() for values in features]
        kept = _Kept(visit.output, sources, copies, _computed(job, graph, sources))
    subject.embeddings = kept
    return kept.embeddings


@torch.no_grad()
def _computed(job: Job, graph: Graph, sources: Sources) -> Embeddings:
    runner, tables, parts = job.runner, [], []
    if sources.output:
        output = job.whole_output(graph)
        parts = [(t, runner.node_table(output, graph, t)) for (t,) in job.focus_choices(graph)]
        tables.append(stack_types(graph, parts))
    if sources.taps:
        with tapping(runner, sources.taps, graph) as tapped:
            runner.on_copy(graph, any_link(job, graph))
        tables.append(stack_types(graph, [(tap.node_type, tapped[tap]) for tap in sources.taps]))
    if sources.features and (features := _features(job, graph)):
        tables.append(stack_types(graph, features).to(tables[0].dtype))
    widths = {node_type: rows.shape[1] for node_type, rows in parts}
    return Embeddings(join(tables, dim=1), tables[0].shape[1], widths)


def _features(job: Job, graph: Graph) -> list[tuple[int, Tensor]]:
    """What a node sends in the first layer is lost among its neighbours in any embedding."""
    found = []
    for node_type in range(len(graph.node_counts)):
        for field in feature_fields(job, "node", node_type):
            values = graph.fields[field]
            width = values.shape[1:].numel()
            if values.is_floating_point() and 0 < width <= _MOST_FEATURES:
                found.append((node_type, values.reshape(len(values), width)))
    return found
