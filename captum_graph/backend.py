"""The protocol that a graph library implements, and the registry of implementations."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.metadata import entry_points
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from captum_graph.errors import InputError
from captum_graph.graph import EdgeType, Field, Graph, Schema, Side
from captum_graph.masking import EdgeMasks

__all__ = ["Backend", "Shelf", "register_backend", "wrapping"]

ENTRY_POINT_GROUP = "captum_graph.backends"
PACKAGES = {"pyg": "torch_geometric", "dgl": "dgl"}

Getter = Callable[[Any], Any]


class Shelf(NamedTuple):
    """Many graphs of one node type and one relation, none of which is a batch.

    Attributes:
        node_counts: Of each graph, on the CPU. ``edge_counts`` likewise.
        take: Copies of a run of graphs' edges and fields, end to end. Each graph's edges still
            count its nodes from 0. If it raises, each of them is read instead.
    """

    node_counts: Tensor
    edge_counts: Tensor
    take: Callable[[slice], tuple[Tensor, dict[Field, Tensor]]]


class Backend(ABC):
    """Translates between one library's graphs and :class:`~captum_graph.graph.Graph`.

    A backend registers under the entry-point group ``captum_graph.backends``, named after the
    top-level package that defines its graph classes. It is imported when such a graph arrives.
    """

    graph_classes: tuple[type, ...]
    """The classes that this backend reads."""

    feature_names: ClassVar[Mapping[Side, Sequence[str]]]
    """The usual names of node and edge features, the likeliest first."""

    example_lambda: str
    """Shown to a user whose model cannot be bound by name."""

    has_own_kernels = False
    """Whether the library aggregates in kernels of its own, which ``masking`` replaces.

    Those cannot be replayed, and may fail on a relation without edges. So recordings, and passes
    on such graphs, run under masks even where no edge is masked.
    """

    @abstractmethod
    def describe(self, samples: Sequence[Any]) -> Schema:
        """Tell the types and fields of a call's graphs from the first few of them."""

    @abstractmethod
    def read(self, native: Any, schema: Schema) -> Graph:
        """View a graph, or a batch, without copying, detaching or changing it."""

    @abstractmethod
    def build(self, graph: Graph, masks: EdgeMasks | None, links: Tensor | None) -> Any:
        """Make the object that the model receives.

        With ``masks``, this runs inside them, and they already follow ``graph.edge_indices``.
        ``links`` are for libraries that keep the node pairs to be scored on the graph.
        """

    @abstractmethod
    def bind(self, schema: Schema, names: Sequence[str], required: int) -> dict[str, Getter]:
        """Say how a built graph fills those of a model's parameters that it can.

        The first ``required`` of ``names`` have no default. A lone parameter gets the graph.
        """

    @abstractmethod
    def from_tensors(self, edge_index: Tensor, x: Tensor, edge_attr: Tensor | None = None) -> Any:
        """A plain graph, with features under the library's usual names."""

    def attribute_names(self, native: Any) -> Hashable:
        """Quick to get, and different for graphs that ``describe`` may find other names on."""
        return None

    def shelf(self, items: Any, schema: Schema) -> Shelf | None:
        """A quicker way than ``read`` to the graphs of a dataset, if there is one.

        A list holds graphs of one class, with the same ``attribute_names``.
        """
        return None

    def only_batches(self, loader: Any) -> bool:
        """Whether one of the library's loaders does nothing to its graphs but batch them."""
        return False

    def from_typed_tensors(self, edges: Mapping[EdgeType, Tensor], x: Mapping[str, Tensor]) -> Any:
        """A heterogeneous graph, if the library has them."""
        raise NotImplementedError(f"{type(self).__name__} has no heterogeneous graphs")

    def from_arguments(
        self, x: Tensor, arguments: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Getter]]:
        """Make a graph of a Captum call's arguments, and say which of them it supplies.

        The graph holds ``x`` under that name, and the getters include one for ``"x"``.
        """
        raise InputError(f"with {type(self).__name__}, pass the graph as inputs, not a tensor")

    def export(self, graph: Graph) -> Any:
        """Make an object for the user, of the kind that ``graph`` was read from."""
        return self.build(graph, None, None)

    def is_message_passing(self, module: nn.Module) -> bool:
        """Whether the module is one of the library's graph layers."""
        return False

    def selection(
        self, module: nn.Module, args: tuple, output: Any
    ) -> tuple[Tensor, Tensor] | None:
        """If this call was a pooling layer's choice: the nodes kept, and all the nodes' scores."""
        return None

    def overrides(self, module: nn.Module) -> dict[str, Any]:
        """Attributes to set on a module while it is explained, such as to bypass a cache."""
        return {}

    def sharing(self) -> AbstractContextManager:
        """For one pass, let layers share work that each would repeat. No result may change."""
        return nullcontext()

    def masking(self, masks: EdgeMasks, modules: Sequence[nn.Module]) -> AbstractContextManager:
        """Route whatever does not reach torch's scatters through ``masks``, for one pass."""
        return nullcontext()


@contextmanager
def wrapping(wrappers: Mapping[tuple[Any, str], Callable], state: Any) -> Iterator[None]:
    """Send this thread's calls of each ``owner.name`` to ``wrapper(state, original, ...)``."""
    thread = threading.get_ident()

    def replacement(wrapper: Callable, original: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:  # A partial would not become a method.
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            return wrapper(state, original, *args, **kwargs)

        return call

    replaced = []
    try:
        for (owner, name), wrapper in wrappers.items():
            original, own = getattr(owner, name), vars(owner).get(name)
            setattr(owner, name, replacement(wrapper, original))
            replaced.append((owner, name, own))
        yield
    finally:
        for owner, name, own in replaced:
            if own is None:  # It was inherited.
                delattr(owner, name)
            else:
                setattr(owner, name, own)


_registered: list[Backend] = []


def register_backend(backend: Backend) -> None:
    """Add a backend that has no entry point."""
    _registered.append(backend)


@cache
def backend_named(package: str) -> Backend | None:
    """The backend registered for the graphs of a top-level package, if any."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=package):
        return entry_point.load()()
    return None


def backend_called(name: str | Backend) -> Backend:
    """The backend that a user names: ``"pyg"``, ``"dgl"``, a package, or the object itself."""
    found = name if isinstance(name, Backend) else backend_named(PACKAGES.get(name, name))
    if found is None:
        raise InputError(f"backend must be one of {', '.join(map(repr, PACKAGES))}, not {name!r}")
    return found


def backend_for(value: Any) -> Backend | None:
    """The backend that reads ``value``, or ``None`` if it is not a graph."""
    for backend in _registered:
        if isinstance(value, backend.graph_classes):
            return backend
    for base in type(value).__mro__:
        named = backend_named(base.__module__.partition(".")[0])
        if named is not None and isinstance(value, named.graph_classes):
            return named
    return None
