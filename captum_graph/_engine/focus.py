"""Reads ``index=`` and ``links=``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.inputs import as_ids
from captum_graph.errors import InputError
from captum_graph.graph import Graph, Side


@dataclass(frozen=True)
class Focus:
    """The nodes or links to explain.

    Attributes:
        nodes: ``[1, T]`` or ``[2, T]`` flat node ids.
        types: The node type of each row.
        lone: Whether the user named one target, not a sequence of them.
    """

    nodes: Tensor
    types: tuple[int, ...]
    lone: bool = False


def read_focus(graph: Graph, index: Any, links: Any) -> Focus:
    if index is not None and links is not None:
        raise InputError("pass index= or links=, not both")
    name, given = ("index", index) if links is None else ("links", links)
    side: Side = "node" if links is None else "edge"
    known, node_types = list(graph.schema.types(side)), graph.schema.node_types
    kind = 0
    if isinstance(given, tuple) and len(given) == 2 and _is_type_name(given[0]):
        # The relation to predict need not be among those that pass messages.
        if (
            side == "edge"
            and isinstance(given[0], tuple)
            and given[0] not in known
            and set(given[0][::2]) <= set(node_types)
        ):
            known.append(given[0])
        matches = [t for t, full in enumerate(known) if given[0] in (full, _relation(full))]
        if len(matches) != 1:
            raise InputError(f"{name} must name one of the {side} types {known}, not {given[0]!r}")
        kind, given = matches[0], given[1]
    elif len(known) > 1:
        form = "(node_type, nodes)" if links is None else "(edge_type, pairs)"
        raise InputError(f"on a heterogeneous graph, pass {name}={form}, with a type from {known}")
    if isinstance(given, (tuple, list)) and given and all(isinstance(v, Tensor) for v in given):
        given = torch.stack(list(given))
    if getattr(given, "dtype", None) in (torch.bool, bool):
        raise InputError(f"{name} takes node numbers, not a mask: pass mask.nonzero().flatten()")
    ids = as_ids(given, name, graph.device)
    if links is None and ids.dim() > 1:
        raise InputError(f"index must be an int or a 1-D sequence, not shape {tuple(ids.shape)}")
    if links is not None and (ids.dim() not in (1, 2) or len(ids) != 2):
        raise InputError(f"links must have shape [2, T], not {list(ids.shape)}")
    types = (kind,) if links is None else tuple(map(node_types.index, known[kind][::2]))
    rows = ids.reshape(len(types), ids.numel() // len(types))
    for row, t in zip(rows, types):
        outside = row[(row < 0) | (row >= graph.node_counts[t])]
        if len(outside) > 0:
            raise InputError(
                f"{name} holds node {int(outside[0])}, but there are {graph.node_counts[t]} nodes"
            )
    offsets = rows.new_tensor([[graph.offsets("node")[t]] for t in types])
    return Focus(rows + offsets, types, lone=ids.dim() < len(types))


def _is_type_name(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, tuple) and isinstance(value[0], str))


def _relation(full: Any) -> Any:
    return full[1] if isinstance(full, tuple) else full
