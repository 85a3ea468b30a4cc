"""Lets a model split the batch that we build, by ``to_data_list()`` or ``batch[i]``."""

from __future__ import annotations

from collections import UserDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch

from captum_graph._ragged import pointers
from captum_graph.errors import UnsupportedModelError
from captum_graph.graph import Graph, Side
from captum_graph_pyg.stores import store_of


def make_separable(data: Any, graph: Graph, originals: Any) -> None:
    """Few models ask for PyG's tables of where each graph starts, so they are made on demand."""
    data._slice_dict = _Lazy(partial(_table, graph, originals, increments=False))
    data._inc_dict = _Lazy(partial(_table, graph, originals, increments=True))


def settle(data: Any) -> None:
    """Leave nothing of ours on a batch that the user gets, and may save."""
    for name in ("_slice_dict", "_inc_dict"):
        table = getattr(data, name)
        delattr(data, name)
        with suppress(UnsupportedModelError, AttributeError):  # The user's could not be split.
            setattr(data, name, dict(table))


class _Lazy(UserDict):
    def __init__(self, make: Callable[[], dict]) -> None:
        self._make = make

    @cached_property
    def data(self) -> dict:  # type: ignore[override]
        with torch._C.DisableTorchFunction():  # Masks would count the edges by their weights.
            return self._make()


def _table(graph: Graph, originals: Any, increments: bool) -> dict:
    """By attribute, each graph's first row, or else what was added to its values."""
    schema = graph.schema
    table: dict[Any, dict[str, Any]] = defaultdict(dict)
    for side, t, name in schema.fields:
        table[schema.types(side)[t]][name] = None if increments else _starts(graph, side, t)
    for t, (key, ends) in enumerate(zip(schema.edge_types, schema.end_types)):
        shifts = torch.stack([_starts(graph, "node", end)[:-1] for end in ends], dim=1)
        table[key]["edge_index"] = shifts[..., None] if increments else _starts(graph, "edge", t)
    for key, name in schema.others if originals is not None else ():
        value = store_of(originals, key)[name]
        if isinstance(originals, Batch):
            own = originals._inc_dict if increments else originals._slice_dict
            table[key][name] = (own if key is None else own[key])[name]
        elif isinstance(value, Tensor) and value.dim() > 0:
            rows = value.shape[originals.__cat_dim__(name, value, store_of(originals, key)) or 0]
            table[key][name] = None if increments else [0, rows]
    if not schema.heterogeneous:
        return {name: value for part in table.values() for name, value in part.items()}
    return table.pop(None, {}) | {key: table[key] for key in schema.details.stored_order}


def _starts(graph: Graph, side: Side, type: int) -> Tensor:
    owner = graph.of_type(side, type, graph.node_graph if side == "node" else graph.edge_graph)
    if (owner.diff() < 0).any():
        raise UnsupportedModelError(f"the model splits a batch whose {side}s are not in order")
    return pointers(owner, graph.num_graphs)
