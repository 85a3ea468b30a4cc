"""Hypothesis strategies. Graphs shrink towards few edges between the first nodes."""

from __future__ import annotations

from typing import Any, Literal

from hypothesis import strategies as st

from captum_graph.backend import Backend, backend_called
from captum_graph.testing.models import AGGREGATIONS, ProbeModel
from captum_graph.testing.sketch import Sketch, batch_of


@st.composite
def sketches(
    draw: st.DrawFn,
    *,
    max_nodes: int = 8,
    directed: bool | None = None,
    loops: bool = True,
    parallel: bool = True,
    heterogeneous: bool = False,
) -> Sketch:
    """Graphs on no backend, from those without edges up.

    Args:
        directed: ``False`` gives every edge its reverse. The default draws both kinds.
        loops: Whether self-loops may occur, and ``parallel`` whether repeated edges may.
    """
    directed = not draw(st.booleans()) if directed is None else directed
    node = st.integers(0, max_nodes - 1)
    # Long lists first, since a property seldom fails on a graph with hardly any edges.
    least = draw(st.sampled_from([0, max_nodes, max_nodes // 2]))
    pairs = draw(st.lists(st.tuples(node, node), min_size=least, max_size=2 * max_nodes))
    edges = [(a, b) for a, b in pairs if loops or a != b]
    edges += [] if directed else [(b, a) for a, b in edges if a != b]
    nodes = max([1 + heterogeneous, *(max(edge) + 1 for edge in edges)])
    nodes = max(nodes, min(nodes + draw(st.integers(0, 1)), max_nodes))
    edges = edges if parallel else list(dict.fromkeys(edges))
    return Sketch(nodes, edges, draw(st.integers(0, 99)), heterogeneous)


def graphs(backend: str | Backend = "pyg", **options: Any) -> st.SearchStrategy:
    """Graphs of one library. The options are those of :func:`sketches`.

    Example:
        >>> from hypothesis import given
        >>> @given(graphs("pyg", loops=False))
        ... def test_no_loops(graph):
        ...     assert not graph.has_self_loops()
        >>> test_no_loops()
    """
    return sketches(**options).map(lambda sketch: sketch.on(backend))


def batches(
    backend: str | Backend = "pyg", max_graphs: int = 4, **options: Any
) -> st.SearchStrategy:
    """Batches of :func:`graphs`."""
    several = st.lists(graphs(backend, **options), min_size=1, max_size=max_graphs)
    return several.map(lambda each: batch_of(each, backend_called(backend)))


def probe_models(
    backend: str | Backend = "pyg",
    level: Literal["graph", "node"] = "graph",
    *,
    heterogeneous: bool = False,
    max_layers: int = 3,
) -> st.SearchStrategy[ProbeModel]:
    """Models for :func:`graphs`, which shrink towards one summing layer."""
    return st.builds(
        ProbeModel,
        st.just(backend),
        st.just(level),
        st.lists(st.sampled_from(AGGREGATIONS), min_size=1, max_size=max_layers),
        heterogeneous=st.just(heterogeneous),
        seed=st.integers(0, 99),
    )
