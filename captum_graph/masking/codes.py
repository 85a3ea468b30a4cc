"""Gates on integer features, applied where a model turns the codes into vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph.masking.normalisers import FLOAT_CASTS
from captum_graph.masking.provenance import FOLLOWED, Provenance


class CodeGates(TorchFunctionMode):
    """While active, the embedding of each followed code is multiplied by that code's gate.

    Scaling a code itself would turn one element, or one bond order, into another.
    """

    def __init__(self) -> None:
        super().__init__()
        self._provenance = Provenance()
        self._gates: list[Tensor] = []
        self._next_id = 1
        self._embedded: list[Tensor] = []

    def follow(self, codes: Tensor, gates: Tensor) -> None:
        """Gate ``codes`` by a tensor that broadcasts to their shape."""
        ids = torch.arange(self._next_id, self._next_id + gates.numel(), device=codes.device)
        self._provenance.track(codes, ids.view(gates.shape))
        self._gates.append(gates.flatten())
        self._next_id += gates.numel()

    def embedded(self) -> list[Tensor]:
        """For each followed tensor in turn, which of its flat gates have met an embedding."""
        met = self._gates[0].new_zeros(self._next_id, dtype=torch.bool)
        for ids in self._embedded:
            met[ids] = True
        return list(met[1:].split([len(gates) for gates in self._gates]))

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        result = func(*args, **kwargs)
        if not args or (not isinstance(result, (Tensor, tuple)) and name != "__setitem__"):
            return result
        first, last = args[0], args[-1]
        if first in self._provenance and name in ("embedding", "one_hot"):
            return self._gated(result, first)
        if isinstance(result, Tensor) and result.is_floating_point():
            if first in self._provenance and not first.is_floating_point():
                if name in FLOAT_CASTS or name in ("div", "mul"):
                    return self._gated(result, first)
            elif last in self._provenance and name in ("__getitem__", "index_select"):
                return self._gated(result, last)
        if name in FOLLOWED:
            self._provenance.follow(func, args, kwargs, result)
        return result

    def _gated(self, vectors: Tensor, codes: Tensor) -> Tensor:
        table = torch.cat([self._gates[0].new_ones(1), *self._gates])
        ids = self._provenance.ids(codes)
        self._embedded.append(ids.flatten())
        gates = table[ids]
        gates = gates.to(vectors.dtype) if vectors.is_floating_point() else gates
        return vectors * gates.view(*codes.shape, *[1] * (vectors.dim() - codes.dim()))
