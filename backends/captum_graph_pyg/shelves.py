"""Reads lists and in-memory datasets of plain graphs attribute by attribute."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset
from torch_geometric.data import Data, InMemoryDataset

from captum_graph._ragged import expand_ranges
from captum_graph.backend import Shelf
from captum_graph.graph import Field, Schema
from captum_graph_pyg.stores import items_of

_READERS = ("__getitem__", "__iter__", "__len__", "get", "indices", "len")
_NODES = Field("node", 0, "x")


def shelf(items: Any, schema: Schema) -> Shelf | None:
    if _NODES not in schema.fields or schema.details.adjacencies[0].layout != torch.strided:
        return None
    if isinstance(items, list):
        return _of_list(items, schema)
    dataset = _stored(items)
    return None if dataset is None else _of_stored(dataset, schema)


def _of_list(graphs: list[Any], schema: Schema) -> Shelf | None:
    stores = [items_of(graph, None) for graph in graphs]
    if "batch" in stores[0]:
        return None
    edges = [store["edge_index"] for store in stores]
    columns = {field: [store[field.name] for store in stores] for field in schema.fields}
    if not all(_are_dense(values) for values in (edges, *columns.values())):
        return None
    rows = {field: [value.shape[0] for value in values] for field, values in columns.items()}
    counts = {"node": rows[_NODES], "edge": [index.shape[-1] for index in edges]}
    if any(own != counts[field.side] for field, own in rows.items()):
        return None

    def take(run: slice) -> tuple[Tensor, dict[Field, Tensor]]:
        fields = {field: torch.cat(values[run]) for field, values in columns.items()}
        return torch.cat(edges[run], dim=1), fields

    node_counts, edge_counts = torch.tensor(list(counts.values()), device="cpu")
    return Shelf(node_counts, edge_counts, take)


def _are_dense(values: list[Any]) -> bool:
    return all(type(v) is Tensor and v.layout is torch.strided and v.ndim > 0 for v in values)


def _stored(dataset: Any) -> Any:
    """The dataset, if its graphs are just slices of the tensors that it holds; else ``None``."""
    if type(dataset) is Subset:
        whole = _stored(dataset.dataset)
        return whole and whole[torch.as_tensor(dataset.indices, device="cpu")]
    plain = (
        isinstance(dataset, InMemoryDataset)
        and all(getattr(type(dataset), n) is getattr(InMemoryDataset, n) for n in _READERS)
        and dataset.transform is None
        and dataset.slices is not None
        and type(dataset._data) is Data
    )
    return dataset if plain else None


def _of_stored(dataset: Any, schema: Schema) -> Shelf | None:
    whole, chosen = dataset._data, torch.as_tensor(dataset.indices(), device="cpu")
    tables = {name: whole[name] for name in ("edge_index", *(f.name for f in schema.fields))}
    if "batch" in whole or not _are_dense(list(tables.values())) or _is_outdated(dataset, tables):
        return None
    starts = {name: dataset.slices[name].cpu()[:-1][chosen] for name in tables}
    rows = {name: dataset.slices[name].cpu().diff()[chosen] for name in tables}
    counts = {"node": rows["x"], "edge": rows["edge_index"]}
    if not all(torch.equal(rows[field.name], counts[field.side]) for field in schema.fields):
        return None

    def take(run: slice) -> tuple[Tensor, dict[Field, Tensor]]:
        def part(name: str, dim: int) -> Tensor:
            places = expand_ranges(starts[name][run], rows[name][run])[1]
            return tables[name].index_select(dim, places.to(tables[name].device))

        return part("edge_index", 1), {field: part(field.name, 0) for field in schema.fields}

    return Shelf(counts["node"], counts["edge"], take)


def _is_outdated(dataset: Any, tables: dict[str, Tensor]) -> bool:
    """The dataset hands out the graphs that it has cached, even if its tensors were replaced."""
    cached = [items_of(graph, None) for graph in dataset._data_list or () if graph is not None]
    bases = {name: table if table._base is None else table._base for name, table in tables.items()}
    return any(
        getattr(store.get(name), "_base", None) is not base
        for name, base in bases.items()
        for store in cached
    )
