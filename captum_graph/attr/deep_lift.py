"""DeepLIFT: Shrikumar et al., Learning Important Features Through Propagating Differences, 2017."""

from __future__ import annotations

from typing import Any

import torch
from captum.log import log_usage
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.request import Request
from captum_graph._engine.tasks import Goal
from captum_graph._replay import record
from captum_graph.attr._attention import with_whole_softmaxes
from captum_graph.attr._base import PathAttribution, WrtArgument
from captum_graph.attr._rescale import multipliers
from captum_graph.errors import UnsupportedModelError


class DeepLift(PathAttribution):
    """Shares out the target's change from a baseline, by the rescale rule, in one backward pass.

    It follows functions as well as modules, products, attention and maxima, and raises on an
    operation that it has no rule for. Where a model picks nodes, as top-k pooling does, the
    baseline is run with the input's picks, and the convergence delta shows the difference.

    Example:
        >>> scores = DeepLift(model).attribute(graph, target=1)
    """

    single_pass = True

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        baselines: Any = None,
        target: Any = None,
        additional_forward_args: Any = None,
        return_convergence_delta: bool = False,
        *,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        internal_batch_size: int | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score ``inputs``. ``baselines`` and the delta are as in :class:`IntegratedGradients`."""
        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        return self._attribute_from(
            baselines, _share_out, request, target, wrt, return_convergence_delta
        )


def _share_out(chunk: Chunk, goals: list[Goal], baseline: Tensor) -> Tensor:
    return torch.stack([_shares_of(chunk, goal, baseline) for goal in goals])


def _shares_of(chunk: Chunk, goal: Goal, baseline: Tensor) -> Tensor:
    chunk.check_gradients()
    model = chunk.weighted_model()
    tape = record(lambda point: goal(model(point)), chunk.inputs, frozen=True)
    if tape is not None:
        tape, ends = with_whole_softmaxes(tape, chunk.inputs, baseline)
        scores = multipliers(tape, chunk.inputs, baseline) * (chunk.inputs - baseline)
        _check_complete(chunk, scores, *ends)
        return scores
    point = chunk.inputs.clone().requires_grad_()
    if chunk.gradient(goal(model(point)), point).any():
        raise UnsupportedModelError(
            "DeepLift cannot see all that the model does: it has a custom autograd.Function or "
            "TorchScript, or writes to a tensor through a view. IntegratedGradients works there"
        )
    return torch.zeros_like(baseline)


def _check_complete(chunk: Chunk, scores: Tensor, end: Tensor, start: Tensor) -> None:
    gap = chunk.total(scores) - (end - start).view(chunk.size, -1).sum(1)
    if not gap.abs().max() <= 1e-2 * torch.maximum(end.abs(), start.abs()).max():
        raise UnsupportedModelError(
            f"DeepLift's scores miss the target's change by {float(gap.abs().max()):.2g}: the "
            "model has attention of an unusual form, or meets infinity. Use IntegratedGradients"
        )
