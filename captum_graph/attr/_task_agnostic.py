"""The base of explainers that are fitted on an encoder, and serve any head on it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from captum.log import log_usage
from torch import Tensor, nn

from captum_graph._engine.request import Request
from captum_graph._engine.tasks import Task, TaskName
from captum_graph._learning.heads import Head
from captum_graph._learning.views import View, Viewer
from captum_graph.attr._base import WrtArgument
from captum_graph.attr._learned import LearnedAttribution, Self
from captum_graph.errors import InputError


class TaskAgnosticAttribution(LearnedAttribution):
    explains_encoder = True

    def _score(self, view: View, conditions: Tensor) -> Tensor:
        """``[K, units]``, from ``[K, examples, embedding]`` directions in the embedding."""
        raise NotImplementedError

    def _score_head(self, view: View, viewer: Viewer, head: Head) -> Tensor:
        return self._score(view, viewer.like_context(view, head.gradients()))

    def fit(
        self: Self,
        graphs: Any,
        *,
        index: Any = None,
        links: Any = None,
        additional_forward_args: Any = None,
        show_progress: bool | None = None,
        distributed: bool = False,
    ) -> Self:
        """Train on unlabelled graphs.

        Args:
            index: The nodes to draw examples from, or ``links`` the links. The default is all.
            distributed: Under torchrun, train one explainer on all the ranks, which must all call
                ``fit``. They may have the same graphs, or a share each.
        """
        request = Request(graphs, index, links, additional_forward_args, None, show_progress)
        return self._fit(request, distributed)

    @classmethod
    def load(
        cls: type[Self],
        path: str | os.PathLike,
        encoder: Callable[..., Any],
        *,
        layer: nn.Module | None = None,
    ) -> Self:
        """Read a saved explainer, for the encoder that it was fitted on, on either backend."""
        return cls._load(path, encoder, layer)

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        head: Callable[..., Tensor] | None = None,
        task: TaskName | None = None,
        probabilities: bool = False,
        condition: Any = None,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        internal_batch_size: int | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score the edges of ``inputs``, for a head or for a direction in the embedding.

        Args:
            head: Maps embeddings ``[B, d]`` to outputs. For links it takes ``(z, links)``,
                ``(z_source, z_target)``, or the two side by side.
            task: What the head's outputs mean. Without one, its raw column is explained.
            condition: In place of a head: ``[d]``, or ``[K, d]`` for a leading dimension of K.
                A one-hot vector explains one dimension of the embedding.
        """
        if (head is None) == (condition is None):
            raise InputError("pass either head= or condition=")
        if head is None and (target is not None or task is not None):
            raise InputError("target= and task= describe a head, and cannot go with condition=")
        given = None if condition is None else torch.as_tensor(condition, device="cpu").detach()
        if given is not None and (given.dim() not in (1, 2) or not given.isfinite().all()):
            raise InputError(
                f"condition must be finite, and [d] or [K, d], not {list(given.shape)}"
            )

        def score(view: View, viewer: Viewer) -> Tensor:
            if head is not None:
                return self._score_head(view, viewer, Head(head, view, viewer))
            assert given is not None
            embeddings = view.chunk.outputs
            if given.shape[-1] != embeddings.shape[-1]:
                raise InputError(
                    f"condition has {given.shape[-1]} entries, "
                    f"but the embedding has {embeddings.shape[-1]}"
                )
            conditions = (
                torch.atleast_2d(given).to(embeddings)[:, None].expand(-1, *embeddings.shape)
            )
            return self._score(view, viewer.like_context(view, conditions))

        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        rows = len(given) if given is not None and given.dim() == 2 else None
        return self._attribute_views(score, request, target, wrt, Task(task, probabilities), rows)
