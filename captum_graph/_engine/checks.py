"""Self-checks: masks against real deletion, and torch operations against a library's kernels."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.examples import Examples
from captum_graph._engine.rounding import nearest
from captum_graph._engine.runner import Masking, Runner
from captum_graph._engine.survey import Profile
from captum_graph._ragged import starts_of
from captum_graph.errors import CaptumGraphWarning, SlowPathWarning, UnsupportedModelError

_DELETION_RATES = (0.5, 0.15, 0.85, 0.5, 0.3, 0.7)
MANY_EDGES = 256
"""The checks run on the smallest graphs that have as many."""

_SHOWN = 16
_SMALL_UNION = 2**13
_INSTEAD = (
    "Use a method that deletes edges for real (Occlusion, ShapleyValues, SubgraphX, LinearTAGE), "
    'or explain features with wrt="node_features"'
)


def warn_once(
    profile: Profile, message: str, category: type[CaptumGraphWarning] = SlowPathWarning
) -> None:
    if message not in profile.warned:
        profile.warned.add(message)
        warnings.warn(message, category, stacklevel=2)


def chance(count: int, seed: int, device: torch.device) -> Tensor:
    """Uniform numbers that leave the global generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(count, generator=generator, device="cpu").to(device)


def deletable(examples: Examples, rate: float | Tensor, seed: int) -> Tensor:
    """A random choice among the explained edges."""
    draws = chance(examples.graph.num_edges, seed, examples.graph.device)
    return (draws < rate) & (examples.edge_place >= 0)


def check_masks(runner: Runner, profile: Profile, examples: Examples, masking: Masking) -> None:
    """Raise unless a 0/1 mask equals deletion. Runs again when a new kind of edge turns up."""
    if examples.num_units == 0:
        return
    traits = {
        name: shown for name, shown in _traits(examples).items() if name not in profile.passed
    }
    if not traits:
        return
    examples = _witnesses(examples, [edge for shown in traits.values() for edge in shown])
    if prove_masks(runner, profile, examples, masking, copies=True):
        profile.passed.update(traits)


@torch.no_grad()
def prove_masks(
    runner: Runner, profile: Profile, examples: Examples, masking: Masking, copies: bool = False
) -> bool:
    """The same on just these examples, or ``copies`` of them. Returns whether it is conclusive."""
    with checked_indices(examples.graph.device):
        problem, conclusive = _compare_with_deletion(runner, profile, examples, copies)
        if problem and masking == "message" and _messages_are_covered(runner, profile, examples):
            problem = None
    if problem:
        raise UnsupportedModelError(f"{problem}. {_INSTEAD}")
    if conclusive:
        profile.checked_routes.add(runner.route)
    return conclusive


def _traits(examples: Examples) -> dict[str, list[int]]:
    """What is special about these edges, and for each trait some edges that show it."""
    source, target = examples.graph.ends
    keys, order = examples.graph.sorted_edges
    sizes = {"edges": 1, "several edges": 8, "many edges": MANY_EDGES}
    found: dict[str, list[int]] = {
        name: [] for name, least in sizes.items() if examples.num_units >= least
    }
    if (loops := source == target).any():
        found["loops"] = loops.nonzero()[:_SHOWN, 0].tolist()
    if not (steps := keys.diff()).all():
        found["parallel edges"] = order[(steps == 0).nonzero()[:_SHOWN, 0]].tolist()
    return found


def _witnesses(examples: Examples, edges: list[int]) -> Examples:
    """A few of the examples: enough for many edges, and those that hold some of ``edges``."""
    if examples.graph.num_graphs != examples.size or examples.num_units < 4 * MANY_EDGES:
        return examples
    counts = examples.unit_counts
    enough = (starts_of(counts) < MANY_EDGES) & (counts > 0)
    large = torch.where(counts >= MANY_EDGES, counts, examples.num_units + 1)
    if large.min() < counts[enough].sum():
        enough = torch.arange(examples.size, device=counts.device) == large.argmin()
    special = examples.edge_owner[edges]
    return examples.select(enough.index_fill(0, special, True).nonzero().squeeze(1))


class _Verdict(NamedTuple):
    problem: str | None
    conclusive: bool = True
    """``False`` if no deletion changed the output, as when it is saturated."""


