"""Gets logits out of a model that returns probabilities.

A sure model's probabilities round to 0 and 1, and no logarithm brings the margin back. So the
input of the model's last sigmoid or softmax is taken instead, where there is one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._engine.tasks import Task
from captum_graph.errors import InputError

_RESHAPES = frozenset({"flatten", "reshape", "squeeze", "unsqueeze", "view"})


def as_logits(task: Task, call: Callable[[], Any]) -> Any:
    """What ``call`` returns, as logits."""
    if not task.probabilities:
        return call()
    with _Squashing(task.name == "multiclass") as squashing:
        output = call()
    if isinstance(output, Mapping):
        return {key: squashing.undo(value) for key, value in output.items()}
    return squashing.undo(output)


class _Squashing(TorchFunctionMode):
    def __init__(self, multiclass: bool) -> None:
        super().__init__()
        self._multiclass = multiclass
        self._logits: dict[int, tuple[Tensor, Tensor, int]] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        result = func(*args, **kwargs)
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
        over_classes = name == "softmax" and dim in (-1, result.dim() - 1)
        if over_classes or name == "exp" if self._multiclass else name == "sigmoid":
            self._logits[id(result)] = (result, args[0].clone(), result._version)
        elif name in _RESHAPES and (logits := self._known(args[0])) is not None:
            self._logits[id(result)] = (result, logits.reshape(result.shape), result._version)
        return result

    def _known(self, value: Tensor) -> Tensor | None:
        _, logits, version = self._logits.get(id(value), (None, None, None))
        return logits if version == value._version else None

    def undo(self, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        if not torch.is_grad_enabled() and ((output < 0) | (output > 1)).any():
            raise InputError("probabilities=True, but the model's outputs lie outside [0, 1]")
        if (logits := self._known(output)) is not None:
            return logits
        limits = torch.finfo(output.dtype)
        logs = output.clamp(min=limits.tiny).log()
        return logs if self._multiclass else logs - (1 - output).clamp(min=limits.eps / 4).log()
