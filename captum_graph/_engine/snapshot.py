"""Copies of a model's tensors, to undo what it writes into them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_LARGEST = 2**26
"""Values in a parameter. A larger table of embeddings may not fit in memory twice."""


class Snapshot:
    """Copies nothing until ``buffers`` is set, and parameters only if ``parameters`` is too."""

    def __init__(self) -> None:
        self.buffers = self.parameters = False
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, modules: Iterable[nn.Module]) -> None:
        for module in modules if self.buffers else ():
            for buffer in module._buffers.values():
                if type(buffer) is Tensor:
                    self._copy(buffer)
            for parameter in module._parameters.values() if self.parameters else ():
                if type(parameter) is nn.Parameter and parameter.numel() <= _LARGEST:
                    self._copy(parameter)

    def _copy(self, tensor: Tensor) -> None:
        if id(tensor) not in self._copies and tensor.layout is torch.strided and not tensor.is_meta:
            self._copies[id(tensor)] = tensor, tensor.detach().clone()

    def original(self, tensor: Tensor) -> Tensor:
        """A parameter's or buffer's values as the user left them."""
        return self._copies[id(tensor)][1] if id(tensor) in self._copies else tensor

    def restore(self) -> None:
        for tensor, values in reversed(self._copies.values()):
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)
