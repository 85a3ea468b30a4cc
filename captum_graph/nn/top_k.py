"""The choice of nodes in a pooling layer."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._ragged import share_of, starts_of
from captum_graph.errors import InputError


def rounding(dtype: torch.dtype) -> float:
    """Values that differ by less than this share tie: sums in another order differ so much."""
    return 32 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps


class Selection(NamedTuple):
    nodes: Tensor
    """Those kept, graph by graph, from the highest score."""
    scores: Tensor
    """Of all the nodes."""


class TopK(nn.Module):
    """Keeps each graph's best nodes. Of nodes that tie, the first wins."""

    def __init__(self, ratio: float) -> None:
        super().__init__()
        if isinstance(ratio, bool) or not isinstance(ratio, Real) or not _is_valid(ratio):
            raise InputError(
                "ratio must be a share of the nodes, above 0 and at most 1.0, or a whole number "
                f"of nodes as an int, not {ratio!r}"
            )
        self.ratio: Any = ratio

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}"

    def forward(self, scores: Tensor, keys: Tensor, batch: Tensor, num_graphs: int) -> Selection:
        """``keys`` rank as ``scores`` do, but do not saturate."""
        keys = keys.detach().to(torch.promote_types(keys.dtype, torch.float32))
        order = keys.argsort(descending=True, stable=True)
        owner, by_graph = batch[order].sort(stable=True)
        order = order[by_graph]
        largest = keys.new_zeros(num_graphs).scatter_reduce(0, batch, keys.abs(), "amax")
        tolerance = rounding(keys.dtype) * largest[owner[1:]]
        apart = (keys[order].diff() < -tolerance) | (owner.diff() > 0)
        tie = F.pad(apart.cumsum(0), (1, 0))[: len(order)]
        order = order[(tie * len(order) + order).argsort()]
        counts = batch.bincount(minlength=num_graphs)
        is_count = isinstance(self.ratio, Integral)
        kept = self.ratio if is_count else share_of(counts, self.ratio).clamp(min=1)[owner]
        rank = torch.arange(len(order), device=order.device) - starts_of(counts)[owner]
        return Selection(order[rank < kept], scores)


def _is_valid(ratio: Real) -> bool:
    return float(ratio) > 0 and (isinstance(ratio, Integral) or float(ratio) <= 1)
