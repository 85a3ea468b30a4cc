"""Finds a Ray, or starts a private one."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def connected() -> Iterator[None]:
    """The Ray that the user started or named, or else a local one that ends with the block."""
    import ray

    if ray.is_initialized():
        yield
        return
    settings = {"RAY_USAGE_STATS_ENABLED": "0"}
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        # Without this, Ray swaps the loopback address for the machine's own, and listens on all.
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        patch.dict(os.environ, settings),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", address != "local"),
    ):
        ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
        try:
            yield
        finally:
            ray.shutdown()
