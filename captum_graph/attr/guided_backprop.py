"""Guided backpropagation: Springenberg et al., Striving for Simplicity, 2015."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph.attr._base import PlainAttribution
from captum_graph.attr.saliency import gradients_at_inputs
from captum_graph.errors import UnsupportedModelError


class GuidedBackprop(PlainAttribution):
    """The gradient, with every ReLU passing back only what is positive.

    ReLUs are found whether they are modules or functions, reused or in place.

    Example:
        >>> scores = GuidedBackprop(model).attribute(graph, target=1)
    """

    single_pass = one_gradient = True

    def _explain(self, chunk: Chunk) -> Tensor:
        return gradients_at_inputs(chunk, _guided_relus)


@contextmanager
def _guided_relus(outputs: Tensor) -> Iterator[None]:
    pending, seen = [outputs.grad_fn], set()
    with ExitStack() as hooks:
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            if (name := node.name()) == "ReluBackward0":
                hooks.enter_context(node.register_prehook(_positive))
            elif "DifferentiableGraph" in name:
                raise UnsupportedModelError(
                    "GuidedBackprop cannot find the ReLUs in code that TorchScript has fused: "
                    "pass the model as it was before torch.jit.script"
                )
        yield


def _positive(gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
    return (None if gradients[0] is None else gradients[0].relu(),)
