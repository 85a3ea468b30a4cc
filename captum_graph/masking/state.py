"""What the masking rules share during one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from captum_graph.masking.primitives import along
from captum_graph.masking.provenance import Provenance


class Kind(Enum):
    """What a later rule needs to know about a tensor."""

    TOTAL = auto()
    """A weighted sum. Its companion is how far each bin still has an edge, from 0 to 1,
    in a shape that broadcasts to the sum's."""
    COUNT = auto()
    """An integer count of edges. Its companion is the count before rounding."""
    PEAK = auto()
    """A maximum over edges, or a difference from one."""
    ZEROS = auto()
    DETACHED = auto()
    EXPONENTIAL = auto()
    RUN_STARTS = auto()
    """A comparison of each entry with the one before it, as removing duplicates needs."""
    POINTERS = auto()
    """Where a sparse matrix's rows start, or their lengths. Its companion is the entries' ids."""
    SPARSE = auto()
    """A sparse matrix. Its companion is its entries."""


_STAND_INS = (Kind.COUNT, Kind.SPARSE)


@dataclass(slots=True)
class Note:
    kind: Kind
    companion: Callable[[], Any]
    tensor: Tensor
    version: int


class MaskState:
    """The mask value behind every id, and notes on the tensors that the rules have made.

    Args:
        weights: How far each edge exists. It weights every reduction over edges.
        scales: A factor on each edge's message, and on nothing else.
        sanitise: Drop non-finite values on edges of weight 0, at the cost of a pass over them.
    """

    def __init__(self, weights: Tensor | None, scales: Tensor | None, sanitise: bool) -> None:
        self.provenance = Provenance()
        self.weights = _with_unit(weights)
        self.scales = _with_unit(scales)
        self.have_gradient = any(m is not None and m.requires_grad for m in (weights, scales))
        self.sanitise = sanitise
        self.layer_depth = 0
        """Above 0 inside a library's message passing, whose backend scales the messages."""
        self.gathered: dict[int, Tensor] = {}
        """Under message masks, the per-edge tensors that derive from the features of nodes."""
        self.holds_stand_ins = False
        """Whether any tensor stands for its companion, as counts and sparse matrices do."""
        self.leaves_edges_out = False
        """Whether a mask of 0 would have changed which calls were made."""
        self.calls: list[str] = []
        """The names of the torch functions that the model has called, in order."""
        self._notes: dict[int, Note] = {}
        self._looked_up: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    @contextmanager
    def library_layer(self) -> Iterator[None]:
        self.layer_depth += 1
        try:
            yield
        finally:
            self.layer_depth -= 1

    def note(self, tensor: Tensor, kind: Kind, companion: Callable[[], Any] = lambda: None) -> Any:
        self._notes[id(tensor)] = Note(kind, companion, tensor, tensor._version)
        self.holds_stand_ins |= kind in _STAND_INS
        return tensor

    def noted(self, value: Any, *kinds: Kind) -> Note | None:
        """The value's note, unless it is of another kind or the value has been written since."""
        note = self._notes.get(id(value))
        if note is None or (kinds and note.kind not in kinds):
            return None
        return note if note.kind is Kind.SPARSE or note.version == value._version else None

    def weights_of(self, ids: Tensor) -> Tensor:
        """Layers that share their edges share these too, so they must not be written to."""
        key = id(ids), torch.is_grad_enabled()
        if key not in self._looked_up:
            self._looked_up[key] = ids, _look_up(self.weights, ids)
        return self._looked_up[key][1]

    def scale_messages(self, messages: Tensor, ids: Tensor, dim: int = 0) -> Tensor:
        """Apply message masks to ``messages``, which have one slice along ``dim`` per id."""
        if self.scales is None:
            return messages
        scales = _look_up(self.scales, ids).to(messages.dtype)
        return messages * along(scales, dim % messages.dim(), messages.dim())

    def derive(self, make: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> Tensor:
        """Ids for new entries, whose mask values ``make`` computes from a look-up of ids."""
        start = count = 0
        for name in ("weights", "scales"):
            table = getattr(self, name)
            if table is not None:
                values = make(partial(_look_up, table))
                start, count, device = len(table), len(values), table.device
                setattr(self, name, torch.cat([table, values]))
        return torch.arange(start, start + count, device=device)

    def merge(self, ids: Tensor, group: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Merge entries: the merged one exists as far as any of its sources does.

        Returns:
            The ids of the ``size`` merged entries, and ids for each source's share in its own.
        """

        def largest(values: Callable[[Tensor], Tensor]) -> Tensor:
            sources = values(ids)
            return sources.new_zeros(size).scatter_reduce(
                0, group, sources, "amax", include_self=False
            )

        def share(values: Callable[[Tensor], Tensor]) -> Tensor:
            whole = values(merged[group])
            return values(ids) / torch.where(whole == 0, 1.0, whole)

        merged = self.derive(largest)
        return merged, self.derive(share)


def _with_unit(values: Tensor | None) -> Tensor | None:
    return None if values is None else torch.cat([values.new_ones(1), values])


def _look_up(table: Tensor | None, ids: Tensor) -> Tensor:
    if table is None:
        return torch.ones(ids.shape, device=ids.device)
    return table.index_select(0, ids) if ids.dim() == 1 else table[ids]
