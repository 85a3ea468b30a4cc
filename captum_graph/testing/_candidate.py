"""An explainer under test: made and fitted once per model, and called in one way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import hypothesis
from torch import nn

from captum_graph.attr import PoolingAttention
from captum_graph.attr._task_agnostic import TaskAgnosticAttribution
from captum_graph.backend import Backend
from captum_graph.errors import NotFittedError
from captum_graph.testing.models import MotifModel, ProbeModel, planted
from captum_graph.testing.sketch import Sketch

Factory = Callable[[Any], Any]

_TRAINING_GRAPHS = 12


class NotApplicable(Exception):
    """The explainer does not claim what a check tests."""


@dataclass
class Specimen:
    """An explainer, and the model that it was made for."""

    explainer: Any
    model: Any
    target: int

    def __call__(self, inputs: Any, **options: Any) -> Any:
        if isinstance(self.explainer, TaskAgnosticAttribution):
            options["head"] = nn.Identity()  # The model serves as the encoder.
        return self.explainer.attribute(inputs, **{"target": self.target} | options)

    def graph(self, sketch: Sketch) -> Any:
        return sketch.on(self.model.backend)


@dataclass
class Candidate:
    factory: Factory
    backends: Sequence[Backend]
    max_examples: int
    _made: dict[tuple, Specimen] = field(default_factory=dict)

    @cached_property
    def prototype(self) -> Any:
        """An instance to read the explainer's claims from."""
        return self.factory(ProbeModel(self.backends[0]))

    @property
    def levels(self) -> list[str]:
        own = getattr(self.prototype, "level", None)
        levels = [level for level in ("graph", "node") if own in (None, level)]
        if not levels:
            raise NotApplicable(f"there are no checks at level={own!r}")
        return levels

    @property
    def is_binary(self) -> bool:
        return getattr(getattr(self.prototype, "task", None), "name", None) == "binary"

    def specimen(
        self,
        backend: Backend,
        level: Any = None,
        *,
        typed: bool = False,
        motif: bool = False,
        seed: int = 0,
        copy: int = 0,
    ) -> Specimen:
        """``seed`` picks the model's weights, and ``copy`` asks for another explainer of them."""
        level = level or self.levels[0]
        key = (backend, level, typed, motif, seed, copy)
        if key in self._made:
            return self._made[key]
        outputs, pooling = 1 if self.is_binary else 3, isinstance(self.prototype, PoolingAttention)
        numbers = range(100, 100 + _TRAINING_GRAPHS)
        model: nn.Module
        if motif:
            model = MotifModel(backend, level, outputs, pooling)
            training = [backend.from_tensors(s.edge_index, x) for s, x, _ in map(planted, numbers)]
        else:
            options: Any = {"outputs": outputs, "pooling": pooling, "seed": seed}
            model = ProbeModel(backend, level, heterogeneous=typed, **options)
            training = [Sketch.random(number, typed).on(backend) for number in numbers]
        made = Specimen(self.factory(model), model, target=int(self.is_binary))
        if hasattr(made.explainer, "fit"):
            try:
                made(training[0], **where(level, typed, 0))
            except NotFittedError:
                made.explainer.fit(training)
        return self._made.setdefault(key, made)

    def for_all(self, strategy: Any, holds: Callable[[Any], None]) -> None:
        """Raise AssertionError, with the smallest value for which ``holds`` raises."""
        failures: list[tuple[Any, Exception]] = []

        @hypothesis.settings(
            max_examples=self.max_examples,
            deadline=None,
            derandomize=True,
            database=None,
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(strategy)
        def run(value: Any) -> None:
            try:
                holds(value)
            except Exception as error:
                failures.append((value, error))
                raise

        try:
            run()
        except Exception:
            if not failures:
                raise
            # A fault that comes and goes is not shrunk, so the last need not be the smallest.
            value, error = min(reversed(failures), key=lambda failure: len(repr(failure[0])))
            if isinstance(error, NotImplementedError):
                raise error from None
            raise AssertionError(f"{describe(error)}\nSmallest input: {value!r}") from error


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"


def where(level: str, typed: bool, nodes: Any) -> dict[str, Any]:
    """The arguments that name target nodes, if the level has any."""
    return {} if level == "graph" else {"index": ("a", nodes) if typed else nodes}
