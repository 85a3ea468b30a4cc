"""Runs an encoder of either library on batches of neutral graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from captum_graph._engine.binding import bind
from captum_graph._engine.examples import Examples, consecutive, whole_graphs
from captum_graph._engine.inputs import Inputs, usual_features
from captum_graph._engine.runner import private_copy
from captum_graph.errors import InputError
from captum_graph.graph import Graph, Schema

_NODES_PER_BATCH = 4096


class Feed:
    """The user's graphs, with only their per-node and per-edge fields."""

    def __init__(self, graphs: Any, device: torch.device | None, ordered: bool) -> None:
        self._inputs, self._device = Inputs(graphs, ordered), device
        if not self._inputs.samples:
            raise InputError("there are no graphs")
        self._backend = self._inputs.backend
        self.schema = replace(self._backend.describe(self._inputs.samples), others=())

    def blocks(self, budget: int) -> Iterator[Graph]:
        """Unions of about ``budget`` nodes and edges, in order."""
        features = usual_features(self._backend, self.schema)
        return self._inputs.blocks(self.schema, features, budget, self._needed)

    def _needed(self, native: Any, _: Schema) -> list[str]:
        """The encoder is not probed here, so it is taken to read all features."""
        return [name for names in self._backend.feature_names.values() for name in names]

    @cached_property
    def _examples(self) -> Examples:
        (whole,) = self.blocks(2**62)
        return whole_graphs(whole, torch.zeros_like(whole.ends[0]))

    def epoch(self, batch_size: int) -> list[Tensor]:
        """The graphs of each batch, in random order. Large graphs come fewer at a time."""
        examples = self._examples
        order = torch.randperm(examples.size).to(examples.graph.device)
        sizes = examples.node_owner.bincount(minlength=examples.size)[order]
        # A batch of one node would break BatchNorm, and teaches nothing.
        order, sizes = order[sizes > 1], sizes[sizes > 1]
        if len(order) == 0:
            raise InputError("pretraining needs a graph with at least two nodes")
        shares = (sizes / _NODES_PER_BATCH).clamp(min=1 / batch_size, max=1)
        return [order[run] for run in consecutive((shares * 2**20).long(), 2**20, len(order))]

    def batch(self, chosen: Tensor) -> Graph:
        return self.on_device(self._examples.select(chosen).graph)

    def on_device(self, graph: Graph) -> Graph:
        return graph if self._device is None else graph.to(self._device)

    def call(self, encoder: Callable[..., Any], graph: Graph) -> Any:
        binding = bind(encoder, self._backend, self.schema, (), links=False)
        args, kwargs = binding.arguments(self._backend.build(private_copy(graph), None, None), None)
        return encoder(*args, **kwargs)

    def nodes(self, encoder: Callable[..., Any], graph: Graph) -> Tensor:
        """``[nodes, width]``, by flat id."""
        output = self.call(getattr(encoder, "embed_nodes", encoder), graph)
        parts: Any = [output]
        if isinstance(output, Mapping):
            parts = [output.get(name) for name in self.schema.node_types]
        shapes = [tuple(part.shape) if isinstance(part, Tensor) else () for part in parts]
        if shapes != [(count, *shapes[0][-1:]) for count in graph.node_counts]:
            raise InputError(
                "pretraining needs a row of one width for every node, but for "
                f"{list(graph.node_counts)} nodes the encoder returned shapes {shapes}. If it "
                "pools, give it a method embed_nodes that stops before that"
            )
        return torch.cat(parts)
