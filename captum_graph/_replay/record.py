"""Records the calls that depend on one tensor, and gives up at any doubt."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._replay.tape import Step, Tape, gathers_rows, leaves, map_leaves
from captum_graph.masking.primitives import METADATA

_DESCRIBING = frozenset(
    """__get__ __len__ dim element_size get_device is_complex is_contiguous
    is_floating_point ndimension nelement numel size storage_offset stride type""".split()
)
_SHAPE_ONLY = frozenset(
    """empty_like full_like new_empty new_full new_ones new_tensor new_zeros ones_like
    zeros_like""".split()
)
_SHAPE_OF_SECOND = frozenset(["expand_as", "reshape_as", "to", "type_as", "view_as"])
_POINTWISE = frozenset(
    """__and__ __eq__ __invert__ __or__ __rdiv__ add bitwise_and bitwise_not bitwise_or
    clamp clone div double eq expand expand_as float ge gt le logical_and logical_not
    logical_or lt masked_fill masked_fill_ mul mul_ ne pow reshape to type type_as
    unsqueeze view where""".split()
)
"""All that may read a changing integer or boolean. Anything else could make shapes change."""

_FIRST = ("input", "tensors")
"""The names of torch's first parameters. A step always has its first argument by position."""

_OUT_OF_PLACE = frozenset("""add_ clamp_ div_ exp_ masked_fill_ mul_ pow_ relu_ sub_""".split())
_CHANGING_SHAPE = frozenset(["argwhere", "nonzero", "to_sparse", "unique", "unique_consecutive"])


