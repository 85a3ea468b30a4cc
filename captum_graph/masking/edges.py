"""The torch function mode that makes a mask mean deletion."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from captum_graph.masking import normalisers, reductions, sparse
from captum_graph.masking.primitives import METADATA, along, at_most_one, once
from captum_graph.masking.provenance import FOLLOWED, LOOKUPS, MOVES
from captum_graph.masking.state import Kind, MaskState


@wrap_torch_function(lambda messages, *_: (messages,))
def _into_bins(messages: Tensor, index: Tensor, ids: Tensor, size: int, how: str) -> Tensor:
    """One call to the mode, whose rule is several times faster than passing each step through."""
    out = messages.new_zeros(size, *messages.shape[1:])
    spread = along(index.long(), 0, messages.dim()).expand_as(messages)
    return out.scatter_reduce(0, spread, messages, how, include_self=how == "sum")


@wrap_torch_function(lambda logits, *_: (logits,))
def _whole_softmax(logits: Tensor, index: Tensor, ids: Tensor, size: int) -> Tensor | None:
    """One call to the mode, which answers if it has a quick way."""
    return None


_RULES: dict[str, Callable[..., Any]] = {
    "_whole_softmax": reductions.softmax,
    "_into_bins": reductions.into_bins,
    "scatter": reductions.scatter,
    "scatter_add": reductions.scatter_reduce,
    "scatter_reduce": reductions.scatter_reduce,
    "index_add": reductions.index_reduce,
    "index_reduce": reductions.index_reduce,
    "index_put": reductions.index_put,
    "bincount": reductions.bincount,
    "segment_reduce": sparse.segment_reduce,
    "clamp": normalisers.clamp,
    "clamp_min": normalisers.clamp,
    "clip": normalisers.clamp,
    "sub": normalisers.subtract,
    "exp": normalisers.exponential,
    "pow": normalisers.power,
    "div": normalisers.divide,
    "true_divide": normalisers.divide,
    "__rdiv__": normalisers.reciprocal_rule(Tensor.__rdiv__),
    "reciprocal": normalisers.reciprocal_rule(torch.reciprocal),
    "rsqrt": normalisers.reciprocal_rule(torch.rsqrt),
}
_IN_PLACE: dict[str, Callable[..., Any]] = {f"{name}_": rule for name, rule in _RULES.items()} | {
    "__setitem__": reductions.index_put
}
_ZEROS = frozenset(["new_zeros", "zeros", "zeros_like"])
_SUMS = ("scatter_add_", "index_add_")
_REWRITTEN = {*_RULES, *_IN_PLACE, *sparse.CONSTRUCTORS, "unique"}
_OF_EDGES = [kind for kind in Kind if kind is not Kind.ZEROS]
_COUNT_ARITHMETIC = normalisers.CARRIERS | set(
    """__rdiv__ clamp clamp_min clip div log log1p pow reciprocal rsqrt true_divide""".split()
)


class EdgeMasks(MaskState, TorchFunctionMode):
    """While active, every reduction that is indexed by a followed tensor is weighted by the mask.

    Degrees, means and the denominators of attention are all such reductions, so no layer needs
    code of its own and the model is never touched. Torch keeps modes per thread.
    """

    def follow(self, edge_indices: Sequence[Tensor]) -> None:
        """Declare the input's edges, in the order of the mask."""
        start = 1
        for index in edge_indices:
            stop = start + index.shape[1]
            self.provenance.track(index, torch.arange(start, stop, device=index.device))
            start = stop

    def reduce(self, messages: Tensor, index: Tensor, ids: Tensor, size: int, how: str) -> Tensor:
        """For backends: ``"sum"``, ``"mean"``, ``"amax"`` or ``"amin"`` of messages into bins."""
        return _into_bins(messages, index, ids, size, how)

    def count(self, stored: Tensor, bins: Tensor, ids: Tensor) -> Tensor:
        """For backends: how many edges are ``stored`` in each of their bins.

        The counts still split tensors. As real numbers, they lose the edges that fade.
        """
        state = weakref.proxy(self)  # A cycle would keep the whole pass until the next collection.

        @once
        def existing() -> Tensor:
            weights = state.weights_of(ids)
            total = weights.new_zeros(len(stored)).index_add(0, bins, weights)
            return state.note(total, Kind.TOTAL, lambda: at_most_one(total))

        return stored if self.weights is None else self.note(stored, Kind.COUNT, existing)

    def present(self, weights: Tensor) -> Tensor:
        """For backends that leave deleted edges out: the positions of the others.

        If none is deleted, a recording sees no choice in this, and has to be checked for it.
        """
        self.leaves_edges_out |= weights.requires_grad
        with torch._C.DisableTorchFunction():
            if (weights > 0).all():
                return torch.arange(len(weights), device=weights.device)
        return (weights > 0).nonzero().squeeze(1)

    def softmax(self, logits: Tensor, index: Tensor, ids: Tensor, size: int) -> Tensor:
        """For backends: normalise ``logits`` over the entries that share an index."""
        if (whole := self.quick_softmax(logits, index, ids, size)) is not None:
            return whole
        with self.library_layer():
            peak = self.reduce(logits.detach(), index, ids, size, "amax")
            exponentials = (logits - peak.index_select(0, index)).exp()
            total = self.reduce(exponentials, index, ids, size, "sum")
            return exponentials / total.index_select(0, index)

    def quick_softmax(self, logits: Tensor, index: Tensor, ids: Tensor, size: int) -> Tensor | None:
        """As ``softmax``, or ``None`` where the library's own code should run."""
        return _whole_softmax(logits, index, ids, size)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, name = kwargs or {}, func.__name__
        self.calls.append(name)
        for value in args[:2] if self.holds_stand_ins else ():
            note = self.noted(value) if id(value) in self._notes else None
            if note is not None and note.kind is Kind.SPARSE:
                return sparse.apply(self, func, args, kwargs)
            if note is not None and note.kind is Kind.COUNT:
                return self._use_count(func, args, kwargs)
        if name in _REWRITTEN:
            result = self._rewrite(func, args, kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        self._observe(func, name, args, kwargs, result)
        return result

    def _rewrite(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        name = func.__name__
        if name in _RULES and "out" not in kwargs:
            return _RULES[name](self, *args, **kwargs)
        if name in _SUMS and self.noted(args[0], Kind.ZEROS):
            return self._written(args[0], _IN_PLACE[name](self, *args, **kwargs, overwrite=True))
        if name in _IN_PLACE and self._concerns_edges((*args, *kwargs.values())):
            # The rule's result may be saved for the backward pass, and so may its input.
            before = self._stand_by(args[0])
            return self._written(args[0], _IN_PLACE[name](self, before, *args[1:], **kwargs))
        if name in sparse.CONSTRUCTORS:
            return sparse.construct(self, func, args, kwargs)
        if name == "unique" and args[0] in self.provenance:
            return self._unique(args[0], kwargs)
        return NotImplemented

    def _written(self, target: Tensor, result: Any) -> Any:
        if result is NotImplemented or result is target:
            return result
        note = self.noted(result)
        target.copy_(result)
        return self.note(target, note.kind, note.companion) if note else target

    def _concerns_edges(self, values: Sequence[Any]) -> bool:
        return any(
            self._concerns_edges(value)
            if isinstance(value, (tuple, list))
            else value in self.provenance or self.noted(value, *_OF_EDGES) is not None
            for value in values
        )

    def _stand_by(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that is about to be overwritten, with its note."""
        note = self.noted(tensor)
        copy = tensor.clone() if tensor.is_floating_point() else tensor
        return self.note(copy, note.kind, note.companion) if note else copy

    def _observe(self, func: Callable, name: str, args: tuple, kwargs: dict, result: Any) -> None:
        if self.scales is not None and isinstance(result, Tensor) and result.is_floating_point():
            gathers = name in LOOKUPS and args[-1] in self.provenance
            if gathers or (
                not name.startswith("new_")
                and not name.endswith("_like")
                and any(id(value) in self.gathered for value in args)
            ):
                self.gathered[id(result)] = result
        if name in FOLLOWED:
            self.provenance.follow(func, args, kwargs, result)
            if name == "__getitem__" and type(key := args[1]) is not int:
                selector = key[-1] if isinstance(key, tuple) and key else key
                if self.noted(selector, Kind.RUN_STARTS) and args[0] in self.provenance:
                    self._merge_runs(args[0], selector, result)
        elif name in _ZEROS and result.is_floating_point():
            self.note(result, Kind.ZEROS)
        elif name in ("gt", "ne") and len(args) == 2 and _are_neighbours(*args):
            self.note(result, Kind.RUN_STARTS)
        if not args:
            return
        if name in normalisers.CARRIERS and (id(args[0]) in self._notes or name == "detach"):
            normalisers.carry(self, func, args, kwargs, result)
        if self.holds_stand_ins and name in sparse.POINTER_CARRIERS:
            sparse.follow_pointers(self, name, args, result)

    def _merge_runs(self, index: Tensor, starts: Tensor, result: Tensor) -> None:
        """``index[..., starts]`` keeps one of each run of duplicates, which stands for them all."""
        ids = self.provenance.ids(index).reshape(-1, len(starts)).amax(0)
        run = (starts.cumsum(0) - 1).clamp(min=0)
        merged, shares = self.merge(ids, run, result.shape[-1])
        self.provenance.track(result, merged)
        # Run numbers that the model derives from `starts` go on to merge edge attributes.
        self.provenance.track(starts, shares)

    def _unique(self, index: Tensor, kwargs: dict) -> Any:
        dim = kwargs.get("dim")
        if dim is None and index.dim() != 1:
            return NotImplemented
        distinct, group, counts = torch.unique(index, True, True, True, dim)
        dim = (dim or 0) % index.dim()
        if len(group) > 0:
            ids = self.provenance.ids(index).movedim(dim, -1).reshape(-1, len(group)).amax(0)
            merged, shares = self.merge(ids, group, distinct.shape[dim])
            self.provenance.track(distinct, along(merged, dim, index.dim()))
            self.provenance.track(group, shares)
            if kwargs.get("return_counts"):
                self.count(counts, group, ids)
        extras = {"return_inverse": group, "return_counts": counts}
        wanted = [value for name, value in extras.items() if kwargs.get(name)]
        return (distinct, *wanted) if wanted else distinct

    def _use_count(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """An integer degree turns back into its differentiable self when it becomes a float."""
        name, result = func.__name__, func(*args, **kwargs)
        operands = 1 if name in MOVES | normalisers.FLOAT_CASTS else 2
        notes = [self.noted(value, Kind.COUNT) for value in args[:operands]]
        if name not in _COUNT_ARITHMETIC or not isinstance(result, Tensor) or not any(notes):
            return result
        if name == "repeat_interleave" and len(args) == 1 and "repeats" not in kwargs:
            return result  # The counts are the repeats, and not what is repeated.
        soft = [note.companion() if note else value for note, value in zip(notes, args)]
        if result.is_floating_point():
            cast = [self._copy_like(v, result) if note else v for note, v in zip(notes, soft)]
            if name in normalisers.FLOAT_CASTS:
                return cast[0]
            return self.__torch_function__(func, (), (*cast, *args[operands:]), kwargs)
        twin = soft[0]
        if name not in normalisers.FLOAT_CASTS and name != "clone":
            twin = self.__torch_function__(func, (), (*soft, *args[operands:]), kwargs)
        return self.note(result, Kind.COUNT, lambda: twin)

    def _copy_like(self, soft: Tensor, like: Tensor) -> Tensor:
        """Never ``soft`` itself: a model may write to what it cast from integers."""
        if (soft.dtype, soft.device) == (like.dtype, like.device):
            return self.__torch_function__(Tensor.clone, (), (soft,))
        return self.__torch_function__(Tensor.to, (), (soft, like.device, like.dtype))


def _are_neighbours(later: Any, earlier: Any) -> bool:
    """Whether the two are ``values[1:]`` and ``values[:-1]``."""
    return (
        isinstance(earlier, Tensor)
        and later.dim() == 1
        and later._base is not None
        and later._base is earlier._base
        and later.storage_offset() == earlier.storage_offset() + 1
    )
