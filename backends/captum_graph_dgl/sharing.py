"""Lets the layers of one pass share a graph's degrees."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from dgl import DGLGraph
from torch import Tensor

from captum_graph.backend import wrapping
from captum_graph_dgl.structure import FollowedIndex


def _all_degrees(
    end: int, known: dict, original: Callable, graph: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """DGL lists all the nodes and checks that each exists, which outweighs a small layer."""
    if args or kwargs:
        return original(graph, *args, **kwargs)
    index, relation = graph._graph, graph.get_etype_id(None)
    if isinstance(index, FollowedIndex):
        return index.degrees(relation, end, graph.idtype).clone()
    if (key := (id(index), end)) not in known:  # A graph that changes gets a new index.
        known[key] = original(graph), index
    return known[key][0].clone()


_SHARED: dict[tuple[Any, str], Callable] = {
    (DGLGraph, "out_degrees"): partial(_all_degrees, 0),
    (DGLGraph, "in_degrees"): partial(_all_degrees, 1),
}


def sharing() -> AbstractContextManager:
    return wrapping(_SHARED, {})