def _compare_with_deletion(
    runner: Runner, profile: Profile, examples: Examples, copies: bool
) -> _Verdict:
    few = examples.size < 4
    trials = len(_DELETION_RATES) if examples.num_units < MANY_EDGES else 2 if few else 1
    scale = examples.known_outputs
    if scale is None and few:
        scale = runner.unchanged(examples)
    separable = copies and runner.level != "rows" and examples.graph.num_graphs == examples.size
    if trials > 1 and separable and profile.batchable and trials * examples.cost <= _SMALL_UNION:
        # Small trials share a pass. If that goes wrong, the union may be to blame.
        with suppress(UnsupportedModelError):
            verdict = _run_trials(runner, profile, examples.repeat(trials), 1, scale)
            if verdict.problem is None:
                return verdict
    return _run_trials(runner, profile, examples, trials, scale)


def _run_trials(
    runner: Runner, profile: Profile, examples: Examples, trials: int, scale: Tensor | None
) -> _Verdict:
    rates = examples.graph.ends.new_tensor(_DELETION_RATES, dtype=torch.float32)
    failure, compared, moved = None, False, scale is None
    for seed in range(trials):
        deleted = deletable(examples, rates[(examples.edge_owner + seed) % len(rates)], seed)
        try:
            with profile.gaps:  # These graphs may take a branch that the survey's did not.
                expected = runner.outputs(examples.without(deleted))
        except Exception as error:
            failure = error
            continue
        run = partial(runner.outputs, examples, (~deleted).to(profile.dtype), sanitise=True)
        size = expected if scale is None else torch.cat([scale, expected])
        agrees = partial(runner.agree, expected=expected, scale=size)
        try:
            masked = nearest(run, expected, agrees)
        except Exception as error:
            return _Verdict(
                f"masks cannot follow this model's edges ({type(error).__name__}: {error})"
            )
        if not agrees(masked):
            gap = float((masked - expected).abs().max())
            return _Verdict(
                f"masks cannot follow this model's edges: a 0/1 mask is off by {gap:.2g} from "
                "really deleting them. The usual causes are aggregation that sorts or steps "
                "through neighbours (median, LSTM), a reduction over all edges at once, and "
                "TorchScript or compiled operators"
            )
        compared = compared or bool(deleted.any())
        if scale is not None and not moved:
            moved = not runner.agree(expected, scale.repeat(len(expected) // len(scale), 1))
    if failure is not None and not compared:
        raise deletion_error(failure) from failure
    return _Verdict(None, moved)


def deletion_error(cause: Exception) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the model fails when edges are deleted ({type(cause).__name__}: {cause}). It must accept "
        "nodes and graphs without edges, and every per-edge tensor must be on the graph, under a "
        "name that starts with 'edge_', so that it loses rows with the edges"
    )


def _messages_are_covered(runner: Runner, profile: Profile, examples: Examples) -> bool:
    """With every message scaled to 0, it must not matter who sent it."""
    graph = examples.graph
    rewired = []
    for index, owner in zip(graph.edge_indices, examples.edge_owner.split(list(graph.edge_counts))):
        shuffled = (owner + chance(len(owner), 0, graph.device).double()).argsort()
        senders = index[0].index_copy(0, owner.argsort(stable=True), index[0, shuffled])
        rewired.append(torch.stack([senders, index[1]]))
    other = replace(examples, graph=replace(graph, edge_indices=tuple(rewired)))
    silent = torch.zeros(graph.num_edges, dtype=profile.dtype, device=graph.device)
    try:
        return runner.agree(
            *(runner.outputs(each, silent, "message") for each in (examples, other))
        )
    except Exception:
        return False


@torch.no_grad()
def check_kernels(runner: Runner, profile: Profile, examples: Examples) -> bool:
    """Whether the library has kernels of its own, and the model gives the same without them."""
    if runner.backend.has_own_kernels and profile.replaces_kernels is None:
        examples = _witnesses(examples, [])
        expected, graph = runner.unchanged(examples), examples.graph
        ones = torch.ones(graph.num_edges, dtype=profile.dtype, device=graph.device)
        profile.replaces_kernels = False
        with suppress(Exception):
            profile.replaces_kernels = runner.agree(
                runner.outputs(examples, ones, "message"), expected
            )
    return bool(profile.replaces_kernels)
