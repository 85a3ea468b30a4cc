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

_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_SWITCH = "_set_grad_enabled"
_LEAVING_TORCH = frozenset(["__array__", "__deepcopy__", "numpy"])
_SUBTRACTING = frozenset(["sub", "sub_", "subtract"])


def is_stop(func: Callable, args: tuple, backend: Backend) -> bool:
    """For a ``__torch_function__`` to call. A library detaches only to stabilise a softmax."""
    if func.__name__ == _SWITCH:
        return True
    if func.__name__ != "detach" and func != _DATA:
        return False
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "").partition(".")[0]
    library = backend.graph_classes[0].__module__.partition(".")[0]
    ours = caller.startswith("captum_graph")
    return args[0].is_floating_point() and not ours and caller not in ("torch", library)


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
        if is_stop(func, args, self._backend):
            if name == _SWITCH:
                return func(args[0] or torch.is_grad_enabled())
            if (made_by := args[0].grad_fn) is not None and made_by.name() != "SubBackward0":
                alias = args[0].view_as(args[0])
                return self._attached.setdefault(id(alias), alias)
        elif name in _LEAVING_TORCH:
            args = (args[0].detach(), *args[1:])
        elif name in _SUBTRACTING and len(args) > 1 and id(args[1]) in self._attached:
            args = (args[0], args[1].detach(), *args[2:])
        elif args and id(args[0]) in self._owned and writes(name, kwargs):
            with torch.no_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def inference_as_no_grad() -> AbstractContextManager:
    """Tensors of inference mode can never have a gradient, and no function mode sees it begin."""
    return wrapping(_INFERENCE_MODE, [])


def _enter(outer: list[bool], _: Callable, context: Any) -> None:
    outer.append(torch.is_grad_enabled())
    torch.set_grad_enabled(not context.mode)


def _exit(outer: list[bool], *_: Any) -> None:
    torch.set_grad_enabled(outer.pop())


_INFERENCE_MODE: dict[tuple[Any, str], Callable] = {
    (torch.inference_mode, "__enter__"): _enter,
    (torch.inference_mode, "__exit__"): _exit,
}
