"""Tells what each attribute of a PyG graph is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, HeteroData

from captum_graph.errors import InputError
from captum_graph.graph import Field, Schema, Side

ONE_NODE_TYPE = "node"
ONE_EDGE_TYPE = (ONE_NODE_TYPE, "to", ONE_NODE_TYPE)

OPTIONAL = ("edge_attr", "edge_weight")
"""Read as ``None`` when a graph lacks them, as PyG does."""

_STRUCTURE = ("edge_index", "adj_t", "adj")
_BOOKKEEPING = frozenset({"batch", "ptr", "num_nodes"})
SAMPLING = frozenset({"batch_size", "num_sampled_nodes", "num_sampled_edges"})
_NODE_NAMES = frozenset({"x", "pos", "z", "feat", "n_id"})


@dataclass(frozen=True)
class Adjacency:
    """Where, and in what form, an edge store keeps its edges."""

    name: str
    layout: torch.layout
    dtype: torch.dtype


@dataclass(frozen=True)
class Details:
    graph_class: type
    adjacencies: tuple[Adjacency, ...]
    stored_order: tuple[Any, ...]
    """The node and edge types, in the order in which the user's graph lists them."""
    sampling: tuple[tuple[Any, str, int], ...]
    """A neighbour sampler's counts: the store, the name, and the length of the list."""


def store_of(data: Any, key: Any) -> Any:
    if not isinstance(data, HeteroData):
        return data._store
    return data._global_store if key is None else data[key]


def items_of(data: Any, key: Any) -> dict[str, Any]:
    """A store's own dict, which is many times quicker to read."""
    if key is None or not isinstance(data, HeteroData):
        return store_of(data, key)._mapping
    # Asking the graph for a type that it lacks would add that type to it.
    stores = data._node_store_dict if isinstance(key, str) else data._edge_store_dict
    if key not in stores:
        raise InputError(f"a graph lacks {key!r}, which the first one has: add it, even if empty")
    return stores[key]._mapping


def count_nodes(data: Any, key: Any, items: dict[str, Any]) -> int:
    x = items.get("x")
    if x is None:
        return int(store_of(data, key).num_nodes or 0)
    if isinstance(x, Tensor) and x.layout is not torch.strided:
        raise InputError("x is a sparse tensor: pass x.to_dense()")
    return x.shape[0]


def describe(samples: Sequence[Any]) -> Schema:
    first = samples[0]
    heterogeneous = isinstance(first, HeteroData)
    if any(isinstance(sample, HeteroData) != heterogeneous for sample in samples):
        raise InputError("inputs mix Data with HeteroData")
    node_types, edge_types = [ONE_NODE_TYPE], [ONE_EDGE_TYPE]
    if heterogeneous:
        node_types = first.node_types
        edge_types = [t for t in first.edge_types if any(name in first[t] for name in _STRUCTURE)]
    stored_order = (*node_types, *edge_types)
    node_types, edge_types = sorted(node_types), sorted(edge_types)
    if not edge_types:
        raise InputError("the graph has no edge_index")
    adjacencies = tuple(_adjacency(items_of(first, edge_type)) for edge_type in edge_types)
    fields, others, sampling = [], [], []
    for key in (None, *stored_order) if heterogeneous else (None,):
        stores = [(sample, items_of(sample, key)) for sample in samples]
        for name, value in stores[0][1].items():
            if name in SAMPLING:
                sampling.append((key, name, len(value) if isinstance(value, list) else 0))
            elif name not in _BOOKKEEPING and name not in _STRUCTURE:
                side = _side(name, stores, key) if key or not heterogeneous else None
                if side is None:
                    others.append((key, name))
                else:
                    types: list[Any] = node_types if side == "node" else edge_types
                    fields.append(Field(side, types.index(key) if key else 0, name))
    fields += [
        Field("edge", t, adjacency.name)
        for t, adjacency in enumerate(adjacencies)
        if adjacency.layout != torch.strided
    ]
    graph_class = type(first).__mro__[2] if isinstance(first, Batch) else type(first)
    details = Details(graph_class, adjacencies, stored_order, tuple(sampling))
    return Schema(
        tuple(node_types), tuple(edge_types), heterogeneous, tuple(fields), tuple(others), details
    )


def _adjacency(store: Any) -> Adjacency:
    name = next((name for name in _STRUCTURE if name in store), None)
    if name is None:
        raise InputError("the graph has no edge_index; give one without edges shape [2, 0]")
    value = store[name]
    if not isinstance(value, Tensor) or (value.layout == torch.strided and name != "edge_index"):
        raise InputError(
            f"{name} must be a [2, E] edge_index or a torch.sparse tensor, not a dense matrix or a "
            "torch_sparse.SparseTensor. Convert with torch_geometric.utils.to_edge_index or "
            "dense_to_sparse"
        )
    return Adjacency(name, value.layout, value.dtype)


def edges_of(store: Any, adjacency: Adjacency) -> tuple[Tensor, Tensor | None]:
    """The ``[2, E]`` index in stored order, and a sparse matrix's values."""
    matrix = store.get(adjacency.name)
    if not isinstance(matrix, Tensor) or matrix.layout is not adjacency.layout:
        raise InputError(f"a graph lacks the {adjacency.name} that the first one has")
    if adjacency.layout is torch.strided:
        shape, dtype = matrix.shape, matrix.dtype
        if len(shape) != 2 or shape[0] != 2 or (dtype.is_floating_point and shape[1]):
            raise InputError(
                f"edge_index must be integers of shape [2, E], not {matrix.dtype} of shape "
                f"{list(matrix.shape)}"
            )
        # An EdgeIndex would take PyG's fused path, and carries a size that crops outgrow.
        index = matrix.as_tensor() if isinstance(matrix, EdgeIndex) else matrix
        return index if dtype is torch.long else index.long(), None
    if matrix.layout == torch.sparse_coo:
        (row, column), values = matrix._indices(), matrix._values()
    elif matrix.layout == torch.sparse_csr:
        row, column = torch.repeat_interleave(matrix.crow_indices().diff()), matrix.col_indices()
        values = matrix.values()
    else:
        row, column = matrix.row_indices(), torch.repeat_interleave(matrix.ccol_indices().diff())
        values = matrix.values()
    # PyG's layers read a sparse matrix as transposed: a row per destination.
    return torch.stack([column, row]).long(), values


def _side(name: str, stores: list[tuple[Any, Any]], key: Any) -> Side | None:
    """A role comes from the name, or from a length that fits only one role in every sample."""
    fits: set[Side] = {"node", "edge"}
    if key is not None:
        fits = {"node"} if isinstance(key, str) else {"edge"}
    per_graph = True
    for sample, items in stores:
        value = items.get(name)
        if not isinstance(value, Tensor) or value.dim() == 0 or value.layout != torch.strided:
            return None
        rows = value.shape[0]
        if "node" in fits and rows != count_nodes(sample, key, items):
            fits.remove("node")
        if "edge" in fits and rows != edges_of(items, _adjacency(items))[0].shape[1]:
            fits.remove("edge")
        per_graph &= rows == (sample.num_graphs if isinstance(sample, Batch) else 1)
    if "index" in name or name == "face" or name.startswith("edge_label"):
        return None  # Node numbers, which only PyG knows how to batch.
    if name in _NODE_NAMES or name.startswith("node_"):
        return "node" if "node" in fits else None
    if name in ("edge_attr", "edge_weight", "edge_type") and not isinstance(key, str):
        return "edge"
    if "edge" in name or name == "e_id":
        return "edge" if "edge" in fits else None
    return fits.pop() if len(fits) == 1 and not per_graph else None
