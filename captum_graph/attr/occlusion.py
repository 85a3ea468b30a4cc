"""Occlusion: Zeiler and Fergus, Visualizing and Understanding Convolutional Networks, 2014."""

from __future__ import annotations

import torch
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph.attr._base import PlainAttribution


class Occlusion(PlainAttribution):
    """The target's drop when one edge is deleted, or one node or feature is set to 0.

    A tied pair is deleted together, and both directions get the whole drop.

    Example:
        >>> scores = Occlusion(model, task="multiclass").attribute(dataset)
    """

    additive = False

    def _explain(self, chunk: Chunk) -> Tensor:
        scores = chunk.inputs.new_zeros(len(chunk.goals()), len(chunk.inputs))
        for part, variables, goals in chunk.by_size():
            owner, place = part.variables.owner, part.variables.place
            turns = torch.arange(int(place.max()) + 1, device=place.device)
            drops = []
            # In turn j, every example loses its variable number j.
            for some, model in part.in_batches(len(turns), deleting=True):
                outputs = model(part.inputs * (place != turns[some, None]))
                drops.append(
                    torch.stack(
                        [part.value(g, part.outputs) - part.value(g, outputs) for g in goals]
                    )
                )
            scores[:, variables] = torch.cat(drops, dim=1)[:, place, owner]
        return scores
