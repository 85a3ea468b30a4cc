"""Lets the layers of one pass share what each would derive anew from the same edges."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import conv

from captum_graph.backend import wrapping


def _call_once(known: dict, function: Callable, *args: Any, **kwargs: Any) -> Any:
    given = (*args, *kwargs.values())
    if (state := _state(given)) is None:
        return function(*args, **kwargs)
    key = (function, torch.is_grad_enabled(), *kwargs, *state)
    result, made, _ = known.get(key, (None, None, None))
    if made is None or made != _state(result):
        result = function(*args, **kwargs)
        known[key] = result, _state(result), given  # Holding tensors keeps their id() in use.
    return result


def _state(values: tuple) -> list[Any] | None:
    """What changes if the values do, or ``None`` if that cannot be told."""
    state: list[Any] = []
    with torch._C.DisableTorchFunction():
        for value in values:
            if type(value) is Tensor and value.layout is torch.strided and not value.is_inference():
                state.append((id(value), value._version))
            elif value is None or isinstance(value, (int, float, str, torch.dtype)):
                state.append(value)
            else:
                return None
    return state


_SHARED = {
    (module, name): _call_once
    for modules, names in (
        ((conv.gcn_conv, conv.gcn2_conv, conv.lg_conv, conv.tag_conv), ["gcn_norm"]),
        ((conv.gat_conv, conv.gatv2_conv), ["remove_self_loops", "add_self_loops"]),
    )
    for module in modules
    for name in names
}
"""Pure functions, as the layers that are often stacked name them. None writes to their results."""


def sharing() -> AbstractContextManager:
    return wrapping(_SHARED, {})
