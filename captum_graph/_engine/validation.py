"""Refuses broken graphs, and names the fault."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from captum_graph.errors import InputError
from captum_graph.graph import Field, Graph, union
from captum_graph.masking.primitives import is_finite


def validated_union(graphs: Sequence[Graph], read: Collection[Field], position: int = 0) -> Graph:
    """Join graphs, and refuse them if they are broken. ``read`` are the fields that matter."""
    try:
        joined = union(graphs)
    except RuntimeError as error:
        raise InputError(
            _misfit(graphs, position) or f"the graphs cannot be joined: {error}"
        ) from error
    schema = joined.schema
    for t, (index, ends) in enumerate(zip(joined.edge_indices, schema.end_types)):
        if len(graphs) == 1 and in_range(index, min(joined.node_counts[end] for end in ends)):
            continue
        # An edge past the end of its own graph would land in the next one.
        edge_counts = index.new_tensor([graph.edge_counts[t] for graph in graphs])
        node_counts = index.new_tensor([[g.node_counts[end] for g in graphs] for end in ends])
        item = torch.repeat_interleave(edge_counts)
        local = index - (node_counts.cumsum(1) - node_counts).gather(1, item.expand(2, -1))
        limits = node_counts.gather(1, item.expand(2, -1))
        if not in_range(local, limits):
            row, edge = ((local < 0) | (local >= limits)).nonzero()[0].tolist()
            culprit = int(item[edge])
            number = position + sum(graph.num_graphs for graph in graphs[:culprit])
            raise InputError(
                f"edge_index of graph {number} refers to node {int(local[row, edge])}, "
                f"but there are only {int(node_counts[row, culprit])} nodes"
            )
    if any(graph.batch is not None for graph in graphs):
        source, target = joined.node_graph[joined.ends]
        if (source != target).any():
            raise InputError("edge_index joins nodes of different graphs in the batch")
    check_finite(joined, read, position)
    return joined


def _misfit(graphs: Sequence[Graph], position: int) -> str | None:
    """What keeps a graph from joining the first."""
    first = graphs[0]
    for number, graph in zip(accumulate((g.num_graphs for g in graphs), initial=position), graphs):
        if graph.device != first.device:
            return (
                f"graph {number} is on device {graph.device}, but the others are on {first.device}"
            )
        for field, values in graph.fields.items():
            own, usual = (
                f"shape {list(each.shape[1:])} on device {each.device}"
                for each in (values, first.fields[field])
            )
            if own != usual:
                return (
                    f"the rows of {first.schema.label(field)} have {own} in graph {number}, but "
                    f"{usual} in graph {position}: make them alike, or remove the attribute"
                )
    return None


def check_finite(joined: Graph, read: Collection[Field], position: int) -> None:
    for field in read:
        values = joined.fields[field]
        if values.is_floating_point() and not is_finite(values):
            flat = joined.offsets(field.side)[field.type] + int(
                (~values.isfinite()).nonzero()[0, 0]
            )
            owner = joined.node_graph if field.side == "node" else joined.edge_graph
            raise InputError(
                f"{joined.schema.label(field)} of graph {position + int(owner[flat])} "
                "holds NaN or infinity"
            )


def in_range(index: Tensor, limits: Tensor | int) -> bool:
    if index.numel() == 0:
        return True
    least, most = index.aminmax()
    return int(least) >= 0 and (
        int(most) < limits if isinstance(limits, int) else int((limits - index).min()) > 0
    )
