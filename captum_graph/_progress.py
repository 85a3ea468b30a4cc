"""The progress bar of all long work."""

from __future__ import annotations

import warnings

from tqdm import TqdmWarning

with warnings.catch_warnings():
    # In a notebook without widgets, tqdm complains, and then draws its bar as text.
    warnings.simplefilter("ignore", TqdmWarning)
    from tqdm.auto import tqdm


def progress(total: int | None, unit: str, shown: bool | None) -> tqdm:
    """By default the bar shows after two seconds, and only on a terminal or in a notebook."""
    return tqdm(
        total=total,
        unit=unit,
        disable=None if shown is None else not shown,
        delay=0 if shown else 2,
        leave=bool(shown),
    )
