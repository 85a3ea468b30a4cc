"""Several explainers in one table."""

from __future__ import annotations

import html
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.noise import Noise
from captum_graph._engine.tasks import TaskName
from captum_graph.attr._base import PlainAttribution
from captum_graph.attr._task_agnostic import TaskAgnosticAttribution
from captum_graph.errors import InputError
from captum_graph.metrics._fidelity import characterisation, fidelity
from captum_graph.metrics._trials import Setting

_COLUMNS = ("fidelity+", "fidelity-", "characterisation", "seconds")


@dataclass(frozen=True)
class Comparison:
    """Means over the examples, by explainer and column. It prints as a table."""

    rows: dict[str, dict[str, float]]

    def __getitem__(self, name: str) -> dict[str, float]:
        return self.rows[name]

    def _cells(self) -> list[list[str]]:
        body = [[name, *(f"{row[c]:.3f}" for c in _COLUMNS)] for name, row in self.rows.items()]
        return [["explainer", *_COLUMNS], *body]

    def __repr__(self) -> str:
        cells = [[re.sub(r"[\x00-\x1f\x7f]", " ", cell) for cell in line] for line in self._cells()]
        widths = [max(map(len, column)) for column in zip(*cells)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
            for name, *rest in cells
        )

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<td>{html.escape(cell)}</td>" for cell in line) for line in self._cells()
        )
        return (
            '<table class="tex2jax_ignore">'
            + "".join(f"<tr>{line}</tr>" for line in lines)
            + "</table>"
        )


class _Random(PlainAttribution):
    additive = False
    single_pass = True

    def _explain(self, chunk: Chunk) -> Tensor:
        # Each example draws its own stretch of one stream.
        place = chunk.variables.place + 7919 * (chunk.owner + chunk.start)
        draws = Noise(0, place % 2**20, chunk.inputs.dtype).uniform(range(len(chunk.goals())))
        return draws.to(chunk.inputs.dtype)


def compare(
    model: Callable[..., Any],
    inputs: Any,
    explainers: Sequence[Any] | Mapping[str, Any],
    *,
    task: TaskName,
    head: Callable[..., Tensor] | None = None,
    fraction: float = 0.1,
    k: int | None = None,
    **setting: Unpack[Setting],
) -> Comparison:
    """Run explainers on the same examples, and tabulate their fidelity beside a random ranking.

    Args:
        explainers: Attribution objects, already fitted where they need it, or functions from the
            inputs to scores. A dict names the rows.
        head: For the TAGEs among them. ``model`` is then the encoder followed by this head.

    Example:
        >>> table = compare(model, dataset, [Saliency(model), Occlusion(model)], task="multiclass")
        >>> list(table.rows)
        ['Saliency', 'Occlusion', 'Random']
    """
    if isinstance(inputs, Iterator):
        inputs = list(inputs)
    named = dict(explainers) if isinstance(explainers, Mapping) else _named(explainers)
    if "Random" in named:
        raise InputError('the name "Random" is taken by the random ranking')
    call: dict[str, Any] = dict(setting)
    own = {name: call.pop(name) for name in ("probabilities", "undirected") if name in call}
    named["Random"] = _Random(model, task=task, **own)
    rows = {}
    for name, explainer in named.items():
        explain = (
            partial(explainer.attribute, **call) if hasattr(explainer, "attribute") else explainer
        )
        if isinstance(explainer, TaskAgnosticAttribution):
            probabilities = own.get("probabilities", False)
            explain = partial(explain, head=head, task=task, probabilities=probabilities)
        start = time.perf_counter()
        scores = explain(inputs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        result = fidelity(model, inputs, scores, task=task, fraction=fraction, k=k, **setting)
        balance = torch.nan if task == "regression" else characterisation(result).mean()
        values = (result.plus.mean(), result.minus.mean(), balance, seconds)
        rows[str(name)] = dict(zip(_COLUMNS, map(float, values)))
    return Comparison(rows)


def _named(explainers: Sequence[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for number, explainer in enumerate(explainers, 1):
        name = getattr(explainer, "__name__", type(explainer).__name__)
        named[f"{name} ({number})" if name in named else name] = explainer
    return named
