"""Follows where each entry of an index tensor came from, as a model rearranges it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captum_graph.masking.primitives import along

MOVES = frozenset(
    """__getitem__ __get__ broadcast_to chunk expand expand_as flatten flip flipud fliplr
    gather index_select masked_select movedim narrow permute repeat repeat_interleave
    reshape reshape_as roll select split squeeze swapaxes t take take_along_dim tile
    transpose unbind unsqueeze view view_as""".split()
)
"""Operations that rearrange their first argument's entries without changing them."""

CASTS = frozenset(
    """__deepcopy__ as_subclass asarray clone contiguous cpu cuda detach int long tensor to type
    type_as""".split()
)
ARITHMETIC = frozenset(
    """__floordiv__ __mod__ __rsub__ add add_ clamp clamp_max clamp_min cumsum div
    floor_divide fmod logical_not maximum minimum mul mul_ remainder searchsorted
    bucketize sub sub_ where""".split()
)
JOINS = frozenset(["cat", "concat", "concatenate", "hstack", "stack", "vstack"])
LOOKUPS = frozenset(["__getitem__", "gather", "index_select", "take"])
FOLLOWED = MOVES | CASTS | ARITHMETIC | JOINS | {"sort", "__setitem__", "copy_"}
_ANY_LAYOUT: dict[str, Callable] = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}


