"""Random numbers that depend only on a seed, a step and a place, never on the batch or device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

_BITS = 2**32 - 1


def _mix(values: Tensor) -> Tensor:
    """A 32-bit hash. The multiplier is small enough that int64 never overflows."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _BITS
    return values ^ (values >> 16)


class Noise:
    """A number per step for each variable, given its place within its example."""

    def __init__(self, seed: int, place: Tensor, dtype: torch.dtype) -> None:
        self._place, self._dtype = place, dtype
        places = torch.arange(int(place.max()) + 1 if len(place) else 0, device=place.device)
        self._keys = _mix((_mix(places) + _mix(places.new_tensor(seed & _BITS))) & _BITS)

    def _table(self, steps: range) -> Tensor:
        numbers = torch.arange(steps.start, steps.stop, device=self._keys.device)
        bits = _mix(self._keys ^ _mix(numbers + 0x9E3779B9 & _BITS)[:, None])
        return ((bits >> 9).float() + 0.5) / 2**23

    def uniform(self, steps: range) -> Tensor:
        """``[steps, variables]``, strictly between 0 and 1."""
        return self._table(steps).index_select(1, self._place)

    def logistic(self, steps: int) -> Iterator[Tensor]:
        """``[variables]`` for each step in turn."""
        block = max(1, 2**16 // max(len(self._keys), 1))
        for first in range(0, steps, block):
            table = self._table(range(first, min(first + block, steps))).double().logit()
            yield from (row.index_select(0, self._place) for row in table.to(self._dtype))
