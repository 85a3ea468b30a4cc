"""Reads and builds PyG's ``Data``, ``HeteroData`` and ``Batch``."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader.dataloader import Collater, DataLoader
from torch_geometric.nn import HeteroConv, MessagePassing

from captum_graph._ragged import pointers
from captum_graph.backend import Backend, Getter, Shelf
from captum_graph.errors import InputError
from captum_graph.graph import EdgeType, Field, Graph, Schema, join
from captum_graph.masking import EdgeMasks
from captum_graph_pyg import layers, shelves, stores
from captum_graph_pyg.sharing import sharing
from captum_graph_pyg.slices import make_separable, settle
from captum_graph_pyg.stores import OPTIONAL, Adjacency, Details, items_of, store_of


class PyGBackend(Backend):
    graph_classes = (Data, HeteroData)
    feature_names: ClassVar = {"node": ("x",), "edge": ("edge_attr", "edge_weight")}
    example_lambda = "lambda g: model(g.x, g.edge_index, g.batch)"

    def describe(self, samples: Sequence[Any]) -> Schema:
        return stores.describe(samples)

    def attribute_names(self, native: Any) -> Hashable:
        if not isinstance(native, HeteroData):
            return tuple(items_of(native, None))
        return tuple([(vars(store).get("_key"), *store._mapping) for store in native.stores])

    def read(self, native: Any, schema: Schema) -> Graph:
        details: Details = schema.details
        nodes, edges, indices, weights, node_counts = [], [], [], [], []
        for key in schema.node_types:
            nodes.append(items_of(native, key))
            node_counts.append(stores.count_nodes(native, key, nodes[-1]))
        for edge_type, adjacency in zip(schema.edge_types, details.adjacencies):
            edges.append(items_of(native, edge_type))
            index, values = stores.edges_of(edges[-1], adjacency)
            indices.append(index)
            weights.append(values)
        fields = {}
        for field in schema.fields:
            side, t, name = field
            if side == "node":
                value, count = nodes[t].get(name), node_counts[t]
            else:
                value = weights[t] if name == details.adjacencies[t].name else edges[t].get(name)
                count = indices[t].shape[1]
            if value is None or not (shape := value.shape) or shape[0] != count:
                found = "is missing" if value is None else f"has shape {list(value.shape)}"
                raise InputError(f"{schema.label(field)} {found} on a graph with {count} {side}s")
            fields[field] = value
        origins, batch = [(native, 0)], None
        # A sampler's batch is one graph, even when it tells its seed nodes apart.
        if "batch" in nodes[0] and not details.sampling and all("batch" in each for each in nodes):
            batch = join([items["batch"] for items in nodes]).long()
            graphs = native.num_graphs if isinstance(native, Batch) else int(batch.max()) + 1
            origins = [(native, position) for position in range(graphs)]
        return Graph(schema, tuple(node_counts), tuple(indices), fields, origins, batch)

    def shelf(self, items: Any, schema: Schema) -> Shelf | None:
        return shelves.shelf(items, schema)

    def only_batches(self, loader: Any) -> bool:
        plain = type(loader) is DataLoader and type(loader.collate_fn) is Collater
        return plain and not (loader.follow_batch or loader.exclude_keys)

    def build(self, graph: Graph, masks: EdgeMasks | None, links: Tensor | None) -> Any:
        schema = graph.schema
        details: Details = schema.details
        # Batch has a batch_size of its own, which would hide a sampler's.
        kind = details.graph_class
        data = kind() if details.sampling else copy(_empty_batch(kind))
        data._num_graphs = graph.num_graphs
        for key in details.stored_order:
            store_of(data, key)
        for t, (key, count) in enumerate(zip(schema.node_types, graph.node_counts)):
            batch = graph.of_type("node", t, graph.node_graph).clone()
            if graph.num_graphs == 1:
                ptr = batch.new_tensor([0, count])
            else:
                ptr = pointers(batch, graph.num_graphs)
            items_of(data, key).update(num_nodes=count, batch=batch, ptr=ptr)
        self._with_fields(data, graph)
        for key, name, hops in details.sampling:
            # Every node counts as a seed, so the model trims and slices nothing away.
            store = store_of(data, key)
            count = store.num_edges if name.endswith("edges") else store.num_nodes
            store[name] = [count] + [0] * (hops - 1) if hops else count
        source = _originals(graph) if schema.others else None
        for key, name in schema.others:
            value = object() if source is None else store_of(source, key)[name]
            store_of(data, key)[name] = value.clone() if isinstance(value, Tensor) else value
        make_separable(data, graph, source)
        if links is not None:
            for key in (None, *schema.edge_types):
                store_of(data, key).edge_label_index = links
        return data

    def bind(self, schema: Schema, names: Sequence[str], required: int) -> dict[str, Getter]:
        details: Details = schema.details
        offered = {field.name for field in schema.fields} | {"batch", "ptr"}
        offered |= {adjacency.name for adjacency in details.adjacencies}
        shared = {name for key, name in schema.others if key is None}
        offered |= {name for key, name in schema.others if key is not None}
        sampling = {name for _, name, _ in details.sampling}
        getters: dict[str, Getter] = {}
        for position, name in enumerate(names):
            field = name.removesuffix("_dict") if schema.heterogeneous else name
            if field in ("edge_index", "adj_t", "adj") and field not in offered:
                field = details.adjacencies[0].name if field != "adj" else field
            if position == 0 and (field not in offered or name == "batch" or len(names) == 1):
                getters[name] = _itself
            elif field in offered:
                getters[name] = partial(_collect if schema.heterogeneous else _attribute, field)
            elif (
                name in shared
                or name == "num_graphs"
                or (position < required and name in (*sampling, "batch_size", "num_nodes"))
            ):
                getters[name] = partial(_attribute, name)
            elif position < required and name in OPTIONAL:
                getters[name] = _nothing
        return getters

    def from_arguments(
        self, x: Tensor, arguments: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Getter]]:
        data = Data(x=x)
        getters: dict[str, Getter] = {"x": partial(_attribute, "x")}
        for name, value in arguments.items():
            if not isinstance(value, Tensor):
                continue
            is_index = value.dim() == 2 and len(value) == 2 and not value.is_floating_point()
            if "edge_index" not in data and (is_index or value.layout != torch.strided):
                data.edge_index, getters[name] = value, partial(_attribute, "edge_index")
            elif name in ("batch", "edge_type", "pos", *OPTIONAL):
                data[name], getters[name] = value, partial(_attribute, name)
        if "edge_index" not in data:
            raise InputError(
                "inputs is a tensor, so additional_forward_args must hold its edge_index or graph"
            )
        return data, getters

    def from_tensors(self, edge_index: Tensor, x: Tensor, edge_attr: Tensor | None = None) -> Any:
        return Data(x=x, edge_index=edge_index, edge_attr=edge_attr)

    def from_typed_tensors(self, edges: Mapping[EdgeType, Tensor], x: Mapping[str, Tensor]) -> Any:
        data = HeteroData()
        data.set_value_dict("x", dict(x))
        return data.set_value_dict("edge_index", dict(edges))

    def export(self, graph: Graph) -> Any:
        native, schema = graph.origins[0][0], graph.schema
        if isinstance(native, Batch):
            settle(data := super().export(graph))
        else:
            data = self._with_fields(copy(native), graph)
        for key, adjacency in zip(schema.edge_types, schema.details.adjacencies):
            if adjacency.dtype == torch.int32:
                items_of(data, key)[adjacency.name] = items_of(data, key)[adjacency.name].int()
        return data

    def _with_fields(self, data: Any, graph: Graph) -> Any:
        schema = graph.schema
        details: Details = schema.details
        for (side, t, name), value in graph.fields.items():
            items_of(data, schema.types(side)[t])[name] = value
        for t, (key, adjacency) in enumerate(zip(schema.edge_types, details.adjacencies)):
            items_of(data, key)[adjacency.name] = _adjacency(graph, t, adjacency)
        return data

    def is_message_passing(self, module: nn.Module) -> bool:
        return isinstance(module, (MessagePassing, HeteroConv))

    def selection(
        self, module: nn.Module, args: tuple, output: Any
    ) -> tuple[Tensor, Tensor] | None:
        return layers.selection(module, args, output)

    def overrides(self, module: nn.Module) -> dict[str, Any]:
        return layers.overrides(module)

    def sharing(self) -> AbstractContextManager:
        return sharing()

    def masking(self, masks: EdgeMasks, modules: Sequence[nn.Module]) -> AbstractContextManager:
        return layers.masking(masks, modules)


def _itself(data: Any) -> Any:
    return data


def _nothing(data: Any) -> None:
    return None


def _attribute(name: str, data: Any) -> Any:
    return getattr(data, name)


def _collect(name: str, data: Any) -> Any:
    return data.collect(name)


@cache
def _empty_batch(graph_class: type) -> Any:
    """To copy, since PyG makes a new metaclass for each new batch."""
    return Batch(_base_cls=graph_class)


def _adjacency(graph: Graph, t: int, adjacency: Adjacency) -> Tensor:
    index = graph.edge_indices[t]
    if adjacency.layout == torch.strided:
        return index  # Never int32, by which torch 2.13 gets a scatter's gradient wrong.
    source, target = graph.schema.end_types[t]
    values = graph.fields[Field("edge", t, adjacency.name)]
    shape = (graph.node_counts[target], graph.node_counts[source], *values.shape[1:])
    matrix = torch.sparse_coo_tensor(
        index.flip(0), values, shape, device=values.device, check_invariants=False
    ).coalesce()
    return (
        matrix
        if adjacency.layout == torch.sparse_coo
        else matrix.to_sparse(layout=adjacency.layout)
    )


def _originals(graph: Graph) -> Any:
    """The user's graphs, batched by PyG, for the attributes that only it can batch."""
    if (first := graph.origins[0][0]) is None:
        return None
    whole = [(id(first), n) for n in range(first.num_graphs if isinstance(first, Batch) else 1)]
    suits = isinstance(first, Batch) or not graph.schema.collated
    if suits and [(id(native), position) for native, position in graph.origins] == whole:
        return first
    return Batch.from_data_list(
        [
            native.get_example(position) if isinstance(native, Batch) else native
            for native, position in graph.origins
        ]
    )
