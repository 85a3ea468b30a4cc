"""Refuses work that would not fit in memory, before it starts."""

from __future__ import annotations

from functools import cache

import psutil
import torch

from captum_graph._engine.survey import Profile
from captum_graph.errors import TooLargeError

_SURELY_FREE = 2**28


@cache
def keep_freed_blocks() -> None:
    """Let glibc reuse what one pass frees for the next, which saves up to half of a step's time.

    It returns memory to the system beyond twice the largest block, up to 32 MiB, that it has seen
    freed. Else every pass would fault its pages in anew.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def fits(needed: float, device: torch.device) -> bool:
    return needed < _SURELY_FREE or needed < free_memory(device)


def check_fits(what: str, needed: float, device: torch.device, advice: str) -> None:
    if not fits(needed, device):
        raise TooLargeError(
            f"{what} would need about {needed / 2**30:.1f} GiB, but "
            f"{free_memory(device) / 2**30:.1f} GiB are free. {advice}"
        )


def pass_bytes(profile: Profile, rows: int) -> float:
    return 3 * rows * profile.bytes_per_row  # Forward, masked copies and backward.


def check_pass(profile: Profile, rows: int, device: torch.device, what: str = "one pass") -> None:
    check_fits(
        f"{what}, with {rows:,} nodes and edges,",
        pass_bytes(profile, rows),
        device,
        "Lower internal_batch_size if you set it; else leave this example out, or sample its "
        "neighbourhood first (NeighborLoader, dgl.sampling)",
    )
