"""Large linear layers on oneDNN. Torch's own product leaves AVX-512 unused on AMD's processors."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_WIDE_VECTORS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEAST_WIDTH = 48
_LEAST_WORK = 2**24
"""Multiplications. Below this, or on narrower matrices, copying the result outweighs the gain."""


def suits(rows: Any, weight: Tensor) -> bool:
    """Whether oneDNN is the quicker way to ``rows @ weight.T``. The rows may be a tape's step."""
    return (
        _WIDE_VECTORS
        and len(rows.shape) == weight.dim() == 2
        and rows.shape[0] * weight.numel() >= _LEAST_WORK
        and min(weight.shape) >= _LEAST_WIDTH
        and rows.shape[1] == weight.shape[1]
        and rows.dtype == weight.dtype == torch.float32
        and weight.is_cpu
        and bool(torch.backends.mkldnn.enabled)
        and not torch._C._is_any_autocast_enabled()
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As ``F.linear``."""
    usual_bias = bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype)
    if not (suits(rows, weight) and usual_bias and rows.layout == weight.layout == torch.strided):
        return F.linear(rows, weight, bias)
    return _Linear.apply(rows, weight, bias)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN keeps half a MiB for each shape that it meets, so it gets 16 heights to a doubling.
    spare = len(rows) % (1 << max(len(rows).bit_length() - 5, 0))
    most, rest = rows.contiguous().split([len(rows) - spare, spare])
    bias = None if bias is None else bias.contiguous()
    result = torch.ops.mkldnn._linear_pointwise(most, weight, bias, "none", [], "")
    return torch.cat([result, F.linear(rest, weight, bias)]) if spare else result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if needs[0] else None,
            gradient.T @ rows if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )
