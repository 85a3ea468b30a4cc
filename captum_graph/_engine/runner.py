"""Calls the user's model on graphs that we built."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from captum_graph._engine.binding import Binding
from captum_graph._engine.examples import Examples
from captum_graph._engine.guard import Guard
from captum_graph._engine.probabilities import as_logits
from captum_graph._engine.rounding import agree
from captum_graph._engine.stops import Gaps, WithoutStops
from captum_graph._engine.tasks import Task
from captum_graph._replay.deferred import DeferredGathers
from captum_graph._replay.tape import map_leaves
from captum_graph.backend import Backend
from captum_graph.errors import BindingError, InputError, UnsupportedModelError
from captum_graph.graph import Field, Graph, join
from captum_graph.masking import CodeGates, EdgeMasks

Level = Literal["graph", "node", "link", "rows"]
"""What the model returns a row for. ``"rows"`` is Captum's way: whatever comes, summed."""

Masking = Literal["delete", "message"]

Route = frozenset[tuple[str, str]]
"""Which torch function followed which in a pass. A branch that the model takes shows in it."""

_CONTIGUOUS = torch.contiguous_format
"""Torch's scatters are several times slower on an ``edge_index`` transposed from pairs."""

_FUSED_FROM = 2**19
"""Edges times the model's width. Below it, sorting the edges costs more than fusing saves.

Without a backward pass it takes twice as many.
"""


@dataclass
class Fusing:
    """Defers the gathers of large passes on the CPU, until that once fails on the model."""

    width: int
    works: bool = True

    def run(self, attempt: Callable[[DeferredGathers | None], Any], graph: Graph) -> Any:
        least = _FUSED_FROM if torch.is_grad_enabled() else 2 * _FUSED_FROM
        if self.works and graph.num_edges * self.width >= least and graph.device.type == "cpu":
            deferred = DeferredGathers()
            with suppress(Exception):  # If the fault is not ours, the plain pass raises it.
                output = map_leaves(deferred.resolve, attempt(deferred))
                if not deferred.lost(output):
                    return output
            self.works = False
        return attempt(None)


@dataclass
class Runner:
    model: Callable[..., Any]
    backend: Backend
    binding: Binding
    level: Level
    guard: Guard
    task: Task
    reads_only: bool = False
    """Whether the model is known to leave its input features alone."""
    gaps: Gaps | None = None
    foresees_gradients: bool = False
    """Whether the graphs of plain passes will be trained on, which is too long to do again."""
    fusing: Fusing | None = None
    coarsest: torch.dtype = torch.float64
    passes: int = 0
    """How often the model has been called. Hooks tell by it that a pass has started again."""
    route: Route = frozenset()
    """Of the last pass under masks."""
    leaves_edges_out: bool = False
    """Whether a mask of 0 would have changed that pass's calls."""

    def call(
        self,
        graph: Graph,
        links: Tensor | None = None,
        masks: EdgeMasks | None = None,
        gates: CodeGates | None = None,
        deferred: DeferredGathers | None = None,
    ) -> Any:
        """One pass on the graph as it is. The model may write to it."""
        self.passes += 1
        if masks is None and self.backend.has_own_kernels and 0 in graph.edge_counts:
            masks = EdgeMasks(torch.ones(graph.num_edges, device=graph.device), None, False)
        with ExitStack() as stack:
            stack.enter_context(self.guard.watching())
            stack.enter_context(self.backend.sharing())
            if deferred is not None:
                stack.enter_context(deferred)
            if masks is not None:
                masks.follow(graph.edge_indices)
                stack.enter_context(self.backend.masking(masks, self.guard.modules))
                stack.enter_context(masks)
            native = self.backend.build(graph, masks, links)
            args, kwargs = self.binding.arguments(native, links)
            if gates is not None:
                stack.enter_context(gates)
            if self.gaps is not None and self._may_show_gaps(masks):
                stack.enter_context(self.gaps)
            if self.gaps is not None and self.gaps.stops and torch.is_grad_enabled():
                stack.enter_context(WithoutStops(self.backend, self.guard.tensors()))
            if masks is not None:
                masks.calls.clear()
            output = as_logits(self.task, lambda: self.model(*args, **kwargs))
        if masks is not None:
            self.route = frozenset(pairwise(masks.calls))
            self.leaves_edges_out = masks.leaves_edges_out
        return output

    def _may_show_gaps(self, masks: EdgeMasks | None) -> bool:
        """Whether to watch this pass. Those for a mask's gradient are checked by their route."""
        if not torch.is_grad_enabled():
            return self.foresees_gradients
        return masks is None or not masks.have_gradient

    def on_copy(
        self,
        graph: Graph,
        links: Tensor | None = None,
        masks: EdgeMasks | None = None,
        fields: Mapping[Field, Tensor] | None = None,
        gates: Mapping[Field, Tensor] | None = None,
    ) -> Any:
        """One pass that leaves the graph alone, with fields replaced or gated."""
        shared = self.reads_only and graph.copied and not gates

        def attempt(deferred: DeferredGathers | None) -> Any:
            copy, code_gates = private_copy(graph, fields, shared), None
            if gates:
                code_gates = CodeGates()
                for field, gate in gates.items():
                    code_gates.follow(copy.fields[field], gate)
            versions = [value._version for value in copy.fields.values()]
            output = self.call(copy, links, masks, code_gates, deferred)
            if shared and versions != [value._version for value in copy.fields.values()]:
                raise UnsupportedModelError(
                    "the model writes to its input features on some graphs, but not on others: "
                    "clone them first"
                )
            return output

        return attempt(None) if self.fusing is None else self.fusing.run(attempt, graph)

    def outputs(
        self,
        examples: Examples,
        mask: Tensor | None = None,
        masking: Masking = "delete",
        *,
        fields: Mapping[Field, Tensor] | None = None,
        gates: Mapping[Field, Tensor] | None = None,
        sanitise: bool = False,
    ) -> Tensor:
        """``[examples, columns]``, with one mask value per edge, and fields replaced or gated."""
        weights, scales = (mask, None) if masking == "delete" else (None, mask)
        if (counts := examples.multiplicity) is not None:
            weights = counts * 1.0 if weights is None else counts.to(weights.dtype) * weights
        masks = None
        if weights is not None or scales is not None:
            masks = EdgeMasks(weights, scales, sanitise)
        output = self.on_copy(examples.graph, self.links(examples), masks, fields, gates)
        return self.rows(output, examples)

    def unchanged(self, examples: Examples) -> Tensor:
        """The outputs on the examples as they are, computed once."""
        if (known := examples.known_outputs) is None:
            with torch.no_grad():
                examples.remember(known := self.outputs(examples))
        return known

    def agree(self, actual: Tensor, expected: Tensor, scale: Tensor | None = None) -> bool:
        """Whether two of the model's outputs are equal up to its rounding."""
        return agree(actual, expected, scale, self.coarsest)

    def links(self, examples: Examples) -> Tensor | None:
        return local_focus(examples) if self.level == "link" else None

    def rows(self, output: Any, examples: Examples) -> Tensor:
        """Pick each example's row out of what the model returned."""
        graph, size = examples.graph, examples.size
        if self.level == "node":
            picked = []
            for t, nodes in zip(examples.focus_types, local_focus(examples)):
                table = self.node_table(output, graph, t)
                if len(table) < graph.node_counts[t] and (nodes >= len(table)).any():
                    raise InputError(
                        f"node {int(nodes.max())} has no output: the model returns rows for only "
                        f"the first {len(table)} of {graph.node_counts[t]} nodes"
                    )
                picked.append(table.index_select(0, nodes))
            return join(picked, dim=1)
        output = self.tensor(output)
        if self.level == "rows":
            return _as_rows(output)
        if output.dim() < 2 and size == 1:
            return output.reshape(1, -1)
        if output.dim() == 0 or len(output) != size:
            raise _wrong_rows(self.level, tuple(output.shape), graph, size)
        return _as_rows(output)

    def node_table(self, output: Any, graph: Graph, node_type: int) -> Tensor:
        """The output's rows for the nodes of one type."""
        name, count = graph.schema.node_types[node_type], graph.node_counts[node_type]
        if isinstance(output, Mapping) and graph.schema.heterogeneous:
            if output.get(name) is None:
                raise InputError(f"the model has no output for the node type {name!r}")
            output = output[name]
        table = _as_rows(self.tensor(output))
        if count == 1 and len(table) > 1 and table.shape[1] == 1:
            return table.T  # The model squeezed its only row.
        if len(table) > count or len(table) == graph.num_graphs < count:
            raise InputError(
                f"explaining nodes needs a row per node, but the model returned shape "
                f"{tuple(output.shape)} for {count} nodes"
            )
        return table

    def tensor(self, output: Any) -> Tensor:
        if isinstance(output, Tensor) and output.is_floating_point():
            return output
        if isinstance(output, Mapping) and self.level == "graph":
            hint = "; for a dict by node type, pass index=(node_type, nodes)"
        else:
            hint = ""
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise BindingError(
            f"the model must return a floating-point tensor, not a {kind}. Pass a function that "
            f"picks one, such as `{self.backend.example_lambda}[0]`{hint}"
        )


def private_copy(
    graph: Graph, fields: Mapping[Field, Tensor] | None = None, shared: bool = False
) -> Graph:
    """Models write to their inputs, so each pass gets its own, unless fields can be ``shared``."""
    values = {**graph.fields, **(fields or {})}
    return replace(
        graph,
        edge_indices=tuple(index.clone(memory_format=_CONTIGUOUS) for index in graph.edge_indices),
        fields=values if shared else {field: value.clone() for field, value in values.items()},
    )


def local_focus(examples: Examples) -> Tensor:
    """The target nodes, numbered within their types."""
    assert examples.focus is not None
    offsets = examples.graph.offsets("node")
    return torch.stack([row - offsets[t] for row, t in zip(examples.focus, examples.focus_types)])


def _as_rows(output: Tensor) -> Tensor:
    return output.reshape(-1, 1) if output.dim() < 2 else output.flatten(1)


class RowPerNodeError(InputError):
    @classmethod
    def of(cls, shape: tuple[int, ...]) -> RowPerNodeError:
        return cls(
            f"the model returned shape {shape}, a row per node: say which nodes to explain with "
            'index=, or which links with links= (and level="node" or "link" for a learned '
            "explainer)"
        )


def _wrong_rows(level: Level, shape: tuple[int, ...], graph: Graph, size: int) -> InputError:
    if level == "graph" and shape[:1] in [(count,) for count in graph.node_counts]:
        return RowPerNodeError.of(shape)
    return InputError(
        f"the model must return a row per {level}, but it returned shape {shape} for {size}"
    )
