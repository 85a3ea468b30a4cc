"""Tells which of the fast and exact paths a user's model can take."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from captum_graph._engine import checks, unions
from captum_graph._engine.cropping import NOT_CROPPED
from captum_graph._engine.inputs import Inputs, read_one
from captum_graph._engine.job import Job, open_job
from captum_graph._engine.neighbourhoods import Context
from captum_graph._engine.request import Request, Subject
from captum_graph._engine.runner import RowPerNodeError
from captum_graph.errors import InputError, SlowPathWarning, UnsupportedModelError

_TARGETS = 8


@dataclass(frozen=True)
class ModelReport:
    """What the self-checks found. It prints as a few lines.

    Attributes:
        maskable: Whether masks equal deletion. If not, only methods that really delete edges work.
        batchable: Whether examples can share a pass.
        croppable: Whether a target can run on its neighbourhood. ``None`` for whole graphs.
        hops: How far that neighbourhood reaches.
        reasons: Why, for each of the three that is ``False``.
    """

    maskable: bool
    batchable: bool
    croppable: bool | None = None
    hops: int | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        names = ("maskable", "batchable", *["croppable"] * (self.croppable is not None))
        lines = [f"{n}: no, {self.reasons[n]}" if n in self.reasons else f"{n}: yes" for n in names]
        return "\n".join(lines) + (f", to {self.hops} hops" if self.croppable else "")


def check_model(
    model: Callable[..., Any],
    graph: Any,
    *,
    index: Any = None,
    links: Any = None,
    additional_forward_args: Any = None,
) -> ModelReport:
    """Report whether a model can be masked, batched and cropped on a graph or several, and why not.

    A model with a row per node is tried on a few nodes, unless ``index`` names some.

    Example:
        >>> print(check_model(model, graph))
        maskable: yes
        batchable: yes
    """
    samples = Inputs(graph).samples
    nodes: Any = read_one(samples[0])[1].ends[1].unique() if samples else ()
    if len(nodes) == 0:
        raise InputError("a graph without edges shows nothing about a model: pass one with some")
    request = Request(graph, index, links, additional_forward_args, show_progress=False)
    try:
        with (
            open_job(Subject(model, shares_checks=False), request) as job,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", SlowPathWarning)
            assert job is not None
            return _report(job)
    except RowPerNodeError:
        spread = nodes[:: -(-len(nodes) // _TARGETS)]
        return check_model(model, samples[0], index=spread, additional_forward_args=request.extra)


def _report(job: Job) -> ModelReport:
    reasons, profile, croppable, hops = {}, job.profile, None, None
    for examples in job.examples():
        try:
            if examples.num_units > 0:
                checks.prove_masks(job.runner, profile, examples, "delete")
        except UnsupportedModelError as error:
            reasons["maskable"] = str(error)
        unions.check_unions(job.runner, profile, examples)
    if not profile.batchable:
        reasons["batchable"] = unions.NOT_BATCHED
    if job.focus is not None:
        croppable = profile.context[job.focus.types] is not Context.WHOLE
        hops = profile.reach[job.focus.types].hops if croppable else None
        reasons |= {} if croppable else {"croppable": NOT_CROPPED}
    return ModelReport("maskable" not in reasons, profile.batchable, croppable, hops, reasons)
