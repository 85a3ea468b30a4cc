"""The small networks that score edges from embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from captum_graph._learning.views import WALK_STEPS, View
from captum_graph.graph import join


class Sizes(NamedTuple):
    """The widths of a view's parts."""

    node: int
    context: int
    structure: int
    node_types: int
    has_target: bool

    @classmethod
    def of(cls, view: View) -> Sizes:
        return cls(
            view.table.shape[1],
            view.context.shape[1],
            view.structure.shape[1],
            len(view.chunk.examples.graph.node_counts),
            view.flows is not None,
        )


def spread(values: Tensor) -> Tensor:
    """The root mean square of each column, kept off 0 so that rare columns are not blown up."""
    each = values.square().mean(0).sqrt().nan_to_num() if len(values) else values.sum(0)
    each = each + 0.1 * each.mean()
    return torch.where(each > 0, each, 1.0)


class Standardise(nn.Module):
    """Centres and scales columns, by statistics that are kept for each type of row."""

    mean: Tensor
    scale: Tensor

    def __init__(self, types: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(types, width))
        self.register_buffer("scale", torch.ones(types, width))

    def calibrate(self, values: Tensor, types: Tensor) -> None:
        for kind in types.unique().tolist():
            rows = values[types == kind].to(self.mean.dtype)
            self.mean[kind] = rows.mean(0)
            self.scale[kind] = spread(rows - self.mean[kind])

    def forward(self, values: Tensor, types: Tensor | int) -> Tensor:
        types = 0 if len(self.mean) == 1 else types
        return (values - self.mean[types]) / self.scale[types]


class EdgeNetwork(nn.Module):
    """From an edge's ends, its example's context and its structure, to a hidden vector per unit.

    The first layer is applied per node, not per edge. ``head`` maps the result to the outputs.
    """

    output_scale: Tensor

    def __init__(self, sizes: Sizes, width: int, outputs: int) -> None:
        super().__init__()
        self.nodes = Standardise(sizes.node_types, sizes.node)
        self.contexts = Standardise(sizes.node_types, sizes.context)
        self.ends = nn.Linear(sizes.node, 2 * width, bias=False)
        # A constant column joins the context, which may be empty.
        self.context = nn.Linear(sizes.context + 1, width, bias=False)
        self.structure = nn.Linear(sizes.structure, width, bias=False)
        self.hidden = nn.Linear(width, width)
        self.walk = nn.Linear(WALK_STEPS, width) if sizes.has_target else None
        self.head = nn.Linear(width, outputs, bias=False)
        self.register_buffer("output_scale", torch.ones(outputs))

    def calibrate(self, views: Sequence[View]) -> None:
        reached = [view.chunk.examples.node_source >= 0 for view in views]
        self.nodes.calibrate(
            join([view.nodes[rows] for view, rows in zip(views, reached)]),
            join([view.node_types[rows] for view, rows in zip(views, reached)]),
        )
        types = [torch.full_like(v.chunk.examples.unit_counts, v.context_types[0]) for v in views]
        self.contexts.calibrate(join([view.context for view in views]), join(types))

    def forward(self, view: View) -> Tensor:
        source, target = self.ends(self.nodes(view.nodes, view.node_types)).chunk(2, dim=1)
        context = self.contexts(view.context, view.context_types[0])
        context = self.context(nn.functional.pad(context, (0, 1), value=1.0))
        target = target + context.index_select(0, view.node_owner)
        first = source.index_select(0, view.ends[0]) + target.index_select(0, view.ends[1])
        first = (first + self.structure(view.structure.to(first.dtype))).relu()
        hidden = self.hidden(first).relu()
        if self.walk is not None and view.flows is not None:
            hidden = hidden * self.walk(view.flows.to(hidden.dtype).sqrt())
        return view.per_unit(hidden)


class GatedNetwork(nn.Module):
    """The TAGE paper's network: ``MLP([z_i; z_j; z_target] * ReLU(f(p)))``."""

    def __init__(self, sizes: Sizes, width: int) -> None:
        super().__init__()
        self.widths = [sizes.node, sizes.node, *[sizes.context] * sizes.has_target]
        self.gate = nn.Linear(sizes.context, sum(self.widths))
        self.first = nn.Linear(sum(self.widths), width)
        self.last = nn.Linear(width, 1)

    def forward(self, view: View, condition: Tensor) -> Tensor:
        """One logit per unit, for one condition per example."""
        gates = self.gate(condition).relu().split(self.widths, dim=1)
        weights, owner, nodes = self.first.weight.split(self.widths, 1), view.node_owner, view.nodes
        source, target = ((nodes * gates[end][owner]) @ weights[end].T for end in (0, 1))
        if len(gates) == 3:
            target = target + ((view.context * gates[2]) @ weights[2].T)[owner]
        first = source.index_select(0, view.ends[0]) + target.index_select(0, view.ends[1])
        return view.per_unit(self.last((first + self.first.bias).relu()).squeeze(1))
