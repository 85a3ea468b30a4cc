"""Self-checks: whether the model treats each part of a union as it would alone.

Rounding can tip a choice among equal nodes, as in top-k pooling. So one difference proves
nothing, and is put to a vote.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.checks import MANY_EDGES, chance, deletable
from captum_graph._engine.examples import Examples
from captum_graph._engine.runner import Runner
from captum_graph._engine.survey import Profile, survey_pairs
from captum_graph.masking.primitives import along

NOT_BATCHED = (
    "the model's output for a graph changes when other graphs share its batch, so examples "
    "run one at a time. To regain the speed, pool and normalise per graph, using `batch`"
)
_PAIRS, _VOTERS = 4, 16


@torch.no_grad()
def check_unions(runner: Runner, profile: Profile, examples: Examples) -> bool:
    """Before the first union, try one of two unlike examples."""
    check = "union of several" if examples.size > 1 else "union of copies"
    if not profile.batchable or {check, "union of several"} & profile.passed:
        return profile.batchable
    if runner.level == "rows" or examples.graph.num_graphs != examples.size:
        return False
    sizes, order = examples.edge_owner.bincount(minlength=examples.size).sort(stable=True)
    small = int((sizes < MANY_EDGES).sum())
    places = order.new_tensor(
        [min(examples.size // 4, small), min(3 * examples.size // 4, small + 1)]
    )
    profile.batchable = any(
        _pair_agrees(
            runner, profile, examples, order[(places + seed).clamp(max=examples.size - 1)], seed
        )
        for seed in range(_PAIRS)
    )
    profile.passed.add(check)
    return profile.batchable


def _pair_agrees(
    runner: Runner, profile: Profile, examples: Examples, chosen: Tensor, seed: int
) -> bool:
    for unlike in (_stunted, _thinned):  # Not every model runs on the first.
        with suppress(Exception), checked_indices(chosen.device):
            pair = unlike(examples.select(chosen), seed)
            alone = torch.cat([runner.outputs(part) for part in pair.split(1, 1)])
            if profile.pair_width:
                survey_pairs(runner, profile, pair)
            return runner.agree(runner.outputs(pair), alone)
    return False


def _stunted(pair: Examples, seed: int) -> Examples:
    """In the second example, features are about halved, and no node keeps two edges.

    Real graphs often share their largest degree and feature, which hides a maximum over the batch.
    """
    graph = pair.graph
    fields = dict(graph.fields)
    for field, values in graph.fields.items():
        if values.is_floating_point():
            owner = graph.of_type(field.side, field.type, pair.owner(field.side))
            factors = (1 - chance(len(owner), seed, graph.device) / 10) / (1 + owner)
            fields[field] = values * along(factors.to(values.dtype), 0, values.dim())
    draws = chance(graph.num_edges, seed, graph.device)
    best = draws.new_zeros(graph.num_nodes).scatter_reduce(
        0, graph.ends.flatten(), draws.repeat(2), "amax"
    )
    beaten = (best[graph.ends] > draws).any(0)
    return replace(pair, graph=replace(graph, fields=fields)).without(
        beaten & (pair.edge_owner > 0)
    )


def _thinned(pair: Examples, seed: int) -> Examples:
    return pair.without(deletable(pair, 0.3, seed) & (pair.edge_owner > 0))


@torch.no_grad()
def spot_check_union(runner: Runner, profile: Profile, examples: Examples) -> bool:
    """Whether a graph of this very union gives what it would alone.

    One unusual graph, or the union's size, can switch a branch of the model for all the others.
    """
    if examples.size == 1 or examples.focus is not None:  # Every crop is checked as it is made.
        return True
    together = runner.unchanged(examples)

    def differs(number: Tensor) -> bool:
        alone = runner.outputs(examples.select(number))
        return not runner.agree(together[number], alone, together)

    # The smallest graph in the second half, where more can go wrong. One node shows too little.
    sizes = examples.node_owner.bincount(minlength=examples.size)
    sizes.masked_fill_(sizes < 2, 2 * examples.cost)[: examples.size // 2] += examples.cost
    first, *others = sizes.argsort(stable=True)[:_VOTERS].split(1)
    with suppress(Exception):  # A model may need more than one graph.
        if differs(first) and sum(map(differs, others)) >= 3 * len(others) // 4:
            profile.batchable = False
    return profile.batchable
