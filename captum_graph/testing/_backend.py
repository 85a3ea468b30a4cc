"""Checks a backend against the protocol."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from hypothesis import strategies as st

from captum_graph._masked_model import MaskedModel
from captum_graph.attr import IntegratedGradients, Occlusion
from captum_graph.backend import Backend, backend_called, backend_for, register_backend
from captum_graph.graph import Graph, union
from captum_graph.testing._candidate import Candidate
from captum_graph.testing._checks import require, same
from captum_graph.testing._runner import check_attribution
from captum_graph.testing.models import AGGREGATIONS, ProbeModel
from captum_graph.testing.sketch import Sketch
from captum_graph.testing.strategies import sketches


def check_backend(backend: Backend | str, *, max_examples: int = 10) -> None:
    """Check a backend, which is registered if it is not yet.

    It must read what it makes, read back what it builds, and let masks equal deletion. Then two
    explainers must pass :func:`check_attribution` on it.

    Raises:
        AssertionError: Naming the property that fails, and the smallest graph on which it does.
    """
    backend = backend_called(backend)
    if backend_for(Sketch(1, []).on(backend)) is None:
        register_backend(backend)
    candidate = Candidate(Occlusion, [backend], max_examples)
    several = st.lists(sketches(), min_size=1, max_size=3)
    checks: dict[Callable, st.SearchStrategy] = {
        _reads: sketches(),
        _builds: several,
        _masks_delete: sketches(),
    }
    for check, strategy in checks.items():
        candidate.for_all(strategy, partial(check, backend))
    for factory in (IntegratedGradients, Occlusion):
        check_attribution(factory, backends=[backend], max_examples=max_examples)


def _read(backend: Backend, sketch: Sketch) -> Graph:
    native = sketch.on(backend)
    return backend.read(native, backend.describe([native]))


def _reads(backend: Backend, sketch: Sketch) -> None:
    graph = _read(backend, sketch)
    require(graph.num_nodes == sketch.nodes, f"read() counts {graph.num_nodes} nodes")
    same(graph.ends, sketch.edge_index, "read() gives other edges, or another order")
    same(list(graph.fields.values()), [sketch.x], "read() gives other fields than the features")
    names = [field.name for field in graph.fields]
    require(names[0] in backend.feature_names["node"], f"feature_names lacks {names[0]!r}")


def _builds(backend: Backend, several: list[Sketch]) -> None:
    graph = union([_read(backend, sketch) for sketch in several])
    graph = graph.keep_edges(torch.arange(graph.num_edges) % 3 != 2)
    again = backend.read(backend.build(graph, None, None), graph.schema)
    require(again.num_graphs == len(several), f"build() then read() has {again.num_graphs} graphs")
    for name in ("ends", "node_graph", "fields"):
        same(getattr(again, name), getattr(graph, name), f"build() then read() changes {name}")


def _masks_delete(backend: Backend, sketch: Sketch) -> None:
    model, graph = ProbeModel(backend, "graph", AGGREGATIONS), _read(backend, sketch)
    kept = torch.arange(graph.num_edges) % 2 == 1
    masked = MaskedModel(model, sketch.on(backend))(kept[None].double())
    same(masked, model.on_neutral(graph.keep_edges(kept)), "a mask of 0 on the even edges")
