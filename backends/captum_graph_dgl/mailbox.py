"""Reduce functions written by the user, which see each node's messages as a dense mailbox.

A function that only maps and reduces messages runs once, on all the edges. Any other runs for each
degree, as in DGL. Edges of weight 0 are then left out, so a 0/1 mask is exact for any function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from dgl.udf import NodeBatch
from torch import Tensor

from captum_graph.graph import join
from captum_graph.masking import EdgeMasks
from captum_graph.masking.primitives import along
from captum_graph_dgl.neighbours import EdgeByEdge, Weighting

Frame = Mapping[str, Tensor]
Reduce = Callable[[Tensor, Frame], Frame]
"""The user's function, of some nodes and their mail."""


def reduce_mailboxes(
    graph: Any, function: Callable, messages: Frame, *, orig_nid: Any = None
) -> dict[str, Tensor]:
    index = graph._graph
    masks, ids, targets = index.masks, index.ids[0], index.ends(0)[1]
    frame = graph._node_frames[graph.get_ntype_id_from_dst(graph.dsttypes[0])]
    size, calls, found = index.end_counts(0)[1], len(masks.calls), None

    def reduce(nodes: Tensor, mail: Frame) -> Frame:
        numbers = nodes.to(graph.idtype) if orig_nid is None else orig_nid[nodes]
        batch = NodeBatch(graph, numbers, graph.dsttypes[0], frame.subframe(nodes), msgs=mail)
        with masks.library_layer():
            return function(batch)

    sent = {k: masks.scale_messages(m, ids) if _is_vector(m) else m for k, m in messages.items()}
    if len(ids) > 0:
        with suppress(Exception):  # If the fault is the function's own, it raises again.
            found = _at_once(masks, reduce, sent, ids, targets)
    receivers, reduced = found or _by_degree(masks, reduce, sent, ids, targets)
    weights = masks.weights_of(ids)
    arrived = weights.new_zeros(size).index_add(0, targets, weights)
    rows = torch.zeros(size, dtype=torch.long, device=ids.device)
    rows[receivers] = torch.arange(len(receivers), device=ids.device)
    # As in DGL, a node without mail gets zeros. They too have a gradient, of 0.
    results = {
        name: torch.where(
            along(arrived > 0, 0, values.dim()),
            values.index_select(0, rows),
            along(0 * arrived, 0, values.dim()).to(values.dtype),
        )
        for name, values in reduced.items()
    }
    del masks.calls[calls:]  # They vary with the masks, but always delete exactly.
    return results


def _is_vector(values: Tensor) -> bool:
    """Beside messages, a mailbox may hold attention logits, one number per edge."""
    return values.is_floating_point() and values.dim() > 1 and values.shape[-1] > 1


def _at_once(
    masks: EdgeMasks, reduce: Reduce, sent: Frame, ids: Tensor, targets: Tensor
) -> tuple[Tensor, Frame] | None:
    receivers, owner = targets.unique(return_inverse=True)
    mail = {name: values.reshape(len(ids), 1, *values.shape[1:]) for name, values in sent.items()}
    with EdgeByEdge(masks, ids, mail, owner, len(receivers)) as mode:
        reduced = reduce(receivers, mail)
    per_node = (len(v) == len(receivers) and id(v) not in mode.per_edge for v in reduced.values())
    return (receivers, reduced) if mode.followed and all(per_node) else None


def _by_degree(
    masks: EdgeMasks, reduce: Reduce, sent: Frame, ids: Tensor, targets: Tensor
) -> tuple[Tensor, Frame]:
    weights = masks.weights_of(ids)
    soft = weights.requires_grad or bool(((weights != 0) & (weights != 1)).any())
    if len(kept := masks.present(weights)) == 0:
        # A made-up message still tells the names and shapes of the results.
        kept = ids = targets = ids.new_zeros(1)
        sent = {name: values.new_ones(1, *values.shape[1:]) for name, values in sent.items()}
    targets = targets[kept]
    degrees = targets.bincount()
    kept = kept[(degrees[targets] * len(degrees) + targets).argsort(stable=True)]
    receivers = degrees.argsort(stable=True)[int((degrees == 0).sum()) :]
    distinct, counts = (each.tolist() for each in degrees[receivers].unique(return_counts=True))
    shapes = list(zip(counts, distinct))

    def in_buckets(values: Tensor) -> list[Tensor]:
        """Gathered once, since each gather's gradient is as large as all the messages."""
        parts = values[kept].split(list(map(math.prod, shapes)))
        return [part.unflatten(0, shape).clone() for part, shape in zip(parts, shapes)]

    buckets = []
    for nodes, own, *parts in zip(receivers.split(counts), *map(in_buckets, [ids, *sent.values()])):
        mail = dict(zip(sent, parts))
        with Weighting(masks, own, mail if soft else {}):
            buckets.append(reduce(nodes, mail))
    return receivers, {name: join([bucket[name] for bucket in buckets]) for name in buckets[0]}
