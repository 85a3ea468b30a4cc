"""Lets gradients through a model's ``no_grad()``, ``inference_mode()``, ``detach()`` and ``.data``.

They keep a part of it from being trained, but the output still depends on that part.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._replay.record import writes
from captum_graph.backend import Backend, wrapping
from captum_graph.masking.primitives import METADATA

_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_SWITCH = "_set_grad_enabled"
_ALIASES = frozenset(["detach", "detach_"])
_COPIES = frozenset(["__deepcopy__", "new_tensor", "tensor"])
_LEAKS = frozenset(["__array__", "__float__", "item", "numpy", "tolist"])
_SUBTRACTING = frozenset(["sub", "sub_", "subtract"])
_PLACE = ("device", "dtype")
_RELAYS = ("torch._tensor", "torch.overrides")


def _is_stop(func: Callable, args: tuple, backend: Backend) -> bool:
    name = func.__name__
    if name in _ALIASES or name in _COPIES or func == _DATA:
        return _by_the_model(_source(name, args), backend)
    return name == _SWITCH


def is_leak(func: Callable, args: tuple, backend: Backend) -> bool:
    """For a ``__torch_function__``: whether the model takes real numbers out of torch."""
    return func.__name__ in _LEAKS and _by_the_model(args[0], backend)


def _source(name: str, args: tuple) -> Any:
    position = int(name == "new_tensor")
    return args[position] if len(args) > position else None


def _by_the_model(value: Any, backend: Backend) -> bool:
    """Whether its own code made the call, on real numbers. A library only stabilises a softmax."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    frame: Any = sys._getframe(2)
    while (module := frame.f_globals.get("__name__", "")) in _RELAYS or (
        frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    libraries = "torch", backend.graph_classes[0].__module__.partition(".")[0]
    return not module.startswith("captum_graph") and module.partition(".")[0] not in libraries


class Gaps(TorchFunctionMode):
    """Whether any pass under this mode had a stop, or a leak."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend, self.stops, self.leaks = backend, False, False

    @property
    def found(self) -> tuple[bool, bool]:
        return self.stops, self.leaks

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func not in METADATA:
            self.stops |= _is_stop(func, args, self._backend)
            self.leaks |= is_leak(func, args, self._backend)
        return func(*args, **(kwargs or {}))


class WithoutStops(TorchFunctionMode):
    """Straight-through estimators stay: ``a + (b - a).detach()`` and ``b - a.detach() + a``.

    Args:
        owned: The parameters and buffers, which must not join the autograd graph.
    """

    def __init__(self, backend: Backend, owned: Iterable[Tensor]) -> None:
        super().__init__()
        self._backend, self._owned = backend, set(map(id, owned))
        self._attached: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == _SWITCH:
            return func(args[0] or torch.is_grad_enabled())
        if _is_stop(func, args, self._backend):
            source = _source(name, args)
            if source.grad_fn is not None and source.grad_fn.name() != "SubBackward0":
                same = source.view_as(source)
                if name in _COPIES:
                    like = args[0] if name == "new_tensor" else source
                    device, dtype = (kwargs.get(key) or getattr(like, key) for key in _PLACE)
                    same = source.to(device, dtype, copy=True)
                return self._attached.setdefault(id(same), same)
        elif name == "requires_grad_" and id(args[0]) in self._attached:
            return args[0]
        elif name in _LEAKS:
            args = (args[0].detach(), *args[1:])
        elif name in _SUBTRACTING and len(args) > 1 and id(args[1]) in self._attached:
            args = (args[0], args[1].detach(), *args[2:])
        elif args and id(args[0]) in self._owned and writes(name, kwargs):
            with torch.no_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def without_hidden_stops() -> AbstractContextManager:
    """No function mode sees these. Inference mode becomes ``no_grad()``, which one does see."""
    return wrapping(_HIDDEN_STOPS, [])


def _variable(_: Any, make: Callable, kind: type, *args: Any, **kwargs: Any) -> Tensor:
    attached = args and isinstance(args[0], Tensor) and args[0].grad_fn is not None
    return args[0] if attached else make(kind, *args, **kwargs)


def _enter(outer: list[bool], _: Callable, context: Any) -> None:
    outer.append(torch.is_grad_enabled())
    torch.set_grad_enabled(not context.mode)


def _exit(outer: list[bool], *_: Any) -> None:
    torch.set_grad_enabled(outer.pop())


_HIDDEN_STOPS: dict[tuple[Any, str], Callable] = {
    (torch.inference_mode, "__enter__"): _enter,
    (torch.inference_mode, "__exit__"): _exit,
    (type(torch.autograd.Variable), "__call__"): _variable,
}
