"""Feature bars and fidelity curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, Literal

from torch import Tensor

from captum_graph._engine.tasks import check_choice, check_positive
from captum_graph.errors import InputError
from captum_graph.metrics import FidelityCurve
from captum_graph.viz._style import CATEGORIES, MARKERS, OUTLINE, ColourScale, add_key, axes_or_new


def draw_features(
    scores: Tensor,
    names: Sequence[str] | None = None,
    *,
    top: int = 12,
    title: str | None = None,
    ax: Any = None,
) -> Any:
    """Bars for the ``top`` features by size. Scores ``[..., F]`` are summed over nodes or edges.

    Example:
        >>> ax = draw_features(torch.tensor([0.4, -0.1]), ["carbon", "charge"])
    """
    check_positive("top", top)
    if not isinstance(scores, Tensor) or scores.dim() == 0:
        raise InputError("scores must be a tensor [..., F]; of a list or dict, pass one entry")
    rows = scores.detach().coalesce().values() if scores.is_sparse else scores.detach()
    totals = rows.reshape(-1, rows.shape[-1]).double().sum(0).cpu()
    if names is not None and len(names) != len(totals):
        raise InputError(f"there are {len(names)} names for {len(totals)} features")
    shown = totals.abs().argsort(descending=True, stable=True)[:top].flip(0)
    values, scale = totals[shown].tolist(), ColourScale([0.0, *totals.tolist()])
    ax = axes_or_new(ax, title)
    ax.barh(range(len(shown)), values, color=scale(values), edgecolor=OUTLINE, linewidth=0.5)
    labels = [f"feature {n}" if names is None else str(list(names)[n]) for n in shown.tolist()]
    ax.set_yticks(range(len(shown)), labels, parse_math=False)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("score")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def draw_fidelity_curves(
    curves: Mapping[str, FidelityCurve] | FidelityCurve,
    side: Literal["plus", "minus"] = "plus",
    *,
    title: str | None = None,
    ax: Any = None,
) -> Any:
    """Mean fidelity against sparsity, with a band of one standard error, for each named curve.

    Example:
        >>> from captum_graph.metrics import fidelity_curve
        >>> random = [torch.rand(graph.num_edges) for graph in dataset]
        >>> curve = fidelity_curve(model, dataset, random, task="multiclass")
        >>> ax = draw_fidelity_curves({"Random": curve})
    """
    check_choice("side", side, ("plus", "minus"))
    named = curves if isinstance(curves, Mapping) else {"": curves}
    ax, lines = axes_or_new(ax, title), []
    for curve, colour, marker in zip(named.values(), cycle(CATEGORIES), cycle(MARKERS)):
        values = getattr(curve, side).detach().double().cpu().movedim(-2, 0).flatten(1)
        sparsity, mean = 1 - curve.fractions.double().cpu(), values.mean(1)
        lines += ax.plot(sparsity, mean, color=colour, marker=marker, markersize=4)
        if values.shape[1] > 1:
            error = values.std(1) / values.shape[1] ** 0.5
            ax.fill_between(sparsity, mean - error, mean + error, color=colour, alpha=0.15, lw=0)
    ax.set_xlabel("sparsity (share of edges not selected)")
    ax.set_ylabel(
        {"plus": "fidelity+ (higher is better)", "minus": "fidelity- (lower is better)"}[side]
    )
    ax.spines[["top", "right"]].set_visible(False)
    if isinstance(curves, Mapping):
        add_key(ax, lines, list(named))
    return ax
