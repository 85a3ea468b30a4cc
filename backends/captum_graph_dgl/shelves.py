"""Reads a list of plain graphs field by field."""

from __future__ import annotations

from typing import Any

import torch
from dgl.heterograph_index import HeteroGraphIndex, disjoint_union
from torch import Tensor

from captum_graph._ragged import starts_of
from captum_graph.backend import Shelf
from captum_graph.graph import Field, Schema
from captum_graph_dgl.structure import ends_of


def shelf(graphs: Any, schema: Schema) -> Shelf | None:
    if not isinstance(graphs, list) or not all(_is_plain(graph, schema) for graph in graphs):
        return None
    frames = {
        "node": [graph._node_frames[0] for graph in graphs],
        "edge": [graph._edge_frames[0] for graph in graphs],
    }
    counts = torch.tensor([[f.num_rows for f in each] for each in frames.values()], device="cpu")

    def take(run: slice) -> tuple[Tensor, dict[Field, Tensor]]:
        fields = {
            f: torch.cat([each[f.name] for each in frames[f.side][run]]) for f in schema.fields
        }
        indices = [graph._graph for graph in graphs[run]]
        ends = torch.stack(ends_of(disjoint_union(indices[0].metagraph, indices), 0))
        nodes, edges = counts[:, run].to(ends.device)
        return ends - starts_of(nodes).repeat_interleave(edges), fields

    return Shelf(counts[0], counts[1], take)


def _is_plain(graph: Any, schema: Schema) -> bool:
    return (
        type(graph._graph) is HeteroGraphIndex
        and tuple(graph.canonical_etypes) == schema.edge_types
        and (graph._batch_num_nodes is None or graph.batch_size == 1)
    )
