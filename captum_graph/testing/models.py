"""Small models that take any backend's graphs, so that one set of weights serves them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from captum_graph._engine.guard import seeded
from captum_graph._engine.tasks import check_choice
from captum_graph.backend import Backend, backend_called
from captum_graph.graph import Graph, join
from captum_graph.nn.top_k import TopK
from captum_graph.testing.sketch import EDGE_TYPES, FEATURES, Sketch

AGGREGATIONS = ("sum", "normalised", "mean", "max", "attention")
_WIDTH = 8


def _by_type(rows: Tensor, graph: Graph) -> Any:
    if not graph.schema.heterogeneous:
        return rows
    return dict(zip(graph.schema.node_types, rows.split(list(graph.node_counts))))


class _Layer(nn.Module):
    def __init__(self, inputs: int, aggregation: str) -> None:
        super().__init__()
        check_choice("an aggregation", aggregation, AGGREGATIONS)
        self.aggregation = aggregation
        self.weights = nn.Parameter(torch.randn(2, inputs, _WIDTH) / inputs**0.5)
        self.relations = nn.Parameter(0.5 + torch.rand(len(EDGE_TYPES), 1))

    def forward(self, x: Tensor, graph: Graph) -> Any:
        source, target = graph.ends
        messages = (x @ self.weights[0])[source] * self.relations[graph.edge_type]

        def reduce(values: Tensor, how: str = "sum") -> Tensor:
            index, out = (
                target[:, None].expand_as(values),
                values.new_zeros(len(x), values.shape[1]),
            )
            return out.scatter_reduce(0, index, values, how, include_self=how == "sum")

        if self.aggregation == "normalised":
            scale = (reduce(x.new_ones(len(source), 1)) + 1).rsqrt()
            messages = messages * scale[source] * scale[target]
        if self.aggregation == "attention":
            logits = messages[:, :1]
            odds = (logits - reduce(logits.detach(), "amax")[target]).exp()
            messages = messages * (odds / reduce(odds)[target])
        how = {"mean": "mean", "max": "amax"}.get(self.aggregation, "sum")
        return _by_type((x @ self.weights[1] + reduce(messages, how) / 2).tanh(), graph)


class _OnAnyBackend(nn.Module):
    """Reads its graph through the backend, and sums the nodes' rows at graph level."""

    def __init__(self, backend: str | Backend, level: str, typed: bool, pooling: bool) -> None:
        super().__init__()
        check_choice("level", level, ("graph", "node"))
        self.backend, self.level = backend_called(backend), level
        self.schema = self.backend.describe([Sketch.random(0, typed).on(self.backend)])
        self.select = TopK(1.0) if pooling else None

    def _rows(self, x: Tensor, graph: Graph) -> Tensor:
        raise NotImplementedError

    def forward(self, graph: Any) -> Any:
        return self.on_neutral(self.backend.read(graph, self.schema))

    def on_neutral(self, graph: Graph) -> Any:
        rows = self._rows(join([graph.fields[field] for field in graph.schema.fields]), graph)
        if self.select is not None:
            scores = rows[:, 0].tanh()
            rows = (
                rows * self.select(scores, scores, graph.node_graph, graph.num_graphs)[1][:, None]
            )
        if self.level == "graph":
            return rows.new_zeros(graph.num_graphs, rows.shape[1]).index_add(
                0, graph.node_graph, rows
            )
        return _by_type(rows, graph)


class ProbeModel(_OnAnyBackend):
    """A float64 model of a :class:`Sketch`'s graph, whose weights depend on ``seed`` alone.

    Args:
        level: Whether it returns a row per ``"graph"`` or per ``"node"``.
        aggregations: One per layer: "sum", "normalised", "mean", "max" or "attention".
        pooling: Whether it ends in a pooling layer, which scales all nodes and drops none.

    Example:
        >>> ProbeModel("pyg")(Sketch.random(0).on("pyg")).shape
        torch.Size([1, 3])
    """

    def __init__(
        self,
        backend: str | Backend = "pyg",
        level: Literal["graph", "node"] = "graph",
        aggregations: Sequence[str] = ("normalised", "sum"),
        *,
        outputs: int = 3,
        heterogeneous: bool = False,
        pooling: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(backend, level, heterogeneous, pooling)
        with seeded(seed):
            widths = [FEATURES, *[_WIDTH] * len(aggregations)]
            self.layers = nn.ModuleList(map(_Layer, widths, aggregations))
            # Dropout and a norm's statistics give away an explainer that skips eval mode.
            self.head = nn.Sequential(
                nn.BatchNorm1d(_WIDTH), nn.Dropout(), nn.Linear(_WIDTH, outputs)
            )
        self.double().eval()

    def _rows(self, x: Tensor, graph: Graph) -> Tensor:
        for layer in self.layers:
            rows = layer(x, graph)
            x = join(list(rows.values())) if isinstance(rows, dict) else rows
        return self.head(x)


class _Pairs(nn.Module):
    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        source, target = graph.ends
        return torch.zeros_like(x).index_add(0, target, x[source] * x[target])


class MotifModel(_OnAnyBackend):
    """Output k counts the edges between two nodes of colour k, which features give as one-hot."""

    def __init__(self, backend: Backend, level: str, outputs: int, pooling: bool) -> None:
        super().__init__(backend, level, False, pooling)
        self.outputs, self.pairs = outputs, _Pairs()

    def _rows(self, x: Tensor, graph: Graph) -> Tensor:
        return self.pairs(x, graph)[:, : self.outputs] / 2


def planted(seed: int) -> tuple[Sketch, Tensor, Tensor]:
    """A graph whose first three nodes are a triangle of colour 0, its features, and those edges."""
    rest = Sketch.random(seed)
    pairs = [(0, 1), (1, 2), (2, 0), (0, 3), (1, 4), (2, 5)]
    edges = [*pairs, *((b, a) for a, b in pairs), *((a + 3, b + 3) for a, b in rest.edges)]
    generator = torch.Generator().manual_seed(seed)
    edges = [edges[n] for n in torch.randperm(len(edges), generator=generator)]
    sketch = Sketch(rest.nodes + 3, edges, seed)
    colours = torch.tensor([0] * 3 + [FEATURES - 1] * rest.nodes)
    return sketch, torch.eye(FEATURES, dtype=torch.float64)[colours], (sketch.edge_index < 3).all(0)