class Recorder(TorchFunctionMode):
    """Turns every call that depends on ``point`` into a step. Other results are constants.

    Args:
        frozen: Record whatever the function chooses as a constant, instead of giving
            up. The tape is then exact only where the same choices are made.
    """

    def __init__(self, point: Tensor, frozen: bool = False) -> None:
        super().__init__()
        self._frozen = frozen
        self._input = Step(Tensor.clone, (), shape=tuple(point.shape), dtype=point.dtype)
        self._steps = {id(point): (self._input, point._version)}
        self._made: set[int] = set()
        self._watched: dict[int, weakref.ref] = {}
        self._constants: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._recipes: dict[int, tuple[Callable, tuple[Tensor, Tensor], tuple[int, ...]]] = {}
        self._overwritten: dict[int, Tensor] = {}
        self._faithful = True

    def finish(self, output: Tensor) -> Tape | None:
        result = self._argument(output)
        self._watched.clear()  # Their callbacks would keep the recorder alive.
        unchanged = all(t._version == version for t, _, version in self._constants.values())
        if self._faithful and unchanged and id(output) in self._steps:
            return Tape(self._input, result)
        return None

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if not self._faithful or func in METADATA:
            return func(*args, **kwargs)
        if not args and (first := next((key for key in _FIRST if key in kwargs), None)):
            args, kwargs = (kwargs[first],), {k: v for k, v in kwargs.items() if k != first}
        read = args[:1] if name in _SHAPE_OF_SECOND else (args, kwargs)
        changing = [leaf for leaf in leaves(read) if id(leaf) in self._steps]
        if not changing or name in _SHAPE_ONLY:
            return self._run_constant(func, args, kwargs)
        if not torch.is_grad_enabled() or kwargs.get("out") is not None:
            self._faithful = False  # Without gradients, this is inside a custom Function.
        if name in _DESCRIBING and not isinstance(result := func(*args, **kwargs), Tensor):
            return result
        choices = _choices(name, args, kwargs, changing)
        if self._frozen and choices:
            for value in choices:
                del self._steps[id(value)]
                self._made.add(id(value))
            if not any(id(value) in self._steps for value in changing):
                return self._run_constant(func, args, kwargs)
        elif choices:
            self._faithful = False
        if writes(name, kwargs):
            return self._run_write(func, args, kwargs)
        step = self._step(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, (tuple, list)):
            for position, part in enumerate(result):
                if part is not None:  # As the weights that attention was not asked for.
                    self._register(part, Step(operator.getitem, (step, position)))
        elif result is not args[0]:
            self._register(result, step)
        return result

    def _run_constant(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        result = func(*args, **kwargs)
        for part in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(part, Tensor):
                self._made.add(self._identity(part))
                if recipe := self._recipe(func.__name__, args, kwargs):
                    versions = tuple(value._version for value in (part, *recipe[1]))
                    self._recipes[id(part)] = (*recipe, versions)
                if func.__name__ not in _SHAPE_ONLY:
                    for leaf in leaves((args, kwargs)):
                        if isinstance(leaf, Tensor) and id(leaf) not in self._steps:
                            self._check_constant(leaf)
        return result

    def _recipe(self, name: str, args: tuple, kwargs: dict) -> tuple[Callable, Any] | None:
        """How a constant was made, if a sparse product had better read what it was made from."""
        if gathers_rows(name, args):
            return Tensor.index_select, (args[0], args[-1])
        if name == "linear" and not (self._frozen or kwargs) and (*args, None)[2] is None:
            plain = all(each.dim() == 2 and each.layout == torch.strided for each in args[:2])
            if plain and 2 * args[1].shape[1] <= len(args[1]):
                return F.linear, args[:2]
        return None

    def _run_write(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Record an in-place call as one that makes a new tensor."""
        target, name = args[0], func.__name__
        before = target
        if id(target) not in self._steps:
            self._check_constant(target)
            before = target.detach().clone()
            self._overwritten[target.untyped_storage().data_ptr()] = target
        operands = [value for value in args[1:] if isinstance(value, Tensor)]
        alike = all(value.dtype in (target.dtype, torch.bool) for value in operands)
        if kwargs.get("inplace"):
            step = self._step(func, (before, *args[1:]), {**kwargs, "inplace": False})
        elif name == "copy_" and alike and args[1].shape == target.shape:
            step = self._step(Tensor.clone, args[1:2], {})
        elif name in _OUT_OF_PLACE and alike:
            step = self._step(getattr(Tensor, name[:-1]), (before, *args[1:]), kwargs)
        else:
            step = self._step(_OnCopy(func), (before, *args[1:]), kwargs)
        result = func(*args, **kwargs)
        self._register(target, step)
        return result

    def _step(self, func: Callable, args: tuple, kwargs: dict) -> Step:
        if func.__name__ in _SHAPE_OF_SECOND and len(args) == 2 and isinstance(args[1], Tensor):
            shaped: dict[str, Callable] = {"expand_as": Tensor.expand}
            if func.__name__ in ("to", "type_as"):
                func, args = Tensor.to, (args[0], args[1].device, args[1].dtype)
            else:
                func, args = shaped.get(func.__name__, Tensor.reshape), (args[0], args[1].shape)
        return Step(func, *map_leaves(self._argument, (args, kwargs)))

    def _register(self, result: Any, step: Step) -> None:
        if isinstance(result, Tensor) and result.layout == torch.strided:
            step.shape, step.dtype = tuple(result.shape), result.dtype
            self._steps[self._identity(result)] = (step, result._version)
        elif isinstance(result, Tensor) or not self._frozen:
            self._faithful = False

    def _identity(self, tensor: Tensor) -> int:
        """Its ``id``, which is forgotten when it dies. Holding on to a pass would slow it down."""
        if (key := id(tensor)) not in self._watched:
            self._watched[key] = weakref.ref(tensor, partial(self._forget, key))
        return key

    def _forget(self, key: int, _: Any) -> None:
        self._made.discard(key)
        for table in (self._steps, self._recipes, self._watched):
            table.pop(key, None)

    def _argument(self, value: Any) -> Any:
        if type(value) is slice:  # A bound may be a tensor that goes on counting in place.
            bounds = value.start, value.stop, value.step
            return slice(*(None if each is None else operator.index(each) for each in bounds))
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._steps:
            step, version = self._steps[id(value)]
            self._faithful &= value._version == version  # Else it was written through a view.
            return step
        self._check_constant(value)
        if id(value) in self._recipes:
            func, parts, versions = self._recipes[id(value)]
            unchanged = versions == tuple(each._version for each in (value, *parts))
            if unchanged and parts[0].dtype == value.dtype:
                source, other = map(self._argument, parts)
                args = (source, other) if func is F.linear else (source, 0, other % len(parts[0]))
                return Step(func, args, {}, tuple(value.shape), value.dtype)
        if id(value) not in self._constants:
            self._constants[id(value)] = (value, value.detach(), value._version)
        return self._constants[id(value)][1]

    def _check_constant(self, value: Tensor) -> None:
        if value.grad_fn is not None and id(value) not in self._made:
            self._faithful = False  # Made out of sight, as by TorchScript.
        elif self._overwritten and value.layout == torch.strided and value.numel() > 0:
            self._faithful &= value.untyped_storage().data_ptr() not in self._overwritten


def _choices(name: str, args: tuple, kwargs: dict, changing: list[Tensor]) -> list[Tensor]:
    """The changing arguments that could change a shape, or the course of the function."""
    if name in _CHANGING_SHAPE or (name == "where" and len(args) + len(kwargs) == 1):
        return changing
    masked_write = name == "__setitem__" and not isinstance(args[2], Tensor)
    if name in _POINTWISE or masked_write:
        return []
    source = args[0] if name in ("__getitem__", "index_select") else None
    return [value for value in changing if not value.is_floating_point() and value is not source]


def writes(name: str, kwargs: dict) -> bool:
    if name.endswith("__"):
        return name in ("__setitem__", "__iand__", "__ior__", "__ixor__")
    return name.endswith("_") or bool(kwargs.get("inplace"))


@dataclass(frozen=True)
class _OnCopy:
    """The out-of-place form of an in-place operation."""

    write: Callable

    @property
    def __name__(self) -> str:
        name = self.write.__name__
        return name if name.endswith("__") else name.removesuffix("_")

    def __call__(self, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = target.clone()
        self.write(copy, *args, **kwargs)
        return copy
