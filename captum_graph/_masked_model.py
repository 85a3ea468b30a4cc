"""A graph model as a function of edge masks, for Captum's own algorithms and metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.job import Job, open_job
from captum_graph._engine.request import Request, Subject
from captum_graph._engine.runner import Masking
from captum_graph._engine.tasks import Targets, Task
from captum_graph.errors import InputError


class MaskedModel(nn.Module):
    """Maps edge masks ``[B, E]`` to outputs ``[B, C]``, with one mask entry per stored edge.

    A heterogeneous graph's edges come type by type, with the types in sorted order.

    Args:
        model: The model, as any attribution class takes it.
        graph: One graph.
        index: The node to explain, for a model with a row per node.
        masking: ``"delete"``, where 0 gives the output without that edge, or ``"message"``.
        links: The link to explain, as two nodes.
        additional_forward_args: Further arguments of the model.

    Example:
        >>> import captum.attr
        >>> masked = MaskedModel(model, graph)
        >>> scores = captum.attr.FeatureAblation(masked).attribute(
        ...     torch.ones(1, masked.num_edges), target=1
        ... )
    """

    def __init__(
        self,
        model: Callable[..., Any],
        graph: Any,
        index: Any = None,
        masking: Masking = "delete",
        *,
        links: Any = None,
        additional_forward_args: Any = None,
    ) -> None:
        super().__init__()
        # Not a submodule, so that train(), to() and Captum's hooks leave the model alone.
        self._subject = Subject(model, masking, undirected=False, every_edge=True)
        self._request = Request(graph, index, links, additional_forward_args, show_progress=False)
        with self.open() as job:
            if job is None or not job.inputs.single or job.count_examples() != 1:
                raise InputError("MaskedModel takes one graph, and at most one node or link")
            self.num_edges = job.sample.num_edges
            next(self.chunks(job, torch.ones(1, self.num_edges, device="cpu"))).model()

    def open(
        self, internal_batch_size: int | None = None, task: Task | None = None
    ) -> AbstractContextManager[Job | None]:
        request = replace(self._request, internal_batch_size=internal_batch_size)
        subject = self._subject if task is None else replace(self._subject, task=task)
        return open_job(subject, request, gradients=torch.is_grad_enabled())

    def chunks(self, job: Job, masks: Tensor, targets: Targets | None = None) -> Iterator[Chunk]:
        # Copies of the example, whose inputs are the given rows of the masks.
        if masks.dim() != 2 or masks.shape[1] != self.num_edges or len(masks) == 0:
            raise InputError(
                f"masks must have shape [B, {self.num_edges}], not {list(masks.shape)}"
            )
        (example,) = job.examples()
        copies = job.copies(example, len(masks))
        for first in range(0, len(masks), copies):
            rows = masks[first : first + copies]
            chunk = Chunk(job, example.repeat(len(rows)), targets=targets, start=first)
            chunk.inputs = rows.flatten().to(example.graph.device, job.profile.dtype)
            yield chunk

    def forward(self, masks: Tensor) -> Tensor:
        with self.open() as job:
            assert job is not None
            chunks = self.chunks(job, masks)
            return torch.cat([chunk.model(sanitise=True)(chunk.inputs) for chunk in chunks])
