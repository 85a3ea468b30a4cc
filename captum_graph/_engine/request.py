"""What the user asked for: of which model, and on what."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, get_args
from weakref import WeakSet

from torch import nn

from captum_graph._engine.binding import Binding, bind
from captum_graph._engine.runner import Level, Masking
from captum_graph._engine.survey import Profile
from captum_graph._engine.tasks import Task, check_choice, check_positive
from captum_graph._engine.visits import Visit
from captum_graph.backend import Backend
from captum_graph.graph import Schema


@dataclass
class Subject:
    """A model to explain, and what the self-checks have learned about it so far."""

    model: Callable[..., Any]
    masking: Masking = "delete"
    undirected: bool | None = None
    task: Task = field(default_factory=lambda: Task(None))
    every_edge: bool = False
    """Explain every stored edge, whether or not it is in reach."""
    shares_checks: bool = True
    """Whether what was found for other subjects on the same model counts for this one."""
    profiles: dict[Hashable, Profile] = field(default_factory=dict)
    hidden: WeakSet[nn.Module] = field(default_factory=WeakSet)
    """The modules that showed only when the model called them."""
    taps: dict[Hashable, tuple[Profile, Any]] = field(default_factory=dict)
    visit: Visit | None = None
    embeddings: Any = None
    """Kept here by the methods that read them off a whole graph."""
    _bindings: dict[Hashable, Binding] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("masking", self.masking, get_args(Masking))
        check_choice("undirected", self.undirected, (None, True, False))

    def __reduce__(self) -> tuple:
        """A copy has another model, so it starts afresh."""
        return Subject, (self.model, self.masking, self.undirected, self.task, self.every_edge)

    def binding(self, backend: Backend, schema: Schema, extra: tuple, links: bool) -> Binding:
        bindings = {} if extra else self._bindings
        if (found := bindings.get((schema, links))) is None:
            found = bindings[schema, links] = bind(self.model, backend, schema, extra, links)
        return found


@dataclass(frozen=True)
class Request:
    """The arguments that every method and metric shares."""

    inputs: Any
    index: Any = None
    links: Any = None
    additional_forward_args: Any = None
    internal_batch_size: int | None = None
    show_progress: bool | None = None

    def __post_init__(self) -> None:
        if self.internal_batch_size is not None:
            check_positive("internal_batch_size", self.internal_batch_size)

    @property
    def extra(self) -> tuple:
        extra = self.additional_forward_args
        return () if extra is None else extra if isinstance(extra, tuple) else (extra,)

    @property
    def level(self) -> Level:
        return "link" if self.links is not None else "graph" if self.index is None else "node"
