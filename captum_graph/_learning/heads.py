"""A task's head, as a function of embeddings."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from captum_graph._engine.binding import parameters_of
from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.probabilities import as_logits
from captum_graph._engine.stops import WithoutStops
from captum_graph._learning.views import View, Viewer
from captum_graph.errors import InputError, UnsupportedModelError


class Head:
    """Maps ``[rows, embedding]`` to ``[rows, columns]``. A link's row holds both of its ends."""

    def __init__(self, function: Callable[..., Tensor], view: View, viewer: Viewer) -> None:
        self._function, self._chunk = function, view.chunk
        self._guard = view.chunk.job.runner.guard
        self._guard.adopt(function)
        examples = view.chunk.examples
        self._widths = viewer.output_widths(examples) if len(examples.focus_types) == 2 else None
        self.embeddings = view.chunk.outputs

    def __call__(self, embeddings: Tensor) -> Tensor:
        with self._guard.watching():
            outputs = as_logits(self._chunk.task, lambda: self._form(embeddings.clone()))
        rows = len(embeddings)
        if not isinstance(outputs, Tensor) or (outputs.shape[:1] != (rows,) and rows > 1):
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(
                f"the head must return a row for each of {rows} embeddings, not {found}"
            )
        return outputs.reshape(rows, -1)

    @cached_property
    def _form(self) -> Callable[[Tensor], Tensor]:
        required = [p for p in parameters_of(self._function) if p.default is p.empty]
        if self._widths is None or len(required) < 2:
            return self._function
        with (
            suppress(Exception),
            checked_indices(self.embeddings.device),
        ):  # Else it takes two ends.
            if len(self._on_links(self.embeddings[:1].repeat(3, 1))) == 3:
                return self._on_links
        return lambda embeddings: self._function(*embeddings.split(self._widths, dim=1))

    def _on_links(self, embeddings: Tensor) -> Tensor:
        """Call a head that takes all the nodes' embeddings, and pairs of node numbers."""
        examples, rows = self._chunk.examples, len(embeddings)
        ends = embeddings.split(self._widths, dim=1)
        links = torch.arange(2 * rows, device=embeddings.device).view(2, rows)
        schema = examples.graph.schema
        source, target = (schema.node_types[t] for t in examples.focus_types)
        if source != target:
            return self._function({source: ends[0], target: ends[1]}, links % rows)
        table = torch.cat(ends)
        return self._function({source: table} if schema.heterogeneous else table, links)

    def gradients(self) -> Tensor:
        """``[goals, rows, embedding]``."""
        point = self.embeddings.clone().requires_grad_()
        with WithoutStops(self._chunk.job.runner.backend, self._guard.tensors()):
            outputs = self(point)
        if not outputs.requires_grad:
            raise UnsupportedModelError("the head must be differentiable: look for NumPy in it")
        values = [goal(outputs).sum() for goal in self._chunk.goals(outputs)]
        return torch.stack([torch.autograd.grad(v, point, retain_graph=True)[0] for v in values])
