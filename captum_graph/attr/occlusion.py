"""Occlusion: Zeiler and Fergus, Visualizing and Understanding Convolutional Networks, 2014."""

from __future__ import annotations

from typing import Any

import torch
from captum.log import log_usage
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.local import local_drops
from captum_graph._engine.request import Request
from captum_graph._engine.tasks import Goal
from captum_graph.attr._base import PerturbationAttribution, WrtArgument


class Occlusion(PerturbationAttribution):
    """The target's drop when one edge is deleted, or one node or feature is set to 0.

    A tied pair is deleted together, and both directions get the whole drop. On the CPU, only the
    rows that a deletion reaches are computed again, where the model allows it.

    Example:
        >>> scores = Occlusion(model, task="multiclass").attribute(dataset)
    """

    additive = False

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        baselines: Any = None,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        internal_batch_size: int | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score ``inputs``. ``baselines`` is what an occluded variable becomes, in place of 0."""
        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        return self._attribute_by_size(
            baselines, _drops, request, target, wrt, shortcut=local_drops
        )


def _drops(chunk: Chunk, goals: list[Goal], baseline: Tensor) -> Tensor:
    """In turn j, every example loses its variable number j."""
    owner, place = chunk.owner, chunk.variables.place
    turns = torch.arange(int(place.max()) + 1, device=place.device)
    batches = chunk.switches(baseline, len(turns), lambda some: place != turns[some, None])
    values = torch.cat([chunk.values(goals, outputs) for outputs in batches], dim=1)
    return chunk.values(goals, chunk.outputs)[:, owner] - values[:, place, owner]
