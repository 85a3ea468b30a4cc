"""Records a model's pass, and shows that the replay equals it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from captum_graph._engine.checks import chance, warn_once
from captum_graph._engine.job import Job
from captum_graph._engine.survey import Profile
from captum_graph._replay import Tape, optimise, record
from captum_graph.errors import CaptumGraphError

Model = Callable[[Tensor], Tensor]


def checked_replay(job: Job, model: Model, point: Tensor, expected: Tensor) -> Model | None:
    """A quicker ``model``, if it too gives what is ``expected`` at ``point``."""
    profile = job.profile
    with or_plain_passes(profile):
        if (recorded := record_near(job, model, point)) is None:
            return None
        tape = optimise(recorded)
        with torch.no_grad():  # Each is checked, since its size decides which rewrites apply.
            profile.replayable = job.runner.agree(tape(point), expected)
        if profile.replayable:
            return tape if profile.replays_delete else lambda at: (tape if at.all() else model)(at)
    return None


def record_near(job: Job, model: Model, point: Tensor) -> Tape | None:
    """Recorded at another point, so that the model's own outputs can put the tape to the test."""
    other = point * chance(len(point), 0, point.device).to(point.dtype)
    tape, profile = record(model, other) if len(point) > 0 else None, job.profile
    if tape is not None and job.runner.leaves_edges_out and profile.replays_delete:
        halved = point * (chance(len(point), 1, point.device) < 0.5)
        with torch.no_grad():  # The tape keeps those edges, with weight 0.
            profile.replays_delete = job.runner.agree(tape(halved), model(halved))
    return tape


@contextmanager
def or_plain_passes(profile: Profile) -> Iterator[None]:
    """A call of the model's that a rewrite trips over ends the replays, and not the job."""
    try:
        yield
    except (torch.cuda.OutOfMemoryError, CaptumGraphError):
        raise
    except Exception as error:
        profile.replayable = False
        warn_once(
            profile,
            "the model runs at every step, because its pass could not be replayed "
            f"({type(error).__name__}: {error}). The scores are the same",
        )
