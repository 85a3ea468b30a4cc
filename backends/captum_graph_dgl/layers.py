"""The little that DGL's layers need beside the masks on its kernels."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from dgl.nn import EGATConv, GroupRevRes
from torch import nn

_SWITCHES = {"_allow_zero_in_degree": True, "_cached": False, "_cached_h": None, "cacheable": False}
"""Deletion and cropping leave nodes without in-edges, and caches would ignore both."""


def overrides(module: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: value for name, value in _SWITCHES.items() if name in vars(module)
    }
    if isinstance(module, GroupRevRes):
        # Its checkpoint frees the input's memory, and hides the aggregation from autograd.
        found["forward"] = module._forward
    if isinstance(module, EGATConv):
        found["forward"] = partial(_allowing_zero_in_degree, module)
    return found


def _allowing_zero_in_degree(layer: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """EGATConv has no switch for its check, and uses degrees for nothing else."""
    graph = graph.local_var()
    graph.in_degrees = partial(torch.ones, 1)
    return type(layer).forward(layer, graph, *args, **kwargs)
