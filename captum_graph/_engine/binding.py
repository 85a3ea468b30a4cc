"""Fills a model's parameters from a graph, by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from captum_graph._engine.training_aids import parallelised
from captum_graph.backend import Backend, Getter
from captum_graph.errors import BindingError
from captum_graph.graph import Schema

IMMUTABLE = frozenset({bool, int, float, str, type(None), type(...)})
_LINKS = "edge_label_index"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def parameters_of(model: Any) -> list[Parameter]:
    # The first is what torch.compile wraps.
    for inner in (getattr(model, "_orig_mod", None), parallelised(model)):
        if inner is not None:
            return parameters_of(inner)
    if isinstance(model, torch.jit.ScriptModule):
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return [
            Parameter(a.name, kind, default=None if a.has_default_value() else Parameter.empty)
            for a in model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        ]
    if not callable(model):
        raise BindingError(f"the model must be a module or a function, not {type(model).__name__}")
    function = model.forward if isinstance(model, nn.Module) else model
    return list(inspect.signature(function).parameters.values())


@dataclass
class Binding:
    """Where each argument comes from. A getter receives the built graph; ``None`` is the links.

    Attributes:
        extra: The user's further arguments, with ``...`` for those that the graph has taken over.
        passes_graph: Whether the model has been handed the graph itself, and not just its fields.
    """

    positional: list[Getter | None]
    keywords: dict[str, Getter | None]
    extra: Sequence[Any] = ()
    passes_graph: bool = False

    @property
    def key(self) -> tuple | None:
        """Equal if the model is called alike; ``None`` if an argument could change unseen."""
        plain = all(type(value) in IMMUTABLE for value in self.extra)
        return tuple((type(value), value) for value in self.extra) if plain else None

    def arguments(self, native: Any, links: Tensor | None) -> tuple[list[Any], dict[str, Any]]:
        def value(getter: Getter | None) -> Any:
            found = links if getter is None else getter(native)
            self.passes_graph |= found is native
            return found

        return (
            [value(getter) for getter in self.positional],
            {name: value(getter) for name, getter in self.keywords.items()},
        )


def constant(value: Any) -> Getter:
    return lambda _: value


def bind(
    model: Callable[..., Any], backend: Backend, schema: Schema, extra: Sequence[Any], links: bool
) -> Binding:
    """Bind by name, then give the links and ``extra`` to the parameters that are left."""
    everything = parameters_of(model)
    named = [p for p in everything if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named:
        return Binding([lambda native: native, *map(constant, extra), *[None] * links], {}, extra)
    required = [p.name for p in named if p.default is p.empty]
    names = required + [p.name for p in named if p.name not in required]
    getters: dict[str, Getter | None] = {}
    if links and _LINKS in names:
        getters[_LINKS] = None
    elif links:
        # The last parameter that must be given and that the graph cannot fill, or the very last.
        positional = [p.name for p in named if p.kind in _POSITIONAL][1:]
        filled = backend.bind(schema, names, len(required))
        unfilled = [name for name in positional if name in required and name not in filled]
        by_name = backend.bind(schema, names, 1)
        getters |= {name: None for name in (unfilled or positional)[-1:] if name not in by_name}
    names = [name for name in names if name not in getters]
    getters |= backend.bind(schema, names, sum(name in required for name in names))
    unbound = [p.name for p in named if p.name not in getters]
    getters |= {name: constant(value) for name, value in zip(unbound, extra)}
    surplus = [constant(value) for value in extra[len(unbound) :]]
    missing = [name for name in required if name not in getters]
    if missing:
        fields = sorted({field.name for field in schema.fields})
        raise BindingError(
            f"cannot fill the model's parameter {', '.join(map(repr, missing))} from a graph with "
            f"the fields {fields}. Pass a function of the graph instead of the model, such as "
            f"`{backend.example_lambda}`, or give the value in additional_forward_args"
        )
    if surplus and not any(p.kind == p.VAR_POSITIONAL for p in everything):
        raise BindingError(
            f"additional_forward_args holds {len(extra)} values, but the graph leaves only "
            f"{len(unbound)} of the model's parameters to fill"
        )
    leading: list[Getter | None] = []
    for parameter in named:
        if parameter.kind not in _POSITIONAL or parameter.name not in getters:
            break
        leading.append(getters.pop(parameter.name))
    return Binding(leading + surplus, getters, extra)
