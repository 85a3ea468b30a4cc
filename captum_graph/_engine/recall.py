"""Tells whether what the checks found about a model still holds, on a later call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.examples import Examples
from captum_graph._engine.guard import Guard
from captum_graph._engine.reach import Ladder, on_whole_graph
from captum_graph._engine.request import Subject
from captum_graph._engine.rounding import agree
from captum_graph._engine.runner import Runner, private_copy
from captum_graph._engine.survey import Profile, survey
from captum_graph.graph import Graph
from captum_graph.masking.primitives import is_finite

_BY_MODEL: WeakKeyDictionary[Any, dict[Hashable, Profile]] = WeakKeyDictionary()
"""For metrics and new explainers. A profile holds no part of its model, so it dies with it."""

_PER_MODEL = 4
_SMALL = 2**13
"""The most nodes and edges in a witness."""

_SUMMABLE = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_SUMMED = 2**20
"""Of a larger weight, only so many values are read."""


def profile_of(
    subject: Subject, runner: Runner, sample: Graph, probe: Callable[[], Examples]
) -> tuple[Profile, Any]:
    """The model's profile on such graphs. If it is new, also the model's output on the probe."""
    guard, key, output = runner.guard, _key(subject, runner, sample), None
    visible = len(guard.modules)
    for module in subject.hidden:
        guard.adopt(module)
    shares = subject.shares_checks and isinstance(subject.model, (nn.Module, FunctionType))
    shared = _BY_MODEL.setdefault(subject.model, {}) if shares and key is not None else None
    profile = own = subject.profiles.get(key)
    # Whatever led to a warning is looked into again.
    if own is None and shared and key in shared and not shared[key].warned:
        profile = shared[key]
    if (
        profile is None
        or profile.stamp != _stamp(guard, visible)
        or not (own or _repeats(runner, profile))
    ):
        guard.protect(parameters=True)  # If it writes to one, its stamp will never match again.
        with checked_indices(sample.device):
            profile, output = survey(runner, examples := probe())
        profile.stamp = _stamp(guard, visible)
        if shared is not None and not profile.schema.others:
            with (
                suppress(Exception),
                checked_indices(sample.device),
            ):  # It may be tied to its graph.
                profile.witness = _witness(runner, profile, examples, output)
                shared[key] = profile
            if len(shared) > _PER_MODEL:
                del shared[next(iter(shared))]
    if key is not None:
        subject.profiles[key] = profile
    subject.hidden.update(guard.modules[visible:])
    return profile, output


def _key(subject: Subject, runner: Runner, sample: Graph) -> Hashable:
    """Equal for calls that one profile can serve; ``None`` if an argument could change unseen."""
    if (arguments := runner.binding.key) is None:
        return None
    return (
        (sample.schema, sample.device, torch._C._is_any_autocast_enabled()),
        tuple([(value.dtype, value.shape[1:]) for value in sample.fields.values()]),
        tuple([count == 0 for count in sample.node_counts + sample.edge_counts]),
        (runner.level, arguments, subject.masking, subject.every_edge),
        subject.task if subject.task.probabilities else None,
    )


@torch.no_grad()
def _stamp(guard: Guard, visible: int) -> list[Any]:
    """What differs once the model is trained, set otherwise, or given another part.

    Only the ``visible`` first modules count as parts, since a model may make others in each pass.
    """
    tensors, parts = sorted(guard.tensors(), key=id), guard.modules[:visible]
    # Fused optimisers, and writes to ``.data``, leave a tensor's version as it was.
    sums = [
        _sum(t)
        for t in tensors
        if t.dtype in _SUMMABLE and t.layout is torch.strided and not t.is_meta
    ]
    return [
        [*map(id, parts), *map(id, tensors)],
        guard.settings(parts),
        [tensor._version for tensor in tensors if not tensor.is_inference()],
        torch.stack([s.to(sums[0].device) for s in sums]).nan_to_num().tolist() if sums else None,
    ]


def _sum(weight: Tensor) -> Tensor:
    size = weight.numel()
    return (weight if size <= _SUMMED else weight[:: size // _SUMMED]).sum()


@torch.no_grad()
def _witness(
    runner: Runner, profile: Profile, probe: Examples, output: Any
) -> tuple[Examples, Tensor]:
    graph, types = probe.graph.narrowed(profile.schema), probe.focus_types
    if probe.cost <= _SMALL:
        outputs = runner.rows(output, probe).clone()
    else:
        ladder = Ladder(graph, depth=2)
        graph = ladder.graph
        probe = on_whole_graph(graph, ladder.focus(types) if types else None, types)
        outputs = runner.outputs(probe)
    return replace(probe, graph=private_copy(graph).ownerless()), outputs


@torch.no_grad()
def _repeats(runner: Runner, profile: Profile) -> bool:
    """A model also changes by what no stamp sees, such as a global or a list of options."""
    assert profile.witness is not None
    examples, expected = profile.witness
    runner.guard.protect(parameters=False)
    with suppress(Exception):
        outputs = runner.outputs(examples)
        return torch.equal(outputs, expected) or (
            is_finite(expected) and agree(outputs, expected, coarsest=profile.coarsest)
        )
    return False
