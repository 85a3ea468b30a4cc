"""Integrated Gradients: Sundararajan et al., Axiomatic Attribution for Deep Networks, 2017."""

from __future__ import annotations

from typing import Any

from captum.attr._utils.approximation_methods import SUPPORTED_METHODS, approximation_parameters
from captum.log import log_usage
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.request import Request
from captum_graph._engine.tasks import Goal, check_choice, check_positive
from captum_graph.attr._base import PathAttribution, WrtArgument


class IntegratedGradients(PathAttribution):
    """The gradient, integrated along the straight path from a baseline to the input.

    For edges the default baseline is the graph with none of them, so an example's scores add up
    to what its edges contribute. A model that picks nodes, as top-k pooling does, jumps along the
    path; no gradient sees a jump, and the convergence delta shows what was missed.

    Example:
        >>> scores, delta = IntegratedGradients(model).attribute(
        ...     graph, target=1, return_convergence_delta=True
        ... )
    """

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        baselines: Any = None,
        target: Any = None,
        additional_forward_args: Any = None,
        n_steps: int = 50,
        method: str = "gausslegendre",
        internal_batch_size: int | None = None,
        return_convergence_delta: bool = False,
        *,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score ``inputs``.

        Args:
            baselines: A number, or something shaped like the result. The default is 0.
            n_steps: The points on the path.
            method: The rule of integration, as in Captum.
            return_convergence_delta: Also return, per example, the sum of its scores less the
                target's change between baseline and input.
        """
        check_positive("n_steps", n_steps)
        check_choice("method", method, SUPPORTED_METHODS)
        step_sizes, positions = (rule(n_steps) for rule in approximation_parameters(method))

        def integrate(chunk: Chunk, goals: list[Goal], baseline: Tensor) -> Tensor:
            direction = chunk.inputs - baseline
            alphas, weights = direction.new_tensor(positions), direction.new_tensor(step_sizes)
            totals = direction.new_zeros(len(goals), len(direction))
            for steps, model in chunk.in_batches(n_steps):
                points = (baseline + alphas[steps, None] * direction).requires_grad_()
                outputs = model(points)
                for goal, total in zip(goals, totals):
                    total += weights[steps] @ chunk.gradient(goal(outputs), points, len(goals) > 1)
            return totals * direction

        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        return self._attribute_from(
            baselines, integrate, request, target, wrt, return_convergence_delta
        )
