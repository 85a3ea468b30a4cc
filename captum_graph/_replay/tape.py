"""A straight-line program of pure torch calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Step:
    """One call, which also stands for its result. Arguments are earlier steps or constants."""

    func: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None

    @property
    def name(self) -> str:
        return self.func.__name__

    def sources(self) -> list[Step]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Step)]


def is_position_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1 and value.dtype == torch.long


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (tuple, list)):
        for branch in tree:
            yield from leaves(branch)
    elif isinstance(tree, dict):
        yield from leaves(tuple(tree.values()))
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(function, branch) for branch in tree])
    if type(tree) is dict:
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    return function(tree)


@dataclass
class Tape:
    input: Step
    output: Step

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that the output needs, each after its sources."""
        ordered: list[Step] = []
        seen = {self.input}
        stack = [(self.output, False)]
        while stack:
            step, ready = stack.pop()
            if ready:
                ordered.append(step)
            elif step not in seen:
                seen.add(step)
                stack.append((step, True))
                stack.extend((source, False) for source in step.sources())
        return ordered

    @cached_property
    def _schedule(self) -> dict[Step, tuple[list[Step], bool]]:
        """Per step: the results that it is the last to use, and whether none of its is nested."""
        schedule: dict[Step, tuple[list[Step], bool]] = {
            step: ([], len(step.sources()) == sum(type(arg) is Step for arg in step.args))
            for step in self.steps
        }
        last = {source: step for step in self.steps for source in step.sources()}
        for source, step in last.items():
            schedule[step][0].append(source)
        return schedule

    def rewritten(self, rewrite: Callable[[Step], Step]) -> Tape:
        """Pass each step, with its sources already rewritten, through ``rewrite``."""
        done = {self.input: self.input}

        def current(leaf: Any) -> Any:
            return done[leaf] if isinstance(leaf, Step) else leaf

        for step in self.steps:
            args, kwargs = map_leaves(current, (step.args, step.kwargs))
            done[step] = rewrite(Step(step.func, args, kwargs, step.shape, step.dtype))
        return Tape(self.input, done[self.output])

    @torch.no_grad()
    def trace(
        self, point: Tensor, given: Callable[[Step], Any] = lambda step: None
    ) -> dict[Step, Any]:
        """The result of every step, except where another is ``given``."""
        values = {self.input: point}
        for step in self.steps:
            value = given(step)
            values[step] = _run(step, values) if value is None else value
        return values

    def __call__(self, point: Tensor) -> Tensor:
        values = {self.input: point}
        for step, (finished, flat) in self._schedule.items():
            if flat:
                args = [values[arg] if type(arg) is Step else arg for arg in step.args]
                values[step] = step.func(*args, **step.kwargs)
            else:
                values[step] = _run(step, values)
            for source in finished:
                del values[source]
        return values[self.output]


def _run(step: Step, values: dict[Step, Any]) -> Any:
    def value(leaf: Any) -> Any:
        return values[leaf] if type(leaf) is Step else leaf

    args, kwargs = map_leaves(value, (step.args, step.kwargs))
    return step.func(*args, **kwargs)
