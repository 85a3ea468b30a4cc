"""Reads and builds ``DGLGraph``, batched or heterogeneous."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

import dgl
import torch
from dgl.dataloading import GraphCollator, GraphDataLoader
from dgl.nn import HeteroGraphConv
from torch import Tensor, nn

from captum_graph.backend import Backend, Getter, Shelf
from captum_graph.errors import InputError
from captum_graph.graph import SIDES, EdgeType, Field, Graph, Schema, Side
from captum_graph.masking import EdgeMasks
from captum_graph_dgl import layers, shelves
from captum_graph_dgl.interception import intercepted
from captum_graph_dgl.sharing import sharing
from captum_graph_dgl.structure import FollowedIndex, ends_of

_PLAIN = ("_N", "_E", "_N")
_GRAPH_NAMES = ("g", "graph", "bg", "graphs", "batched_graph")


class DGLBackend(Backend):
    graph_classes = (dgl.DGLGraph,)
    feature_names: ClassVar = dict.fromkeys(SIDES, ("feat", "x", "h", "attr"))
    has_own_kernels = True
    example_lambda = 'lambda g: model(g, g.ndata["feat"])'

    def describe(self, samples: Sequence[Any]) -> Schema:
        first = samples[0]
        if first.is_block:
            raise InputError(
                "pass the whole graph, not a block; a model that takes blocks runs as "
                '`lambda g: model([g] * layers, g.ndata["feat"])`'
            )
        node_types, edge_types = tuple(sorted(first.ntypes)), tuple(sorted(first.canonical_etypes))
        fields = tuple(
            Field(side, t, name)
            for side, types in zip(SIDES, (node_types, edge_types))
            for t, key in enumerate(types)
            for name in _frame(first, side, key)
        )
        others = tuple((None, name) for name in vars(first) if not name.startswith("_"))
        return Schema(
            node_types, edge_types, not first.is_homogeneous, fields, others, first.idtype
        )

    def attribute_names(self, native: Any) -> Hashable:
        frames = native._node_frames + native._edge_frames
        return tuple(vars(native)), *[tuple(frame._columns) for frame in frames]

    def read(self, native: Any, schema: Schema) -> Graph:
        if tuple(sorted(native.canonical_etypes)) != schema.edge_types:
            raise InputError(
                f"a graph has the relations {native.canonical_etypes}, unlike the first"
            )
        fields = {}
        for field in schema.fields:
            frame = _frame(native, field.side, schema.types(field.side)[field.type])
            try:
                fields[field] = frame[field.name]
            except KeyError:
                label = schema.label(field)
                raise InputError(f"a graph lacks the field {label} of the first one") from None
        # Asking a lone graph for its batch size would make it a table of counts.
        graphs, batch = 1 if native._batch_num_nodes is None else native.batch_size, None
        if graphs > 1:
            counts = (native.batch_num_nodes(key).long() for key in schema.node_types)
            batch = torch.cat([torch.repeat_interleave(count) for count in counts])
        relations = map(native.get_etype_id, schema.edge_types)
        return Graph(
            schema,
            tuple([_frame(native, "node", key).num_rows for key in schema.node_types]),
            tuple([_edge_index(native._graph, t) for t in relations]),
            fields,
            [(native, position) for position in range(graphs)],
            batch,
        )

    def shelf(self, items: Any, schema: Schema) -> Shelf | None:
        return shelves.shelf(items, schema)

    def only_batches(self, loader: Any) -> bool:
        collate = getattr(loader.collate_fn, "__func__", None)
        return type(loader) is GraphDataLoader and collate is GraphCollator.collate

    def build(self, graph: Graph, masks: EdgeMasks | None, links: Tensor | None) -> Any:
        schema, idtype = graph.schema, graph.schema.details
        edges = {
            key: tuple(index.to(idtype))
            for key, index in zip(schema.edge_types, graph.edge_indices)
        }
        if schema.edge_types == (_PLAIN,):  # The same graph, in half the time.
            native = dgl.graph(edges[_PLAIN], num_nodes=graph.num_nodes)
        else:
            native = dgl.heterograph(edges, dict(zip(schema.node_types, graph.node_counts)))
        for (side, t, name), value in graph.fields.items():
            _frame(native, side, schema.types(side)[t])[name] = value
        if graph.num_graphs > 1 or masks is not None:
            _set_batch(native, graph, masks)
        if schema.others:  # DGL has no way to batch attributes of the graph itself.
            origin = graph.origins[0][0]
            known = origin is not None and all(each is origin for each, _ in graph.origins)
            for _, name in schema.others:
                vars(native)[name] = vars(origin)[name] if known else object()
        return native

    def bind(self, schema: Schema, names: Sequence[str], required: int) -> dict[str, Getter]:
        sides = {field.name: field.side for field in reversed(schema.fields)}
        graph_name = next((name for name in names[:required] if name in _GRAPH_NAMES), names[0])
        getters: dict[str, Getter] = {
            name: partial(_data, sides[name], name) for name in names if name in sides
        }
        getters[graph_name] = _itself
        unbound = [name for name in names[:required] if name not in getters]
        node_fields = {field.name for field in schema.fields if field.side == "node"} - {dgl.NID}
        if unbound and len(node_fields) == 1 and not node_fields & getters.keys():
            getters[unbound[0]] = partial(_data, "node", node_fields.pop())
        return getters

    def from_arguments(
        self, x: Tensor, arguments: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Getter]]:
        name = next(name for name, value in arguments.items() if isinstance(value, dgl.DGLGraph))
        native = arguments[name].local_var()
        native.ndata["x"] = x
        return native, {"x": partial(_data, "node", "x"), name: _itself}

    def from_tensors(self, edge_index: Tensor, x: Tensor, edge_attr: Tensor | None = None) -> Any:
        native = dgl.graph(tuple(edge_index), num_nodes=len(x))
        native.ndata["feat"] = x
        if edge_attr is not None:
            native.edata["feat"] = edge_attr
        return native

    def from_typed_tensors(self, edges: Mapping[EdgeType, Tensor], x: Mapping[str, Tensor]) -> Any:
        counts = {key: len(rows) for key, rows in x.items()}
        native = dgl.heterograph({key: tuple(index) for key, index in edges.items()}, counts)
        for key, rows in x.items():
            _frame(native, "node", key)["feat"] = rows
        return native

    def is_message_passing(self, module: nn.Module) -> bool:
        bases = type(module).__mro__
        in_library = any(base.__module__.startswith("dgl.nn.pytorch.conv") for base in bases)
        return in_library or isinstance(module, HeteroGraphConv)

    def overrides(self, module: nn.Module) -> dict[str, Any]:
        return layers.overrides(module)

    def sharing(self) -> AbstractContextManager:
        return sharing()

    def masking(self, masks: EdgeMasks, modules: Sequence[nn.Module]) -> AbstractContextManager:
        return intercepted(masks)


def _set_batch(native: Any, graph: Graph, masks: EdgeMasks | None) -> None:
    schema = graph.schema

    def counts(owners: Sequence[Tensor]) -> list[Tensor]:
        return [each.bincount(minlength=graph.num_graphs).to(schema.details) for each in owners]

    with torch._C.DisableTorchFunction():  # DGL splits tensors by these, so masks must not see it.
        owners = graph.edge_graph.split(list(graph.edge_counts))
        nodes, edges = counts(graph.node_graph.split(list(graph.node_counts))), counts(owners)
        if masks is not None:
            ids = [masks.provenance.ids(index)[0] for index in graph.edge_indices]
            edges = list(map(masks.count, edges, owners, ids))
    native.set_batch_num_nodes(dict(zip(schema.node_types, nodes)))
    native.set_batch_num_edges(dict(zip(schema.edge_types, edges)))


def _edge_index(index: Any, relation: int) -> Tensor:
    """A model may read its own graph during a pass, and masks must follow those edges too."""
    followed = isinstance(index, FollowedIndex)
    ends = index.edges(relation, "eid")[:2] if followed else ends_of(index, relation)
    joined = torch.stack(ends)
    return joined if joined.dtype is torch.long else joined.long()


def _frame(native: Any, side: Side, key: Any) -> Any:
    """The table behind ``native.nodes[key].data``, which is several times quicker to reach."""
    if side == "node":
        return native._node_frames[native.get_ntype_id(key)]
    return native._edge_frames[native.get_etype_id(key)]


def _itself(native: Any) -> Any:
    return native


def _data(side: Side, name: str, native: Any) -> Any:
    return (native.ndata if side == "node" else native.edata)[name]
