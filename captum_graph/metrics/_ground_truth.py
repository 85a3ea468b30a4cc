"""Agreement with edges that are known to matter. No model is asked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_graph._ragged import starts_of, sum_by
from captum_graph.errors import InputError
from captum_graph.metrics._trials import Ranking


class GroundTruth(NamedTuple):
    """One value per example, or NaN where it has no true edge (for AUC: or no false one)."""

    auc: Tensor
    precision: Tensor
    recall: Tensor
    pooled_auc: Tensor
    """One AUC over the edges of all examples together, as most papers report."""


def ground_truth(scores: Any, truth: Any, *, k: int | None = None) -> GroundTruth:
    """Compare scores with a 0/1 mark per edge.

    Args:
        scores: What ``attribute`` returned. Of a sparse result, the edges in reach count.
        truth: Shaped like the scores, or ``[E]`` for all the targets on one graph.
        k: The edges that precision and recall select. The default is as many as are true.

    Example:
        >>> float(ground_truth(torch.tensor([0.9, 0.2, 0.4]), torch.tensor([1, 1, 0])).pooled_auc)
        0.5
    """
    values, marks, owner, size = _flatten(scores, truth)
    ranking = Ranking(values, torch.ones_like(marks), owner, size)
    true = owner[marks].bincount(minlength=size)
    chosen = true if k is None else ranking.counts.clamp(max=k)
    hits = owner[marks & (ranking.rank < chosen[owner])].bincount(minlength=size).double()
    auc, pooled = _auc(values, marks, owner, size), _auc(values, marks, 0 * owner, 1)[0]
    return GroundTruth(*(v.to(values.dtype) for v in (auc, hits / chosen, hits / true, pooled)))


def _auc(values: Tensor, marks: Tensor, owner: Tensor, size: int) -> Tensor:
    """Mann and Whitney's statistic, with ties counting half."""
    levels = values.unique(return_inverse=True)[1]
    _, group, counts = (owner * len(values) + levels).unique(
        return_inverse=True, return_counts=True
    )
    total, true = owner.bincount(minlength=size), owner[marks].bincount(minlength=size)
    rank = (starts_of(counts) + (counts.double() + 1) / 2)[group] - starts_of(total)[owner]
    wins = sum_by(owner, rank * marks, size) - true * (true.double() + 1) / 2
    return wins / (true * (total - true))


def _flatten(scores: Any, truth: Any) -> tuple[Tensor, Tensor, Tensor, int]:
    """Every scored edge's score, mark and example, and the number of examples."""
    if isinstance(scores, Tensor):
        truth = torch.as_tensor(truth, device=scores.device)
        if truth.shape not in (scores.shape, scores.shape[-1:]) or scores.dim() not in (1, 2):
            raise InputError(
                f"scores have shape {list(scores.shape)}, but truth has {list(truth.shape)}"
            )
        table = torch.atleast_2d(scores) if not scores.is_sparse else scores.coalesce()
        positions = table.indices() if table.is_sparse else torch.ones_like(table).nonzero().T
        values = table.values() if table.is_sparse else table.flatten()
        marks = truth.to_dense().expand(table.shape)[tuple(positions)].bool()
        return values, marks, positions[0], len(table)
    if len(scores) != len(truth) or len(scores) == 0:
        raise InputError(f"scores has {len(scores)} entries, and truth has {len(truth)}")
    if not isinstance(scores, Mapping) and all(map(_are_vectors, scores, truth)):
        values, marks = torch.cat(list(scores)), torch.cat(list(truth))
        counts = torch.tensor([len(own) for own in scores], device=values.device)
        return (
            values,
            marks.to(values.device, torch.bool),
            torch.repeat_interleave(counts),
            len(counts),
        )
    if isinstance(scores, Mapping):
        parts = [_flatten(scores[key], truth[key]) for key in scores]
        owners, size = [part[2] for part in parts], parts[0][3]
    else:
        assert isinstance(scores, Sequence)
        parts = [_flatten(*pair) for pair in zip(scores, truth)]
        if any(part[3] != 1 for part in parts):
            raise InputError("each graph needs one row of scores: choose one target")
        owners, size = [part[2] + number for number, part in enumerate(parts)], len(parts)
    values, marks = (torch.cat(column) for column in list(zip(*parts))[:2])
    return values, marks, torch.cat(owners), size


def _are_vectors(scores: Any, truth: Any) -> bool:
    dense = all(isinstance(each, Tensor) and not each.is_sparse for each in (scores, truth))
    return dense and scores.dim() == 1 and scores.shape == truth.shape
