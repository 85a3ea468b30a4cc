"""Keeps what a call worked out about a graph, for later calls on other targets in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from captum_graph._engine.adjacency import Adjacency, Reach
from captum_graph._engine.survey import Profile
from captum_graph.graph import Graph

if TYPE_CHECKING:
    from captum_graph._engine.job import Job

_LATEST: WeakKeyDictionary[Profile, Visit] = WeakKeyDictionary()
"""One visit at most, for metrics and new explainers. It ends with its model."""

_MOST_SHARED = 2**22
"""Nodes and edges. No user can free ``_LATEST``, so it takes nothing larger, and no GPU memory."""


@dataclass(eq=False)
class Visit:
    """One model, on one set of edges.

    Attributes:
        features: Tells whether the fields are still the tensors that the output came from.
        output: On the whole graph. A write can go unseen, so it may be out of date.
    """

    adjacency: Adjacency
    stamp: Any
    features: Any = None
    output: Any = None
    repeated: bool = False

    def output_on(self, graph: Graph) -> Any:
        features = _features(graph)
        return self.output if features is not None and features == self.features else None

    def keep(self, graph: Graph, output: Any) -> None:
        self.features, self.output = _features(graph), output


def visit(job: Job, graph: Graph, reach: Reach) -> Visit:
    """The last visit, if it was of the same model to the same edges; else a new one."""
    subject, profile = job.subject, job.profile
    for last in (subject.visit, _LATEST.get(profile)):
        same_model = last is not None and last.stamp is profile.stamp
        if last and same_model and last.adjacency.serves(graph, reach, subject.undirected):
            subject.visit, last.repeated = last, True
            return last
    subject.visit = None  # Frees its memory first.
    new = Visit(Adjacency(graph, reach, subject.undirected), profile.stamp)
    if job.focus is not None:
        subject.visit = new
        if graph.device.type == "cpu" and graph.num_nodes + graph.num_edges <= _MOST_SHARED:
            _LATEST.clear()
            _LATEST[profile] = new
    return new


def _features(graph: Graph) -> list[Any] | None:
    fields = graph.fields.values()
    if any(values.is_inference() for values in fields):  # They count no writes.
        return None
    return [(values.data_ptr(), values._version, values.shape) for values in fields]
