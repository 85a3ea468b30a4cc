"""Follows the graphs whose edges DGL makes of paths. A path has the product of its masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from captum_graph._ragged import Groups
from captum_graph.masking import EdgeMasks
from captum_graph_dgl.structure import FollowedIndex, ends_of


def line_graph(masks: EdgeMasks, original: Callable, index: Any, backtracking: bool) -> Any:
    line = original(index, backtracking)
    if not isinstance(index, FollowedIndex):
        return line
    steps = (index.ids[0][end.long()] for end in ends_of(line, 0))
    return FollowedIndex.adopt(line, masks, [_product(masks, *steps)])


def along_metapath(masks: EdgeMasks, original: Callable, g: Any, metapath: Any) -> Any:
    """Two nodes are joined as far as the best path between them exists."""
    reachable, index = original(g, metapath), g._graph
    if not isinstance(index, FollowedIndex):
        return reachable
    source = target = torch.arange(reachable.num_src_nodes(), device=g.device)
    ids = torch.zeros_like(source)
    for relation in map(g.get_etype_id, metapath):
        (senders, receivers), (height, width) = index.ends(relation), index.end_counts(relation)
        path, edge = Groups(senders, height).members(target)
        pairs, pair = (source[path] * width + receivers[edge]).unique(return_inverse=True)
        longer = _product(masks, ids[path], index.ids[relation][edge])
        ids = masks.merge(longer, pair, len(pairs))[0]
        source, target = pairs // width, pairs % width
    source, target = (end.long() for end in ends_of(reachable._graph, 0))
    places = torch.searchsorted(pairs, source * width + target)
    FollowedIndex.adopt(reachable._graph, masks, [ids[places]])
    return reachable


def _product(masks: EdgeMasks, first: Tensor, second: Tensor) -> Tensor:
    return masks.derive(lambda values: values(first) * values(second))
