"""Refuses a graph with other attributes than the first has, if the model would notice.

All the graphs of a call are built alike, so an attribute that only some have is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from captum_graph.backend import Backend
from captum_graph.errors import InputError
from captum_graph.graph import SIDES, Schema

Needed = Callable[[Any, Schema], Collection[str]]
"""The names of the attributes that the model needs of a user's graph."""


@dataclass
class Strays:
    backend: Backend
    first: Any
    needed: Needed
    _met: set[Any] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._met.add(self.backend.attribute_names(self.first))

    def is_new(self, native: Any) -> bool:
        return self.backend.attribute_names(native) not in self._met

    def check(self, native: Any, number: int) -> None:
        self._met.add(self.backend.attribute_names(native))
        own, usual = (self.backend.describe([graph]) for graph in (native, self.first))
        for graph, schema, other, difference in (
            (native, own, usual, "has {}, which the first one lacks"),
            (self.first, usual, own, "lacks {}, which the first one has"),
        ):
            stray: set[Any] = {t for side in SIDES for t in schema.types(side)}
            stray -= {t for side in SIDES for t in other.types(side)}
            if not stray and (names := {name for _, name in _held(schema) - _held(other)}):
                stray = names.intersection(self.needed(graph, schema))
            if stray:
                raise InputError(
                    f"graph {number} {difference.format(', '.join(sorted(map(repr, stray))))}: "
                    "give all the graphs the same types and attributes, even if empty, or pass "
                    "each kind in a call of its own"
                )


def _held(schema: Schema) -> set[tuple[Any, str]]:
    """Each attribute by its type and its name, whether it was taken for a field or not."""
    fields = {(schema.types(f.side)[f.type], f.name) for f in schema.fields}
    held = fields | set(schema.others)
    return held if schema.heterogeneous else {(None, name) for _, name in held}
