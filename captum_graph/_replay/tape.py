"""A straight-line program of pure torch calls."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

_NESTED = (tuple, list, dict)
_FEW_ROWS = 256
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split")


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

    @property
    def is_short(self) -> bool:
        """Whether it has so few rows that torch's own operations beat any of ours."""
        return not self.shape or self.shape[0] < _FEW_ROWS

    def like(self, func: Callable[..., Any], *args: Any) -> Step:
        """Another call, whose result has this one's shape and type."""
        return Step(func, args, {}, self.shape, self.dtype)

    def sources(self) -> list[Step]:
        given = (*self.args, *self.kwargs.values()) if self.kwargs else self.args
        return [leaf for leaf in leaves(given) if type(leaf) is Step]


def is_position_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1 and value.dtype == torch.long


def gathers_rows(name: str, args: tuple) -> bool:
    """Whether the call looks up rows of a table of real numbers."""
    if name not in ("index_select", "__getitem__") or not is_position_vector(args[-1]):
        return False
    source = args[0]
    along_rows = name == "__getitem__" or (len(args) == 3 and args[1] % source.dim() == 0)
    is_table = source.dim() > 1 and source.numel() > 0 and source.layout == torch.strided
    return along_rows and is_table and source.is_floating_point()


def row_index(index: Any, source: Any) -> Tensor | None:
    """The bin of each row of ``source``, if a scatter's index sends whole rows."""
    if not isinstance(index, Tensor) or len(index) != source.shape[0]:
        return None
    if any(stride and extent > 1 for stride, extent in zip(index.stride()[1:], index.shape[1:])):
        return None
    return index.as_strided(index.shape[:1], index.stride()[:1]).long()


def summing_index(name: str, args: tuple, kwargs: dict) -> Tensor | None:
    """As ``row_index``, if the call adds whole rows of ``args[3]`` to ``args[0]``."""
    if name.removesuffix("_") not in ("scatter_add", "index_add") or len(args) != 4 or kwargs:
        return None
    out, dim, index, source = args
    if len(out.shape) < 2 or dim % len(out.shape) or out.shape[1:] != source.shape[1:]:
        return None
    covered = name.startswith("index") or index.shape == source.shape
    return row_index(index, source) if covered else None


def dimension(step: Step, position: int = 1) -> Any:
    """The call's ``dim``, if it was given."""
    given = step.args[position] if len(step.args) > position else step.kwargs.get("axis")
    return step.kwargs.get("dim", given)


def split_part(step: Step) -> tuple[Step, int, slice] | None:
    """What was split, along which dimension, and where the step lies in it."""
    split = step.args[0] if step.func is operator.getitem else None
    if split is None or split.name not in _SPLITS or len(split.args) < 2:
        return None
    (source, how, *_), dim = split.args, (dimension(split, 2) or 0) % len(step.shape)
    if split.sources() != [source]:
        return None
    parts = split.func(torch.empty(source.shape[dim], device="meta"), how)
    start = sum(map(len, parts[: step.args[1]]))
    return source, dim, slice(start, start + step.shape[dim])


def summed_channels(step: Step) -> Step | None:
    """The product in ``(a * b).sum(-1)``."""
    product = step.args[0] if step.name == "sum" else None
    if not isinstance(product, Step) or product.name != "mul" or len(product.args) != 2:
        return None
    over_last = dimension(step) in (-1, len(product.shape) - 1) and step.shape == product.shape[:-1]
    return product if over_last and step.shape and step.dtype == product.dtype else None


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    for branch in (
        tree.values() if isinstance(tree, dict) else tree if isinstance(tree, _NESTED) else (tree,)
    ):
        if isinstance(branch, _NESTED):
            found += leaves(branch) if branch else ()
        else:
            found.append(branch)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is dict:
        return dict(zip(tree, map_leaves(function, [*tree.values()]))) if tree else {}
    if kind not in _NESTED:
        return function(tree)
    return kind([map_leaves(function, b) if type(b) in _NESTED else function(b) for b in tree])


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
                stack += [(source, False) for source in step.sources()]
        return ordered

    @cached_property
    def last_uses(self) -> dict[Step, list[Step]]:
        """Per step, the results that it is the last to use."""
        found: dict[Step, list[Step]] = {step: [] for step in self.steps}
        last = {source: step for step in self.steps for source in step.sources()}
        for source, step in last.items():
            found[step].append(source)
        return found

    @cached_property
    def _schedule(self) -> list[tuple[Step, list[Step], bool]]:
        """Each step, its last uses, and whether none of its sources is nested."""
        return [
            (step, finished, len(step.sources()) == sum(type(arg) is Step for arg in step.args))
            for step, finished in self.last_uses.items()
        ]

    def rewritten(self, rewrite: Callable[[Step], Step]) -> Tape:
        """Pass each step, with its sources already rewritten, through ``rewrite``."""
        done = {self.input: self.input}

        def current(leaf: Any) -> Any:
            return done[leaf] if type(leaf) is Step else leaf

        for step in self.steps:
            args, kwargs = map_leaves(current, step.args), map_leaves(current, step.kwargs)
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
        for step, finished, flat in self._schedule:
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