class Provenance:
    """Gives each entry of a followed tensor an id. Id 0 marks an entry that the model made.

    Most followed tensors have an edge per position along one axis. They share one vector of ids,
    so that taking a row, or spreading it over channels, costs nothing.
    """

    def __init__(self) -> None:
        # Holding the tensor keeps its id() from being reused.
        self.entries: dict[int, Entry] = {}
        self._joined: dict[tuple, tuple[Tensor, list[Tensor]]] = {}

    def __contains__(self, value: Any) -> bool:
        return id(value) in self.entries

    def track(self, tensor: Tensor, ids: Tensor) -> Tensor:
        """Follow a tensor, by ids that broadcast to its shape."""
        shape = tensor.shape
        if ids.dim() == 1 and ids.shape == shape[-1:]:
            self.entries[id(tensor)] = Entry(tensor, ids, len(shape) - 1)
        else:
            self.entries[id(tensor)] = Entry(tensor, ids.expand(shape), None)
        return tensor

    def ids(self, tensor: Tensor) -> Tensor:
        """The ids of any tensor, in its shape: zeros where it is not followed."""
        entry = self.entries.get(id(tensor))
        if entry is None:
            return torch.zeros_like(tensor, dtype=torch.long)
        if entry.axis is None or tensor.dim() == 1:
            return entry.ids
        return along(entry.ids, entry.axis, tensor.dim()).expand(tensor.shape)

    def line(self, tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The first line of a followed tensor's entries along ``dim``, and their ids."""
        entry = self.entries[id(tensor)]
        if entry.axis == dim and entry.vector is not None:
            return entry.vector, entry.ids
        if tensor.dim() == 1:
            return tensor, entry.ids
        first = tuple(slice(None) if axis == dim else 0 for axis in range(tensor.dim()))
        return tensor[first], entry.ids if entry.axis == dim else self.ids(tensor)[first]

    def follow(self, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        """Give ids to the result of a call, if it is made of followed entries."""
        name = func.__name__
        first: Any = args[0] if args else kwargs.get("tensors")
        followed = id(first) in self.entries
        if followed and name in MOVES:
            self._follow_move(func, args, kwargs, result)
        elif name in JOINS:
            if any(part in self for part in first):
                self._follow_join(func, first, args[1:], kwargs, result)
        elif name in ("__setitem__", "copy_"):
            self._follow_write(first, args[1] if name == "__setitem__" else ..., args[-1])
        elif followed and name == "sort":
            dim = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            self.track(result[0], self.ids(first).gather(dim, result[1]))
        elif not isinstance(result, Tensor) or result.is_floating_point():
            return
        elif name in LOOKUPS:
            self._follow_lookup(name, args, kwargs, result)
        elif name in CASTS and followed:
            entry = self.entries[id(first)]
            self.entries[id(result)] = Entry(result, entry.ids.to(result.device), entry.axis)
        elif name in ARITHMETIC and any(value in self for value in args):
            self.track(result, self._shared(args))

    def _shared(self, values: Any) -> Tensor:
        """One id per position, for tensors that describe the same entries."""
        ids, *others = (self.ids(value) for value in values if value in self)
        for other in others:
            ids = ids if other is ids else torch.maximum(ids, other)
        return ids

    def _follow_join(
        self, func: Callable, parts: Any, args: tuple, kwargs: dict, result: Tensor
    ) -> None:
        name, last = func.__name__, result.dim() - 1
        entries = [self.entries.get(id(part)) for part in parts]
        as_rows = kwargs.get("dim", args[0] if args else 0) in (0, -2)
        if name in ("stack", "vstack") and as_rows and parts[0].dim() == 1:
            self.track(result, self._shared(parts))
        elif all(
            part.shape[:-1] == result.shape[:-1] and (entry is None or entry.axis == last)
            for part, entry in zip(parts, entries)
        ):
            lines = [entry.ids if entry else part.shape[-1] for part, entry in zip(parts, entries)]
            self.track(result, self._end_to_end(lines))
        else:
            self.track(result, func([self.ids(part) for part in parts], *args, **kwargs))

    def _end_to_end(self, lines: list[Any]) -> Tensor:
        """Join vectors of ids, and counts of zeros. Layers that add the same loops get the same."""
        key = tuple([(line,) if type(line) is int else id(line) for line in lines])
        if key not in self._joined:
            like = next(line for line in lines if type(line) is not int)
            parts = [like.new_zeros(line) if type(line) is int else line for line in lines]
            self._joined[key] = torch.cat(parts), parts
        return self._joined[key][0]

    def _follow_move(self, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        entry, name = self.entries[id(args[0])], func.__name__
        parts = result if isinstance(result, tuple) else (result,)
        if not parts or not isinstance(parts[0], Tensor) or result is args[0]:
            return
        of_columns = entry.axis == 1 and args[0].dim() == 2
        key = args[1] if name == "__getitem__" else None
        if of_columns and (type(key) is int or (name == "unbind" and not (args[1:] or kwargs))):
            for row in parts:
                self.entries[id(row)] = Entry(row, entry.ids, 0)
        elif of_columns and (columns := _chosen_columns(key)) is not None:
            kept_all = columns.dtype == torch.bool and result.shape == args[0].shape
            self.track(result, entry.ids if kept_all else entry.ids[columns])
        elif parts[0] is result and (view := entry.viewed_as(result)) is not None:
            self.entries[id(result)] = view
        else:
            # Ids may be laid out differently from their tensor.
            moved = _ANY_LAYOUT.get(name, func)(self.ids(args[0]), *args[1:], **kwargs)
            for part, ids in zip(parts, moved if isinstance(moved, tuple) else (moved,)):
                self.track(part, ids)

    def _follow_lookup(self, name: str, args: tuple, kwargs: dict, result: Tensor) -> None:
        """``labels[index]`` relabels: the entries keep the ids of the index."""
        index = kwargs.get("index", args[-1])
        along_edges = name == "index_select" and args[1] in (1, -1)
        if (
            index in self
            and index.dtype != torch.bool
            and (result.shape == index.shape or along_edges)
        ):
            self.track(result, self.ids(index))

    def _follow_write(self, destination: Tensor, key: Any, value: Any) -> None:
        if value in self and not destination.is_floating_point():
            ids = self.ids(destination).clone()
            ids[key] = self.ids(value)
            self.track(destination, ids)


@dataclass(slots=True)
class Entry:
    """A followed tensor.

    Attributes:
        ids: One for each position along ``axis``, or for each entry if that is ``None``.
        vector: The 1-D tensor of which every line along the axis is a view, if there is one.
    """

    tensor: Tensor
    ids: Tensor
    axis: int | None
    vector: Tensor | None = None

    def viewed_as(self, view: Tensor) -> Entry | None:
        """The entry of a view in which the axis is still whole, or else ``None``."""
        tensor, base = self.tensor, view._base
        if self.axis is None or base is None or not (base is tensor or base is tensor._base):
            return None
        shape = tensor.shape
        line = shape[self.axis], tensor.stride(self.axis)
        axes = list(zip(view.shape, view.stride()))
        if line[0] < 2 or line[1] == 0 or axes.count(line) != 1:
            return None
        return Entry(view, self.ids, axes.index(line), tensor if len(shape) == 1 else self.vector)


def _chosen_columns(key: Any) -> Tensor | None:
    """The vector in ``matrix[:, vector]``."""
    if type(key) is not tuple or len(key) != 2:
        return None
    rows, columns = key
    all_rows = type(rows) is slice and rows == slice(None)
    return columns if all_rows and isinstance(columns, Tensor) and columns.dim() == 1 else None
