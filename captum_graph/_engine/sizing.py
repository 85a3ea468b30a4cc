"""How much goes into one pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from captum_graph._engine.examples import Examples
from captum_graph._engine.memory import free_memory
from captum_graph._engine.survey import Profile
from captum_graph.errors import TooLargeError

_CPU_CHUNK_ELEMENTS = 2**21
"""Nodes and edges times the model's width. Beyond it, a layer's tensors fall out of the cache."""

_NARROW = 64
"""Up to this width, the fixed cost of a pass is worth twice as many elements."""

_WIDEST_OVER_MEAN = 3
"""In a plain stack of layers, where many tensors hold just an index or a degree."""

_REPLAY_ELEMENTS = 2**16
"""Recording so many takes about as long as the fixed cost of a replay."""

_RECORDED_FROM = 2**23
"""Elements in all the passes together. A replay of crops saves more, and pays from half as many."""

_PAIR_ELEMENTS = 2**20
"""Pairs of nodes times the values for each, in a dense model. Most are wasted in a larger union."""

_UNLIMITED = 2**62


@dataclass
class Sizing:
    profile: Profile
    device: torch.device
    internal_batch_size: int | None
    crops: bool
    _ceiling: int = _UNLIMITED

    @property
    def budget(self) -> int:
        """The nodes and edges in one pass."""
        narrow = self.profile.width <= _NARROW and not self.crops
        return self._rows(_CPU_CHUNK_ELEMENTS * (1 + narrow))

    @property
    def budget_of_copies(self) -> int:
        """Likewise for copies of the examples, which are not worth leaving the cache for."""
        return self._rows(_CPU_CHUNK_ELEMENTS)

    def budget_of_recording(self, total: int) -> int:
        """Likewise for a pass that is recorded, and replayed until ``total`` rows are done.

        A larger one takes longer to record, and a smaller one has more fixed costs to pay.
        """
        if self.device.type != "cpu" or self.internal_batch_size is not None:
            return self.budget_of_copies
        best = math.isqrt(total * _REPLAY_ELEMENTS // self._width)
        return min(best, self.budget_of_copies)

    def repays_recording(self, total: int) -> bool:
        """Whether passes over ``total`` rows in all are quicker as replays of a small one."""
        return total * self.profile.width * (1 + self.crops) >= _RECORDED_FROM

    @property
    def _width(self) -> int:
        """The model's, or down to a fifth if most of its tensors are far narrower than the widest.

        Each of them has a fixed cost, which passes that suit the widest would pay too often.
        """
        widest, usual = self.profile.width, int(_WIDEST_OVER_MEAN * self.profile.mean_width)
        if self.crops:  # Their passes are several times larger already.
            return widest
        return min(widest, max(usual, widest // 5, _NARROW))

    def _rows(self, elements: int) -> int:
        rows = elements // self._width
        if self.crops:
            # Most rows are only context, which replays leave out. On a wide model, a few targets
            # would not repay a step's fixed cost.
            rows = max(4 * rows, min(8 * rows, 2**16))
        if self.internal_batch_size is not None:
            rows = _UNLIMITED
        elif self.device.type == "cuda":
            rows = int(free_memory(self.device) / 8 / max(self.profile.bytes_per_row, 1))
        return max(1, min(rows, self._ceiling))

    @property
    def most(self) -> int:
        """The examples in one pass."""
        return self.internal_batch_size or _UNLIMITED

    def split(self, examples: Examples, most: int) -> Iterator[Examples]:
        """Consecutive parts that each suit a pass, of at most ``most`` examples."""
        for part in examples.split(self.budget, most):
            if part.size == 1 or (room := self._room_for_pairs) == _UNLIMITED:
                yield part
                continue
            lengths, total, largest = [0], 0, 0
            for nodes in part.node_owner.bincount(minlength=part.size).tolist():
                total, largest = total + nodes, max(largest, nodes)
                if lengths[-1] and self._pairs(lengths[-1] + 1, total, largest) > room:
                    lengths.append(0)
                    total = largest = nodes
                lengths[-1] += 1
            yield from map(part.select, torch.arange(part.size, device=self.device).split(lengths))

    def most_copies(self, examples: Examples) -> int:
        """How many copies of the examples a dense model should take at once."""
        if (room := self._room_for_pairs) == _UNLIMITED:
            return room
        largest = int(examples.node_owner.bincount(minlength=1).max())
        times = room // max(self._pairs(examples.size, examples.graph.num_nodes, largest), 1)
        return max(times if self.profile.pads else math.isqrt(times), 1)

    def _pairs(self, graphs: int, nodes: int, largest: int) -> int:
        return graphs * largest**2 if self.profile.pads else nodes**2

    @property
    def _room_for_pairs(self) -> int:
        if not self.profile.pair_width or self.internal_batch_size is not None:
            return _UNLIMITED
        # A GPU has the arithmetic to waste, and more to lose on each pass.
        return _PAIR_ELEMENTS * (1 if self.device.type == "cpu" else 64) // self.profile.pair_width

    def shrink(self, examples: Examples) -> None:
        """Halve the passes from now on, because these examples ran out of memory."""
        if examples.size == 1 and self.budget < 2 * examples.cost:
            raise TooLargeError(
                f"one example, with {examples.cost:,} nodes and edges, does not fit in the memory "
                f"of {self.device}: leave it out, or run it on the CPU"
            )
        # A lone example may have shared its pass with up to a thousand copies of itself.
        self._ceiling = min(self.budget, examples.cost * (1024 if examples.size == 1 else 1)) // 2
