"""Large linear layers on oneDNN. Torch's own product leaves AVX-512 unused on AMD's processors.

They run as convolutions of one pixel, which on wide layers are quicker than its linear layer.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_WIDE_VECTORS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEAST_WIDTH = 4
_LEAST_WORK = 2**24
"""In a product that is repeated. A single one takes twice as much, to repay compiling a kernel."""

_MOVING = 16
"""Reading or writing a value takes the time of so many multiplications."""

_GEOMETRY = [0, 0], [1, 1], [1, 1], 1
"""Padding, stride, dilation and groups."""


def suits(rows: Any, weight: Tensor, repeated: bool) -> bool:
    """Whether oneDNN is the quicker way to ``rows @ weight.T``. The rows may be a tape's step."""
    return (
        _WIDE_VECTORS
        and len(rows.shape) == weight.dim() == 2
        and rows.shape[0] * _work(*weight.shape) >= _LEAST_WORK * (1 if repeated else 2)
        and min(weight.shape) >= _LEAST_WIDTH
        and rows.shape[1] == weight.shape[1]
        and rows.dtype == weight.dtype == torch.float32
        and weight.is_cpu
        and bool(torch.backends.mkldnn.enabled)
        and not torch._C._is_any_autocast_enabled()
    )


def _work(outputs: int, inputs: int) -> int:
    return outputs * inputs + _MOVING * (outputs + inputs)


def rounded(height: int) -> int:
    """Down to one of 16 in each doubling. Every new height costs oneDNN memory that it keeps."""
    return height - height % (1 << max(height.bit_length() - 5, 0))


class Kernel:
    """A weight as oneDNN takes it.

    Args:
        rows: Their number, if the same product will be repeated. The weight is then put in
            oneDNN's own layout just once.
    """

    def __init__(self, weight: Tensor, rows: int | None = None) -> None:
        self._weight, self._rows = weight.detach(), rows
        self._values = self._weight.contiguous()[:, :, None, None]
        if rows is not None:
            self._values = torch.ops.mkldnn._reorder_convolution_weight(
                self._values, *_GEOMETRY, [1, weight.shape[1], 1, rounded(rows)]
            )

    @cached_property
    def transposed(self) -> Kernel:
        return Kernel(self._weight.T, self._rows)

    def times(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        height = rounded(len(rows))
        if height == len(rows):
            return self._convolve(rows, bias)
        most, rest = rows[:height], rows[height:]
        return torch.cat([self._convolve(most, bias), F.linear(rest, self._weight, bias)])

    def _convolve(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        (count, inputs), outputs, size = rows.shape, len(self._weight), rows.numel()
        line = rows.contiguous().as_strided((1, inputs, 1, count), (size, 1, size, inputs))
        bias = None if bias is None else bias.contiguous()
        pixels = torch.ops.mkldnn._convolution_pointwise.default(
            line, self._values, bias, *_GEOMETRY, "none", [], ""
        ).contiguous(memory_format=torch.channels_last)
        # In place, because nothing may write to a view that a Function returns.
        return pixels.as_strided_((count, outputs), (outputs, 1))


def linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, kernel: Kernel | None = None
) -> Tensor:
    """As ``F.linear``. A ``kernel`` is of this weight, which it is known to suit."""
    if kernel is None:
        usual_bias = bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype)
        strided = rows.layout == weight.layout == torch.strided
        if not (suits(rows, weight, repeated=False) and usual_bias and strided):
            return F.linear(rows, weight, bias)
        kernel = Kernel(weight)
    return _Linear.apply(rows, weight, bias, kernel)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, kernel: Kernel
    ) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return kernel.times(rows, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(gradient, weight.T, None, ctx.kernel.transposed) if needs[0] else None,
            gradient.T @ rows if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
            None,
        )
