"""The second stage: heads on a frozen encoder's embeddings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._engine.guard import guarded, seeded
from captum_graph._engine.tasks import Task, TaskName, check_positive
from captum_graph._training import minimise
from captum_graph.errors import InputError
from captum_graph.nn._feed import Feed

_ROWS_PER_PASS = 2**14
_BATCH = 256


def embed(encoder: Callable[..., Any], graphs: Any) -> Any:
    """The encoder's rows for all the graphs, in order, in eval mode and without gradients.

    Example:
        >>> embed(encoder, dataset).shape[0] == len(dataset)
        True
    """
    with guarded(gradients=False) as guard, guard.watching():
        guard.adopt(encoder)
        devices = (p.device for module in guard.modules for p in module.parameters())
        feed = Feed(graphs, next(devices, None), ordered=True)
        parts = [feed.call(encoder, feed.on_device(b)) for b in feed.blocks(_ROWS_PER_PASS)]
    if isinstance(parts[0], Mapping):
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    return torch.cat(parts)


def train_head(
    embeddings: Tensor,
    labels: Any,
    *,
    task: TaskName,
    hidden: int | None = 128,
    steps: int = 500,
    lr: float = 3e-3,
    weight_decay: float = 1e-3,
    seed: int = 0,
    show_progress: bool | None = None,
) -> nn.Module:
    """Train an MLP from embeddings to logits, or to values for regression. It is in eval mode.

    Args:
        labels: One row per embedding: a class, 0 or 1, a 0 or 1 per label, or values. NaN marks
            a missing one, and so does -1 among classes.
        hidden: The width of the hidden layer. ``None`` gives a linear probe.

    Example:
        >>> labels = torch.tensor([graph.num_nodes > 8 for graph in dataset])
        >>> size_head = train_head(embed(encoder, dataset), labels, task="binary", steps=20)
    """
    Task(task).required("train_head")
    check_positive("steps", steps)
    check_positive("lr", lr, float)
    embeddings = torch.as_tensor(embeddings)
    if embeddings.dim() != 2 or not embeddings.isfinite().all():
        raise InputError("embeddings must be a finite [rows, width] tensor")
    with seeded(seed):
        labels = _read_labels(labels, embeddings, task)
        labelled = ~labels.isnan().all(1)
        rows, labels = embeddings.detach()[labelled], labels[labelled]
        # Training sees standardised values, and the scales are folded into the weights after it.
        rows, row_mean, row_scale = _standardised(rows)
        if task == "regression":
            labels, label_mean, label_scale = _standardised(labels)
        outputs = max(int(labels.max()) + 1, 2) if task == "multiclass" else labels.shape[1]
        head: Any = _mlp(rows.shape[1], hidden, outputs).to(rows)

        def loss(_: float) -> Tensor:
            chosen = torch.randint(len(rows), (_BATCH,)) if len(rows) > _BATCH else slice(None)
            return _error(head(rows[chosen]), labels[chosen], task)

        minimise(head, loss, steps, lr, show_progress, weight_decay=weight_decay)
        with torch.no_grad():
            head[0].weight /= row_scale
            head[0].bias -= head[0].weight @ row_mean
            if task == "regression":
                head[-1].weight *= label_scale[:, None]
                head[-1].bias.mul_(label_scale).add_(label_mean)
    return head.eval()


def _mlp(inputs: int, hidden: int | None, outputs: int) -> nn.Module:
    if hidden is None:
        return nn.Sequential(nn.Linear(inputs, outputs))
    check_positive("hidden", hidden)
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(0.3), nn.Linear(hidden, outputs)
    )


def _read_labels(given: Any, embeddings: Tensor, task: TaskName) -> Tensor:
    """``[rows, columns]``, with NaN for whatever is missing."""
    labels = torch.as_tensor(given).detach().to(embeddings)
    labels = labels[:, None] if labels.dim() == 1 else labels
    one = task in ("multiclass", "binary")
    if labels.dim() != 2 or len(labels) != len(embeddings) or (one and labels.shape[1] != 1):
        raise InputError(
            f"labels has shape {list(labels.shape)}, but {task} on {len(embeddings)} embeddings "
            f"needs [{len(embeddings)}{'' if one else ', columns'}]"
        )
    if task == "multiclass":
        labels = torch.where(labels == -1, torch.nan, labels)
    known = labels[~labels.isnan()]
    wrong = known.isinf()
    if task != "regression":
        wrong |= (known < 0) | (known != known.round()) | ((known > 1) & (task != "multiclass"))
    if wrong.any():
        raise InputError(
            f"labels holds {float(known[wrong][0]):g}, which {task} has no use for. Classes count "
            "from 0, labels are 0 or 1, and NaN marks a missing one"
        )
    if len(known) == 0:
        raise InputError("all the labels are missing")
    return labels


def _standardised(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = values.nanmean(0).nan_to_num()
    scale = (values - mean).square().nanmean(0).sqrt()
    scale = torch.where(scale > 1e-5 * mean.abs(), scale, 1.0)
    return (values - mean) / scale, mean, scale


def _error(outputs: Tensor, labels: Tensor, task: TaskName) -> Tensor:
    if task == "multiclass":
        return F.cross_entropy(outputs, labels[:, 0].long())
    known = ~labels.isnan()
    error: Any = F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits
    errors = error(outputs, labels.nan_to_num(), reduction="none") * known
    # Against the weight decay, many columns must not count for less than one each.
    return errors.sum() / known.sum().clamp(min=1) * labels.shape[1] ** 0.5
