"""Raises on the host for an index that is out of range, in passes that are allowed to fail.

The self-checks hand a model graphs that it may not take, such as a larger one than it has
embeddings for. A GPU's kernel would answer with an assertion, after which the process can never
use the device again.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_A_DIMENSION = frozenset(
    """gather index_add index_copy index_fill index_reduce index_select scatter scatter_add
    scatter_reduce""".split()
)
_BY_ROW = frozenset("_embedding_bag _embedding_bag_forward_only embedding embedding_renorm".split())
_BY_POSITIONS = frozenset("_index_put_impl index index_put".split())
_SAFE_DEVICES = ("cpu",)


def checked_indices(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device.type in _SAFE_DEVICES else _Bounds()


class _Bounds(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        for index, least, size in _ranges(func.overloadpacket.__name__.removesuffix("_"), args):
            if index.numel() > 0:
                low, high = torch.stack(index.aminmax()).tolist()
                if low < least or high >= size:
                    worst = low if low < least else high
                    raise IndexError(f"index {worst} is out of range for a dimension of {size}")
        return func(*args, **(kwargs or {}))


def _ranges(name: str, args: tuple) -> Iterator[tuple[Tensor, int, int]]:
    """Each index of a call, the least that it may hold, and the size of what it indexes."""
    if name in _ALONG_A_DIMENSION:
        size = args[0].shape[args[1]] if args[0].dim() else 1
        yield args[2], -size if name == "index_fill" else 0, size
    elif name in _BY_ROW:
        yield args[1], 0, len(args[0])
    elif name in ("put", "take"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in _BY_POSITIONS:
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[dim], args[0].shape[dim]
            dim += index.dim() if is_mask else 1
