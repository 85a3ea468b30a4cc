"""Reduce functions written by the user, which see each node's messages as a dense mailbox.

Edges of weight 0 are left out of the mailboxes, so a 0/1 mask is exact for any function. For the
values between, its sums, means, extremes and softmaxes over the neighbours are weighted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from dgl.udf import NodeBatch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph.errors import UnsupportedModelError
from captum_graph.graph import join
from captum_graph.masking import EdgeMasks
from captum_graph.masking.primitives import along
from captum_graph_dgl.kernels import REDUCTIONS

_REDUCTIONS = REDUCTIONS | {"amax": "amax", "amin": "amin", "prod": "prod"}
_HARMLESS = ("__get__", "new_", "_like")


def reduce_mailboxes(
    graph: Any, function: Callable, messages: Mapping[str, Tensor], *, orig_nid: Any = None
) -> dict[str, Tensor]:
    index = graph._graph
    masks, ids, targets = index.masks, index.ids[0], index.ends(0)[1]
    weights, calls = masks.weights_of(ids), len(masks.calls)
    soft = weights.requires_grad or bool(((weights != 0) & (weights != 1)).any())
    kept = masks.present(weights)
    no_edges = len(kept) == 0
    if no_edges:  # A made-up message still tells the names and shapes of the results.
        kept = ids = targets = ids.new_zeros(1)
        messages = {name: value.new_ones(1, *value.shape[1:]) for name, value in messages.items()}
    size = index.end_counts(0)[1]
    order, receivers, shapes = _by_degree(targets[kept], size)
    kept = kept[order]

    def in_buckets(values: Tensor) -> list[Tensor]:
        """Gathered once, since each gather's gradient is as large as all the messages."""
        parts = values[kept].split(list(map(math.prod, shapes)))
        return [part.unflatten(0, shape).clone() for part, shape in zip(parts, shapes)]

    sent = [masks.scale_messages(m, ids) if _is_vector(m) else m for m in messages.values()]
    frame = graph._node_frames[graph.get_ntype_id_from_dst(graph.dsttypes[0])]
    buckets = []
    for nodes, own, *parts in zip(
        receivers.split([count for count, _ in shapes]), *map(in_buckets, [ids, *sent])
    ):
        mail = dict(zip(messages, parts))
        numbers = nodes.to(graph.idtype) if orig_nid is None else orig_nid[nodes]
        batch = NodeBatch(graph, numbers, graph.dsttypes[0], frame.subframe(nodes), msgs=mail)
        with masks.library_layer(), _Weighting(masks, own, mail if soft else {}):
            buckets.append(function(batch))
    results = {}
    for name in buckets[0]:
        rows = join([bucket[name] for bucket in buckets])
        zeros = rows.new_zeros(size, *rows.shape[1:])
        if no_edges:  # Still a function of the mask, so that its gradient is 0 and not missing.
            results[name] = zeros + (0 * weights.sum()).to(zeros.dtype)
            continue
        results[name] = zeros.index_copy(0, receivers, rows)
        if weights.requires_grad:  # For a replay, whose mailboxes never empty.
            arrived = weights.new_zeros(size).index_add(0, targets, weights)
            results[name] = torch.where(along(arrived > 0, 0, rows.dim()), results[name], zeros)
    del masks.calls[calls:]  # They vary with the masks, but always delete exactly.
    return results


def _by_degree(targets: Tensor, size: int) -> tuple[Tensor, Tensor, list[tuple[int, int]]]:
    """The edges and their targets in order of degree, and each mailbox's nodes and neighbours."""
    degrees = targets.bincount(minlength=size)
    receivers = degrees.argsort(stable=True)[int((degrees == 0).sum()) :]
    distinct, counts = degrees[receivers].unique(return_counts=True)
    order = (degrees[targets] * size + targets).argsort(stable=True)
    return order, receivers, list(zip(counts.tolist(), distinct.tolist()))


def _is_vector(values: Tensor) -> bool:
    """Beside messages, a mailbox may hold attention logits, one number per edge."""
    return values.is_floating_point() and values.dim() > 1 and values.shape[-1] > 1


class _Weighting(TorchFunctionMode):
    """Weights reductions over the neighbours, for tensors that derive from the mail."""

    def __init__(self, masks: EdgeMasks, ids: Tensor, mail: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.masks, self.ids = masks, ids
        self.per_edge = {id(value): value for value in mail.values()}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        operands = [v for arg in args for v in (arg if isinstance(arg, (list, tuple)) else [arg])]
        result = func(*args, **kwargs)
        if not any(id(value) in self.per_edge for value in operands):
            return result
        dim = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
        if isinstance(dim, int) and isinstance(args[0], Tensor) and dim % args[0].dim() == 1:
            if name in _REDUCTIONS:
                return self._reduce(args[0], name, result)
            if name == "softmax":
                result = self.masks.softmax(*self._flat(args[0])).view(result.shape)
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor) and part.shape[:2] == self.ids.shape:
                self.per_edge[id(part)] = part
            elif isinstance(part, (Tensor, tuple)) and not any(word in name for word in _HARMLESS):
                raise UnsupportedModelError(
                    f"the model's reduce function combines neighbours with {name}(), which a mask "
                    "cannot weight. Use a method that deletes edges for real (Occlusion, "
                    "ShapleyValues, SubgraphX, LinearTAGE)"
                )
        return result

    def _flat(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
        nodes, degree = self.ids.shape
        owner = torch.arange(nodes, device=values.device).repeat_interleave(degree)
        return values.flatten(0, 1), owner, self.ids.flatten(), nodes

    def _reduce(self, values: Tensor, name: str, plain: Any) -> Any:
        reduced = self.masks.reduce(*self._flat(values), _REDUCTIONS[name])
        if isinstance(plain, tuple):
            return type(plain)((reduced.view(plain[0].shape), plain[1]))
        return reduced.view(plain.shape)
