"""A softmax over weighted edges as one operation, for the libraries' own softmax functions.

It gives what the rules make of a softmax that is written out, in fewer passes over memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from captum_graph.masking.primitives import largest_exponent


@dataclass
class _Scatter:
    """Reduces rows into bins by torch's scatters, which need no preparation."""

    index: Tensor
    size: int

    def sum(self, rows: Tensor) -> Tensor:
        return self._into(rows.new_zeros(self.size, rows.shape[1]), rows, Tensor.scatter_add_)

    def extreme(self, start: Tensor, rows: Tensor, how: str) -> Tensor:
        return self._into(start, rows, Tensor.scatter_reduce_, how)

    def _into(self, out: Tensor, rows: Tensor, scatter: Callable[..., Tensor], *how: str) -> Tensor:
        if rows.shape[0] < 2**15 or rows.shape[1] >= 16:
            return scatter(out, 0, self.index[:, None].expand_as(rows), rows, *how)
        # On a few long columns, one at a time stays in the cache.
        index = self.index.expand(rows.shape[1], -1)
        return scatter(out.T.contiguous(), 1, index, rows.T, *how).T.contiguous()


@wrap_torch_function(lambda *args: args)  # One step on a replay tape.
def weighted_softmax(logits: Tensor, weights: Tensor, index: Tensor, size: int) -> Tensor:
    """Each row's exponential, over the weighted sum of those that share its bin."""
    matrices = (each.reshape(len(index), -1) for each in (logits, weights))
    return shares(_Scatter(index, size), *matrices).view_as(logits)


def shares(bins: Any, logits: Tensor, weights: Tensor) -> Tensor:
    """The same for a matrix, with weights that broadcast to it."""
    return _Shares.apply(logits, weights, bins)


class _Shares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, weights: Tensor, bins: Any) -> Tensor:
        scratch = logits + weights.log()
        start = logits.new_full((bins.size, logits.shape[1]), -torch.inf)
        peak = bins.extreme(start, scratch, "amax").nan_to_num_(neginf=0.0)
        odds = peak.index_select(0, bins.index)
        torch.sub(logits, odds, out=odds).clamp_(max=largest_exponent(odds.dtype))
        odds.mul_(math.log2(math.e)).exp2_()  # A third of the time of exp.
        # The largest term is 1, in any bin that has weight.
        total = bins.sum(torch.mul(odds, weights, out=scratch)).clamp_(min=1)
        odds /= torch.index_select(total, 0, bins.index, out=scratch)
        ctx.bins = bins
        ctx.save_for_backward(odds, weights)
        return odds

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        bins, (found, weights), needs = ctx.bins, ctx.saved_tensors, ctx.needs_input_grad
        own = gradient * found
        if torch.is_grad_enabled():  # A second derivative is wanted.
            common = _Scatter(bins.index, bins.size).sum(own).neg()[bins.index] * found
            return own + common * weights, common.sum_to_size(weights.shape), None
        common = bins.sum(own).neg_().index_select(0, bins.index).mul_(found)
        return (
            own.addcmul_(common, weights) if needs[0] else None,
            common.sum_to_size(weights.shape) if needs[1] else None,
            None,
        )
