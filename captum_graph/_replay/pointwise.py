"""Quicker forms of those pointwise calls whose kernels, or backward passes, are slow."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from captum_graph._replay.dense import rounded
from captum_graph._replay.product import DTYPES
from captum_graph._replay.rowwise import gather_index
from captum_graph._replay.tape import Step

_LEAST_VALUES = 2**15


@wrap_torch_function(lambda values: (values,))  # One step on a replay tape.
def tanh(values: Tensor) -> Tensor:
    """Torch's own takes five to ten times as long as oneDNN's on AMD's processors."""
    quicker = (
        values.numel() >= _LEAST_VALUES
        and values.dtype == torch.float32
        and values.is_cpu
        and values.layout == torch.strided
        and values.is_contiguous()
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )
    return _Tanh.apply(values) if quicker else values.tanh()


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        flat, most = values.detach().view(-1), rounded(values.numel())
        parts = flat[:most].to_mkldnn().tanh_().to_dense(), flat[most:].tanh()
        result = torch.cat(parts).resize_(values.shape)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def quicker_pointwise(step: Step) -> Step:
    if step.dtype not in DTYPES or math.prod(step.shape) < _LEAST_VALUES:
        return step
    name, args = step.name, step.args
    if getattr(args[0], "dtype", None) != step.dtype:
        return step
    if name == "tanh":
        return step.like(tanh, args[0])
    if name == "prelu" and len(args) == 2 and isinstance(args[1], Tensor) and args[1].numel() == 1:
        return step.like(F.leaky_relu, args[0], args[1].item())
    if name == "normalize" and step.kwargs.get("p") == 2 and step.kwargs["dim"] in (1, -1):
        return _normalised(step) if len(step.shape) == 2 else step
    if name == "div" and len(args) == 2 and not step.kwargs and (inverse := _inverse(*args)):
        return step.like(torch.mul, args[0], inverse)
    return step


def _normalised(step: Step) -> Step:
    rows, shape = step.args[0], (step.shape[0], 1)
    squares = Step(Tensor.sum, (step.like(torch.mul, rows, rows), 1, True), {}, shape, step.dtype)
    least = squares.like(Tensor.clamp_min, squares, step.kwargs["eps"] ** 2)
    return step.like(torch.mul, rows, least.like(torch.rsqrt, least))


def _inverse(rows: Any, divisor: Any) -> Step | None:
    """One over the divisor, if that takes far fewer divisions."""
    if not isinstance(divisor, Step) or divisor.dtype != rows.dtype:
        return None
    index = gather_index(divisor)
    table = divisor if index is None else divisor.args[0]
    if 8 * math.prod(table.shape) > math.prod(rows.shape):
        return None
    inverse = table.like(torch.reciprocal, table)
    return inverse if index is None else divisor.like(Tensor.index_select, inverse, 0, index)
