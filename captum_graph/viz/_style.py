"""Colours and axes that all pictures share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from captum_graph.errors import InputError

# Blue against orange stays distinct with the common kinds of colour blindness.
_OPPOSES, _NEUTRAL, _SUPPORTS = "#3b8fd4", "#f7f7f7", "#f26a0f"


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

    def add_legend(self, ax: Any) -> None:
        ax.figure.colorbar(self._mapping, ax=ax, shrink=0.7, label="score")


def axes_or_new(ax: Any, title: str | None) -> Any:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    if title is not None:
        ax.set_title(title, parse_math=False)  # A dollar sign in a name is just that.
    return ax
