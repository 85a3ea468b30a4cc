"""Shows ``tensor[...]`` to torch function modes on torch 2.3, which DGL 2.3 needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function


@cache
def _modes_see_indexing() -> bool:
    class Answering(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return True

    tensor = torch.zeros(1)
    with Answering():
        return tensor[0] is True


def _announced(name: str) -> Callable[..., Any]:
    original = getattr(Tensor, name)

    def index(tensor: Tensor, *args: Any) -> Any:
        if torch._C._is_torch_function_mode_enabled():
            return handle_torch_function(index, (tensor,), tensor, *args)
        return original(tensor, *args)

    index.__name__ = name
    return index


@contextmanager
def visible_indexing() -> Iterator[None]:
    with ExitStack() as stack:
        if not _modes_see_indexing() and "__getitem__" not in vars(Tensor):
            for name in ("__getitem__", "__setitem__"):
                setattr(Tensor, name, _announced(name))
                stack.callback(delattr, Tensor, name)
        yield
