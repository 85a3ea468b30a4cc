"""Colours and axes that all pictures share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from captum_graph.errors import InputError

# Blue against orange stays distinct with the common kinds of colour blindness.
_OPPOSES, _NEUTRAL, _SUPPORTS = "#3b8fd4", "#f7f7f7", "#f26a0f"
OUTLINE = "#8c8c8c"

CATEGORIES = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#8c8c8c",
    "#000000",
)
"""Okabe and Ito's colours."""

MARKERS = "osD^vpPXh"


class ColourScale:
    """Diverging about 0 if any score is negative, else from the lowest score to the highest."""

    def __init__(self, scores: Sequence[float]) -> None:
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import LinearSegmentedColormap, Normalize

        if not all(map(math.isfinite, scores)):
            raise InputError("scores hold NaN or infinity")
        low, high = min(scores, default=0.0), max(scores, default=0.0)
        colours = [_NEUTRAL, _SUPPORTS]
        if low < 0:
            high = max(-low, high)
            low, colours = -high, [_OPPOSES, *colours]
        elif low == high:
            low, high = 0.0, high or 1.0
        palette = LinearSegmentedColormap.from_list("scores", colours)
        self._mapping = ScalarMappable(Normalize(low, high), palette)

    def __call__(self, score: Any) -> Any:
        return self._mapping.to_rgba(score)

    def add_legend(self, ax: Any, label: str = "score") -> None:
        """``ax`` may be an array of axes."""
        np.ravel(ax)[0].figure.colorbar(self._mapping, ax=ax, shrink=0.7, label=label)


def add_key(ax: Any, handles: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    """A legend whose names are plain text, even with dollar signs or a leading underscore."""
    legend = ax.legend(handles, [" "] * len(handles), frameon=False, fontsize="small", **options)
    for text, name in zip(legend.get_texts(), names):
        text.set(text=str(name), parse_math=False)


def axes_or_new(ax: Any, title: str | None) -> Any:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    if title is not None:
        ax.set_title(title, parse_math=False)  # A dollar sign in a name is just that.
    return ax
