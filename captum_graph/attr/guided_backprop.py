"""Guided backpropagation: Springenberg et al., Striving for Simplicity, 2015."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._engine.chunk import Chunk
from captum_graph.attr._base import PlainAttribution
from captum_graph.attr.saliency import gradients_at_inputs


class GuidedBackprop(PlainAttribution):
    """The gradient, with every ReLU passing back only what is positive.

    ReLUs are found whether they are modules or functions, reused or in place.

    Example:
        >>> scores = GuidedBackprop(model).attribute(graph, target=1)
    """

    single_pass = True

    def _explain(self, chunk: Chunk) -> Tensor:
        chunk.model()  # The self-checks run first, on the model as it is.
        with _GuidedReLUs():
            return gradients_at_inputs(chunk)


class _GuidedReLUs(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("relu", "relu_") and result.requires_grad:
            result.register_hook(Tensor.relu)
        return result
