"""What is explained: one number per example, picked from the model's outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from captum_graph._engine.inputs import as_ids
from captum_graph.errors import InputError
from captum_graph.masking.primitives import is_finite

TaskName = Literal["multiclass", "binary", "multilabel", "regression"]


def check_choice(name: str, value: Any, allowed: Any) -> None:
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def check_positive(name: str, value: Any, kind: Any = int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, kind)) or not value > 0:
        what = "integer" if kind is int else "number"
        raise InputError(f"{name} must be a positive {what}, not {value!r}")


def check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"{name} must lie between 0 and 1, not {value!r}")


@dataclass(frozen=True)
class Task:
    """What a model's outputs mean. By the time a goal sees them, probabilities are logits."""

    name: TaskName | None
    probabilities: bool = False

    def __post_init__(self) -> None:
        if self.name is not None:
            check_choice("task", self.name, get_args(TaskName))
        if self.probabilities and self.name in (None, "regression"):
            raise InputError(f"probabilities=True needs a classification task, not {self.name!r}")

    def required(self, by: str) -> Task:
        if self.name is None:
            kinds = ", ".join(map(repr, get_args(TaskName)))
            raise InputError(f"{by} needs to know what the outputs mean: pass task= one of {kinds}")
        return self

    def check(self, outputs: Tensor) -> None:
        columns = outputs.shape[-1]
        if self.name == "binary" and columns != 1:
            raise InputError(
                f'task="binary" needs one output per example, but the model gives {columns}: '
                'use "multiclass" or "multilabel"'
            )
        if self.name == "multiclass" and columns < 2:
            raise InputError('task="multiclass" needs a column per class; for one use "binary"')
        if not is_finite(outputs):
            raise InputError("the model's output holds NaN or infinity on the unchanged graph")

    def choices(self, outputs: Tensor) -> int:
        return 2 if self.name == "binary" else outputs.shape[-1]

    def predicted(self, outputs: Tensor) -> Tensor:
        if self.name == "binary":
            return (outputs[:, 0] > 0).long()
        if self.name in ("multilabel", "regression") and outputs.shape[-1] > 1:
            raise InputError(
                f"the model has {outputs.shape[-1]} {self.name} outputs: "
                'choose one with target=, or pass target="all"'
            )
        return outputs.argmax(-1)


@dataclass(frozen=True)
class Goal:
    """One target per row of outputs."""

    task: Task
    target: Tensor

    def __call__(self, logits: Tensor) -> Tensor:
        """The target's log-odds, or its raw column: ``[..., rows, columns] -> [..., rows]``."""
        if self.task.name == "binary":
            return logits[..., 0] * (2 * self.target - 1)
        column = self.target.unsqueeze(-1)
        if column.shape[:-1] != logits.shape[:-1]:
            logits, column = torch.broadcast_tensors(logits, column)
            column = column[..., :1]
        chosen = logits.gather(-1, column).squeeze(-1)
        if self.task.name == "multiclass" and logits.shape[-1] == 2:
            return chosen - logits.gather(-1, 1 - column).squeeze(-1)
        if self.task.name == "multiclass":
            return chosen - logits.scatter(-1, column, -torch.inf).logsumexp(-1)
        return chosen

    @property
    def is_regression(self) -> bool:
        return self.task.name == "regression"


class Targets:
    """The user's ``target=``, handed out to consecutive examples."""

    def __init__(self, task: Task, target: Any) -> None:
        self.task = task
        self.all = isinstance(target, str)
        if self.all:
            check_choice("target, as a string,", target, ("all",))
        self._given = None
        if target is not None and not self.all:
            self._given = as_ids(target, "target", torch.device("cpu"))
            if self._given.squeeze().dim() > 1:
                shape = tuple(self._given.shape)
                raise InputError(f"target must be an int or one per example, not shape {shape}")
            self._given = self._given.flatten()

    def check_count(self, examples: int, final: bool = True) -> None:
        given = 1 if self._given is None else len(self._given)
        if given != 1 and (given < examples or (final and given > examples)):
            count = examples if final else f"at least {examples}"
            raise InputError(f"target has {given} entries, but there are {count} examples")

    def goals(self, outputs: Tensor, start: int) -> list[Goal]:
        """The goals of the examples from number ``start`` on, whose outputs these are."""
        self.task.check(outputs)
        rows, choices = len(outputs), self.task.choices(outputs)
        if self.all:
            every = torch.arange(choices, device=outputs.device)
            return [Goal(self.task, target.expand(rows)) for target in every]
        if self._given is None:
            return [Goal(self.task, self.task.predicted(outputs))]
        outside = self._given[(self._given < 0) | (self._given >= choices)]
        if len(outside) > 0:
            raise InputError(f"target {int(outside[0])} is out of the range 0 to {choices - 1}")
        self.check_count(start + rows, final=False)
        mine = self._given.expand(rows) if len(self._given) == 1 else self._given[start:][:rows]
        return [Goal(self.task, mine.to(outputs.device))]
