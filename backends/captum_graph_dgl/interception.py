"""Routes DGL's kernels through the masks, for one pass.

Each replacement steps aside unless it is called from our pass, so other graphs and other threads
run DGL's own code.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from dgl import backend as dgl_tensors
from torch import Tensor

from captum_graph.backend import wrapping
from captum_graph.masking import EdgeMasks
from captum_graph_dgl import kernels, mailbox, paths
from captum_graph_dgl.structure import FollowedIndex, ids_of


def _if_followed(ours: Callable) -> Callable:
    def replacement(
        masks: EdgeMasks, original: Callable, graph: Any, *args: Any, **kwargs: Any
    ) -> Any:
        followed = isinstance(getattr(graph, "_graph", graph), FollowedIndex)
        return (ours if followed else original)(graph, *args, **kwargs)

    return replacement


def _from_edges(masks: EdgeMasks, original: Callable, *args: Any, **kwargs: Any) -> Any:
    index, (source, target) = original(*args, **kwargs), args[3:5]
    if source not in masks.provenance and target not in masks.provenance:
        return index
    ids = torch.maximum(masks.provenance.ids(source), masks.provenance.ids(target))
    return FollowedIndex.adopt(index, masks, [ids])


def _from_parts(
    join: Callable[[list], list], masks: EdgeMasks, original: Callable, *args: Any
) -> Any:
    index, parts = original(*args), args[1]
    followed = [part for part in parts if isinstance(part, FollowedIndex)]
    if not followed:
        return index
    device = followed[0].ids[0].device
    return FollowedIndex.adopt(index, masks, join([ids_of(part, device) for part in parts]))


def _to_simple(masks: EdgeMasks, original: Callable, index: Any) -> Any:
    simple, counts, edge_maps = original(index)
    if isinstance(index, FollowedIndex):
        groups = [dgl_tensors.from_dgl_nd(edge_map).long() for edge_map in edge_maps]
        ids = [
            masks.merge(old, group, simple.num_edges(relation))[0]
            for relation, (old, group) in enumerate(zip(index.ids, groups))
        ]
        FollowedIndex.adopt(simple, masks, ids)
    return simple, counts, edge_maps


def _slice(masks: EdgeMasks, original: Callable, index: Any, *sizes: Any) -> Any:
    part = original(index, *sizes)
    if not isinstance(index, FollowedIndex):
        return part
    counts, starts = (each.tonumpy().tolist() for each in sizes[2:])
    ids = [old.narrow(0, start, count) for old, start, count in zip(index.ids, starts, counts)]
    return FollowedIndex.adopt(part, masks, ids)


def _segments(
    masks: EdgeMasks, original: Callable, op: str, values: Tensor, offsets: Tensor
) -> Tensor:
    """A readout in torch operations, which can be replayed."""
    owner = torch.repeat_interleave(offsets.diff().long())
    out = values.new_zeros(len(offsets) - 1, *values.shape[1:])
    if op == "sum":
        return out.index_add(0, owner, values)
    spread = owner.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    return out.scatter_reduce(0, spread, values, kernels.REDUCTIONS[op], include_self=False)


_REPLACEMENTS: dict[tuple[str, str], Callable] = {
    ("dgl.ops.spmm", "gspmm_internal"): _if_followed(kernels.spmm),
    ("dgl.ops.spmm", "gspmm_internal_hetero"): _if_followed(kernels.spmm_by_type),
    ("dgl.ops.sddmm", "gsddmm_internal"): _if_followed(kernels.sddmm),
    ("dgl.ops.edge_softmax", "edge_softmax_internal"): _if_followed(kernels.softmax),
    ("dgl.ops.edge_softmax", "edge_softmax_hetero_internal"): _if_followed(kernels.softmax_by_type),
    ("dgl.core", "invoke_udf_reduce"): _if_followed(mailbox.reduce_mailboxes),
    ("dgl.readout", "readout_edges"): _if_followed(kernels.read_out_edges),
    ("dgl", "readout_edges"): _if_followed(kernels.read_out_edges),
    ("dgl.readout", "softmax_edges"): _if_followed(kernels.softmax_by_graph),
    ("dgl", "softmax_edges"): _if_followed(kernels.softmax_by_graph),
    ("dgl.heterograph_index", "create_unitgraph_from_coo"): _from_edges,
    ("dgl.heterograph_index", "create_heterograph_from_relations"): partial(
        _from_parts, lambda parts: [ids[0] for ids in parts]
    ),
    ("dgl.batch", "disjoint_union"): partial(
        _from_parts, lambda parts: [torch.cat(ids) for ids in zip(*parts)]
    ),
    ("dgl.batch", "slice_gidx"): _slice,
    ("dgl.transforms.functional", "_CAPI_DGLHeteroLineGraph"): paths.line_graph,
    ("dgl.transforms", "metapath_reachable_graph"): paths.along_metapath,
    ("dgl", "metapath_reachable_graph"): paths.along_metapath,
    ("dgl.transforms.functional", "_CAPI_DGLToSimpleHetero"): _to_simple,
    ("dgl.backend", "segment_reduce"): _segments,
}


_WRAPPERS = {
    (resolve_name(f"{path}:"), name): replacement
    for (path, name), replacement in _REPLACEMENTS.items()
}


def intercepted(masks: EdgeMasks) -> AbstractContextManager:
    return wrapping(_WRAPPERS, masks)
