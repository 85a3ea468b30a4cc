"""DGL's message-passing kernels on a followed graph, in torch operations that masks can weight."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from dgl.base import ALL, is_all
from torch import Tensor

from captum_graph.graph import join
from captum_graph_dgl.structure import FollowedIndex

_BINARY: dict[str, Callable[[Any, Any], Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "dot": lambda left, right: (left * right).sum(-1, keepdim=True),
    "copy_lhs": lambda left, right: left,
    "copy_rhs": lambda left, right: right,
}
REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}


def _on_edges(index: FollowedIndex, relation: int, values: Tensor | None, where: str) -> Any:
    if values is None or where == "e":
        return values
    return values.index_select(0, index.ends(relation)["uv".index(where)])


def sddmm(
    index: FollowedIndex,
    op: str,
    left: Tensor | None,
    right: Tensor | None,
    lhs_target: str = "u",
    rhs_target: str = "v",
) -> Tensor:
    return _BINARY[op](
        _on_edges(index, 0, left, lhs_target), _on_edges(index, 0, right, rhs_target)
    )


def _aggregate(
    index: FollowedIndex, op: str, reduce: str, inputs: dict[int, tuple[Any, Any]]
) -> Tensor:
    """Reduce the messages of some relations, which end at one node type."""
    masks = index.masks
    parts = [_BINARY[op](_on_edges(index, r, u, "u"), e) for r, (u, e) in inputs.items()]
    messages = join(parts)
    targets = join([index.ends(relation)[1] for relation in inputs])
    ids = join([index.ids[relation] for relation in inputs])
    size = index.end_counts(next(iter(inputs)))[1]
    if op == "copy_rhs":  # Perhaps a degree or part of a softmax, which the masks tell apart.
        return masks.reduce(messages, targets, ids, size, REDUCTIONS[reduce])
    with masks.library_layer():
        messages = masks.scale_messages(messages, ids)
        return masks.reduce(messages, targets, ids, size, REDUCTIONS[reduce])


def spmm(index: FollowedIndex, op: str, reduce: str, nodes: Any, edges: Any) -> Tensor:
    return _aggregate(index, op, reduce, {0: (nodes, edges)})


def _by_destination(index: FollowedIndex, relations: Sequence[int]) -> dict[int, list[int]]:
    grouped: dict[int, list[int]] = {}
    for relation in relations:
        grouped.setdefault(index.metagraph.find_edge(relation)[1], []).append(relation)
    return grouped


def spmm_by_type(index: FollowedIndex, op: str, reduce: str, node_types: int, *data: Any) -> tuple:
    inputs = {
        relation: (data[index.metagraph.find_edge(relation)[0]], data[node_types + relation])
        for relation in range(index.number_of_etypes())
    }
    needed = {"copy_lhs": (0,), "copy_rhs": (1,)}.get(op, (0, 1))
    usable = [r for r, pair in inputs.items() if all(pair[side] is not None for side in needed)]
    results = {
        node_type: _aggregate(index, op, reduce, {r: inputs[r] for r in relations})
        for node_type, relations in _by_destination(index, usable).items()
    }
    return tuple(results.get(node_type) for node_type in range(index.number_of_ntypes()))


def softmax(index: FollowedIndex, logits: Tensor, eids: Any = ALL, norm_by: str = "dst") -> Tensor:
    end = int(norm_by == "dst")
    nodes, ids = index.ends(0)[end], index.ids[0]
    if not is_all(eids):
        nodes, ids = nodes[eids.long()], ids[eids.long()]
    return index.masks.softmax(logits, nodes, ids, index.end_counts(0)[end])


def softmax_by_type(index: FollowedIndex, eids: Any, norm_by: str, *logits: Tensor) -> tuple:
    index = index if norm_by == "dst" else index.reverse()
    scores: dict[int, Tensor] = {}
    for node_type, relations in _by_destination(index, range(len(logits))).items():
        joined = index.masks.softmax(
            torch.cat([logits[r] for r in relations]),
            torch.cat([index.ends(r)[1] for r in relations]),
            torch.cat([index.ids[r] for r in relations]),
            index.num_nodes(node_type),
        )
        scores |= zip(relations, joined.split([len(logits[r]) for r in relations]))
    return tuple(scores[relation] for relation in range(len(logits)))


def read_out_edges(
    graph: Any, feat: str, weight: str | None = None, *, op: str = "sum", etype: Any = None
) -> Tensor:
    data = graph.edges[etype].data
    values = data[feat] if weight is None else data[feat] * data[weight]
    return graph._graph.masks.reduce(values, *_by_graph(graph, etype), REDUCTIONS[op])


def softmax_by_graph(graph: Any, feat: str, *, etype: Any = None) -> Tensor:
    return graph._graph.masks.softmax(graph.edges[etype].data[feat], *_by_graph(graph, etype))


def _by_graph(graph: Any, etype: Any) -> tuple[Tensor, Tensor, int]:
    """Each edge's graph and id, and the number of graphs."""
    owner = torch.repeat_interleave(graph.batch_num_edges(etype).long())
    return owner, graph._graph.ids[graph.get_etype_id(etype)], graph.batch_size
