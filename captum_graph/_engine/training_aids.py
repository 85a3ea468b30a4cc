"""Steps around what a model keeps from its training, and which changes none of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.utils import checkpoint

from captum_graph.backend import wrapping

_PARALLEL = (nn.DataParallel.forward, nn.parallel.DistributedDataParallel.forward)


def parallelised(model: Any) -> nn.Module | None:
    """What is inside a wrapper that would split ``edge_index``, or wait for the other ranks."""
    return model.module if getattr(type(model), "forward", None) in _PARALLEL else None


def without_checkpoints() -> AbstractContextManager:
    """A checkpoint runs its layers again in the backward pass, where no mask would see them."""
    return wrapping(_CHECKPOINTS, None)


def _run_once(_: None, __: Callable, function: Callable, keeps_generator: bool, *args: Any) -> Any:
    return function(*args)


def _do_nothing_around(*_: Any, **__: Any) -> Iterator[None]:
    yield


_CHECKPOINTS: dict[tuple[Any, str], Callable] = {
    (checkpoint.CheckpointFunction, "apply"): _run_once,
    (checkpoint, "_checkpoint_without_reentrant_generator"): _do_nothing_around,
}
