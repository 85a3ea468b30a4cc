"""Follows where each entry of an index tensor came from, as a model rearranges it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MOVES = frozenset(
    """__getitem__ __get__ broadcast_to chunk expand expand_as flatten flip flipud fliplr
    gather index_select masked_select movedim narrow permute repeat repeat_interleave
    reshape reshape_as roll select split squeeze swapaxes t take take_along_dim tile
    transpose unbind unsqueeze view view_as""".split()
)
"""Operations that rearrange their first argument's entries without changing them."""

CASTS = frozenset(
    """clone contiguous cpu cuda detach int long to type type_as as_subclass""".split()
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
    """Maps tensors to same-shaped tensors of ids. Id 0 marks an entry that the model made."""

    def __init__(self) -> None:
        # Holding the tensor keeps its id() from being reused.
        self._entries: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._entries

    def track(self, tensor: Tensor, ids: Tensor) -> Tensor:
        self._entries[id(tensor)] = (
            tensor,
            ids if ids.shape == tensor.shape else ids.expand(tensor.shape),
        )
        return tensor

    def ids(self, tensor: Tensor) -> Tensor:
        """The ids of any tensor: zeros where it is not followed."""
        entry = self._entries.get(id(tensor))
        return torch.zeros_like(tensor, dtype=torch.long) if entry is None else entry[1]

    def follow(self, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        """Give ids to the result of a call, if it is made of followed entries."""
        name = func.__name__
        first: Any = args[0] if args else kwargs.get("tensors")
        if name in JOINS:
            if any(part in self for part in first):
                ids = func([self.ids(part) for part in first], *args[1:], **kwargs)
                if name in ("stack", "vstack") and first[0].dim() == 1:
                    ids = self._shared(first) if ids.shape[-1] == len(first[0]) else ids
                self.track(result, ids)
        elif name in ("__setitem__", "copy_"):
            self._follow_write(first, args[1] if name == "__setitem__" else ..., args[-1])
        elif first in self and name in MOVES:
            self._follow_move(func, args, kwargs, result)
        elif first in self and name == "sort":
            dim = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            self.track(result[0], self.ids(first).gather(dim, result[1]))
        elif not isinstance(result, Tensor) or result.is_floating_point():
            return
        elif name in LOOKUPS:
            self._follow_lookup(name, args, kwargs, result)
        elif name in CASTS and first in self:
            self.track(result, self.ids(first).to(result.device))
        elif name in ARITHMETIC and any(value in self for value in args):
            self.track(result, self._shared(args))

    def _shared(self, values: Any) -> Tensor:
        """One id per position, for tensors that describe the same entries."""
        ids, *others = (self.ids(value) for value in values if value in self)
        for other in others:
            ids = torch.maximum(ids, other)
        return ids

    def _follow_move(self, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        parts = result if isinstance(result, tuple) else (result,)
        if not parts or not isinstance(parts[0], Tensor) or result is args[0]:
            return
        # Ids may be laid out differently from their tensor.
        moved = _ANY_LAYOUT.get(func.__name__, func)(self.ids(args[0]), *args[1:], **kwargs)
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
