"""Turns whatever the user passed into a stream of validated graphs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from captum_graph._engine.binding import Binding, constant, parameters_of
from captum_graph._engine.loaders import behind_loader, shuffles
from captum_graph._engine.shelves import unions_from
from captum_graph._engine.strays import Needed, Strays
from captum_graph._engine.validation import check_finite, validated_union
from captum_graph.backend import Backend, Shelf, backend_for, backend_named
from captum_graph.errors import InputError
from captum_graph.graph import Field, Graph, Schema

_SAMPLES = 8


class Inputs:
    """One graph or batch (``single``), or any iterable of them."""

    def __init__(self, given: Any, ordered: bool = True) -> None:
        if ordered and shuffles(given):
            raise InputError(
                "the loader shuffles, so scores could not be matched to graphs: "
                "pass shuffle=False, or the dataset itself"
            )
        self.single = is_one_graph(given)
        self._items = [given] if self.single else given
        if isinstance(given, (str, bytes, dict, Tensor)) or not (
            isinstance(self._items, Iterable) or hasattr(given, "__getitem__")
        ):
            raise InputError(
                "inputs must be a PyG or DGL graph, or a list, dataset or loader of them, "
                f"not {type(given).__name__}"
            )
        natives = map(_graph_in, self._items)
        self.samples = list(islice(natives, _SAMPLES))
        self._unread: Iterator[Any] | None = chain(self.samples, natives)

    @property
    def backend(self) -> Backend:
        backend = backend_for(self.samples[0])
        assert backend is not None
        return backend

    @property
    def rereadable(self) -> bool:
        return isinstance(self._items, Sized)

    @property
    def expected_graphs(self) -> int | None:
        """For the progress bar."""
        items = self._items.dataset if isinstance(self._items, data.DataLoader) else self._items
        return len(items) if isinstance(items, Sized) and not self.single else None

    def natives(self) -> Iterator[Any]:
        natives, self._unread = self._unread or map(_graph_in, self._items), None
        return natives

    def blocks(
        self, schema: Schema, read: Collection[Field], budget: int, needed: Needed
    ) -> Iterator[Graph]:
        """Unions of consecutive items, of about ``budget`` nodes and edges, with no small rest."""
        items = behind_loader(self._items)
        many = budget > 0 and (self.expected_graphs or 0) >= _SAMPLES
        shelf = _shelf(self.backend, items, schema) if many else None
        if shelf is None:
            yield from self._read_blocks(schema, read, budget, needed)
            return
        for run, block in unions_from(shelf, schema, budget):
            if block is None:  # Reading each graph names the fault.
                natives = (_graph_in(items[number]) for number in run)
                graphs = [read_detached(self.backend, native, schema) for native in natives]
                block = validated_union(graphs, (), run.start)
            check_finite(block, read, run.start)
            yield block

    def _read_blocks(
        self, schema: Schema, read: Collection[Field], budget: int, needed: Needed
    ) -> Iterator[Graph]:
        backend, position = self.backend, 0
        strays = Strays(backend, self.samples[0], needed)
        pending: list[Graph] = []
        totals = [0]
        for native in self.natives():
            if not isinstance(native, backend.graph_classes):
                raise InputError(f"inputs mix {type(native).__name__} with other kinds of graph")
            if strays.is_new(native):
                strays.check(native, position + sum(each.num_graphs for each in pending))
            pending.append(graph := read_detached(backend, native, schema))
            totals.append(totals[-1] + graph.num_nodes + graph.num_edges)
            if totals[-1] - totals[0] >= 1.5 * budget:
                count = bisect_left(totals, totals[0] + budget, lo=1)
                yield (block := validated_union(pending[:count], read, position))
                position += block.num_graphs
                del pending[:count], totals[:count]
        if pending:
            yield validated_union(pending, read, position)


def _shelf(backend: Backend, items: Any, schema: Schema) -> Shelf | None:
    if schema.heterogeneous or schema.others:
        return None
    if type(items) is data.Subset and isinstance(items.dataset, list):
        items = [items.dataset[number] for number in items.indices]
    if isinstance(items, list):
        if not isinstance(items[0], backend.graph_classes):
            items = list(map(_graph_in, items))
        if len(set(map(type, items))) > 1 or len(set(map(backend.attribute_names, items))) > 1:
            return None
    return backend.shelf(items, schema)


def read_detached(backend: Backend, native: Any, schema: Schema) -> Graph:
    graph = backend.read(native, schema)
    for field, values in graph.fields.items():
        if values.requires_grad:
            graph.fields[field] = values.detach()
    return graph


def read_one(value: Any, check_features: bool = False) -> tuple[Backend, Graph]:
    """One graph or batch, for work that needs no model."""
    native = _graph_in(value)
    backend = backend_for(native)
    assert backend is not None
    graph = read_detached(backend, native, backend.describe([native]))
    return backend, validated_union([graph], usual_features(backend, graph) * check_features)


def usual_features(backend: Backend, graph: Graph | Schema) -> list[Field]:
    """The fields with the library's first name for features, which any model is taken to read."""
    return [field for field in graph.fields if field.name in backend.feature_names[field.side][:1]]


def is_one_graph(value: Any) -> bool:
    """A graph, a batch, or a tuple such as ``(smiles, graph, label)``."""
    if not isinstance(value, tuple) or len(value) < 2:
        return backend_for(value) is not None
    return sum(backend_for(part) is not None for part in value) == 1


def _graph_in(item: Any) -> Any:
    parts = item if isinstance(item, (tuple, list)) else (item,)
    graphs = [part for part in parts if backend_for(part) is not None]
    if len(graphs) != 1:
        raise InputError(
            f"each item of inputs must be, or hold, one PyG or DGL graph, but a "
            f"{type(item).__name__} holds {len(graphs)}"
        )
    return graphs[0]


def captum_call(model: Callable[..., Any], x: Tensor, extra: Sequence[Any]) -> tuple[Any, Binding]:
    """The graph behind ``attribute(x, additional_forward_args=...)``, and how to pass it on."""
    names = [p.name for p in parameters_of(model) if p.kind != p.VAR_POSITIONAL][1:]
    names += [f"argument {number}" for number in range(len(names), len(extra))]
    arguments = dict(zip(names, extra))
    backend = next(filter(None, map(backend_for, extra)), None)
    backend = backend or backend_named("torch_geometric")
    assert backend is not None
    native, getters = backend.from_arguments(x.detach(), arguments)
    rest = [getters.get(name, constant(value)) for name, value in arguments.items()]
    left = [... if name in getters else value for name, value in arguments.items()]
    return native, Binding([getters["x"], *rest], {}, [..., *left])


def as_ids(value: Any, name: str, device: torch.device) -> Tensor:
    """Read ``index=``, ``links=`` or ``target=`` as whole numbers."""
    try:
        ids = torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be made of integers, not {value!r}") from error
    if ids.is_floating_point() and (ids != ids.round()).any():
        raise InputError(f"{name} must be made of integers, not {value!r}")
    return ids.long()
