"""Switches each variable alone, and computes only what lies within its reach."""

from __future__ import annotations

import math
from contextlib import suppress

import torch
from torch import Tensor

from captum_graph._engine.checks import chance
from captum_graph._engine.chunk import Chunk
from captum_graph._engine.replays import or_plain_passes, record_near
from captum_graph._engine.tasks import Goal
from captum_graph._ragged import rank_within
from captum_graph._replay.incremental import Incremental, NotLocalError
from captum_graph.masking.primitives import is_finite

_LEAST_PASSES = 8
_LEAST_ELEMENTS = 2**23
"""Whole passes, and their rows times the model's width. Fewer would not repay the preparing."""

_MOST_SHARE = 0.55
"""Of the whole passes' cost, where the two ways take equally long. On crops it is twice that."""

_SAMPLE = 64
_ROUND_ELEMENTS = 2**21
_ROUND_KEYS = 2**23
"""A round's largest step stays in the cache. Its turns times the rows fit in 32 MiB, or else in
half of what a pass takes."""

_CHECKED = "local changes"


@torch.no_grad()
def local_drops(chunk: Chunk, baseline: Tensor) -> Tensor | None:
    """``[goals, variables]``: each goal's drop when one variable is set to its baseline.

    ``None`` if whole passes are needed, or would be quicker.
    """
    counts = chunk.owner.bincount(minlength=chunk.size)
    passes = float(counts.double().square().sum()) / max(len(baseline), 1)
    if not _may_pay(chunk, passes):
        return None
    profile, goals, replay = chunk.job.profile, chunk.goals(), None
    with or_plain_passes(profile), suppress(NotLocalError):
        tape = record_near(chunk.job, chunk.plain_model(), chunk.inputs)
        if tape is not None and profile.replays_delete:
            replay = _checked(Incremental(tape, chunk.inputs), chunk, baseline)
    if replay is None:
        profile.local_from = math.inf
        return None
    # In random order, a sample tells the cost of any share, and hubs spread over the rounds.
    order = chance(len(baseline), 0, baseline.device).argsort()
    sample = order[:_SAMPLE]
    cost, largest = replay.measure(_turns(chunk, sample), sample)
    scale, most_share = len(order) / len(sample), _MOST_SHARE * (1 + chunk.job.sizing.crops)
    if scale * cost > most_share * passes * replay.cost:
        profile.local_from = passes
        return None
    keys = int(counts.max()) * replay.longest
    rounds = max(scale * largest / _ROUND_ELEMENTS, keys / max(_ROUND_KEYS, replay.cost / 2))
    drops = baseline.new_zeros(len(goals), len(baseline))
    for variables in order.tensor_split(min(math.ceil(rounds), len(order))):
        _add_drops(drops, chunk, goals, replay, variables.sort().values, baseline)
    return drops if is_finite(drops) else None


def _may_pay(chunk: Chunk, passes: float) -> bool:
    profile = chunk.job.profile
    return (
        passes > max(_LEAST_PASSES, profile.local_from)
        and passes * chunk.examples.cost * profile.width >= _LEAST_ELEMENTS
        and chunk.inputs.is_cpu
        and profile.replayable is not False
        and chunk.masks_follow()
    )


def _checked(replay: Incremental, chunk: Chunk, baseline: Tensor) -> Incremental | None:
    """It must equal the model as it is, and on first use with a variable of each example off."""
    runner, passed = chunk.job.runner, chunk.job.profile.passed
    if not runner.agree(replay.outputs, chunk.outputs):
        return None
    if _CHECKED not in passed:
        present = chunk.variables.place > 0
        (expected,) = chunk.switches(baseline, 1, lambda _: present[None])
        first = (~present).nonzero().squeeze(1)
        rows, outputs = replay(torch.zeros_like(first), first, baseline[first])
        if not runner.agree(replay.outputs.index_copy(0, rows.row, outputs), expected[0]):
            return None
        passed.add(_CHECKED)
    return replay


def _turns(chunk: Chunk, variables: Tensor) -> Tensor:
    """Examples are independent, so one variable of each can share a turn."""
    return rank_within(chunk.owner[variables], chunk.size)


def _add_drops(
    drops: Tensor,
    chunk: Chunk,
    goals: list[Goal],
    replay: Incremental,
    variables: Tensor,
    baseline: Tensor,
) -> None:
    turns = _turns(chunk, variables)
    rows, after = replay(turns, variables, baseline[variables])
    by_turn = turns.new_zeros(int(turns.max()) + 1, chunk.size)
    by_turn[turns, chunk.owner[variables]] = variables
    causes = by_turn[rows.turn, rows.row // (len(replay.outputs) // chunk.size)]
    before = replay.outputs[rows.row]
    for goal, own in zip(goals, drops):
        on_rows = Goal(goal.task, goal.target[rows.row])
        own.index_add_(0, causes, (on_rows(before) - on_rows(after)).to(own))
