"""The small networks that score edges from embeddings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.linalg import multi_dot

from captum_graph._engine.tasks import Task
from captum_graph._learning.course import Course
from captum_graph._learning.views import View
from captum_graph._replay import dense
from captum_graph.graph import join

RIDGE = 0.05
"""Directions with less variance than this are not blown up to the size of the others."""


class Sizes(NamedTuple):
    """The widths of a view's parts."""

    node: int
    context: int
    structure: int
    node_types: int
    has_target: bool
    targets: int
    """The classes or columns that a predicting model can be asked about."""

    @classmethod
    def of(cls, view: View, task: Task) -> Sizes:
        return cls(
            view.table.shape[1],
            view.context.shape[1],
            view.structure.shape[1],
            len(view.chunk.examples.graph.node_counts),
            view.flows is not None,
            0 if task.name is None else task.choices(view.chunk.outputs),
        )


def spread(values: Tensor) -> Tensor:
    """The root mean square of each column, kept off 0 so that rare columns are not blown up."""
    each = values.square().mean(0).sqrt().nan_to_num() if len(values) else values.sum(0)
    each = each + 0.1 * each.mean()
    return torch.where(each > 0, each, 1.0)


def whitening(rows: Tensor, ridge: float = RIDGE) -> tuple[Tensor, Tensor]:
    """A matrix that partly decorrelates the columns and gives them unit size, and its inverse."""
    scale = spread(rows)
    rows = rows / (scale * len(rows) ** 0.5)  # Before the sum, which could overflow under autocast.
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    variances = variances.clamp(min=0)
    gains = (variances + ridge).rsqrt()
    gains = gains / (variances * gains**2).mean().sqrt().clamp(min=0.1 * (1 + ridge) ** -0.5)
    forth, back = (((axes * each) @ axes.T).to(scale) for each in (gains, 1 / gains))
    return forth / scale[:, None], back * scale


class Whiten(nn.Module):
    """Centres rows and partly decorrelates their columns, by statistics kept per type of row.

    An embedding's columns are strongly correlated, which would make training slow.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, types: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(types, width))
        self.register_buffer("matrix", torch.zeros(types, width, width))
        self._last_folded: tuple[tuple, list[tuple[Tensor, Tensor]]] = (), []

    def calibrate(self, values: Tensor, types: Tensor) -> None:
        for kind in types.unique().tolist() if values.numel() else ():
            rows = values[types == kind].to(self.mean.dtype)
            self.mean[kind] = rows.mean(0)
            self.matrix[kind] = whitening(rows - self.mean[kind])[0]

    def forward(self, values: Tensor, counts: Sequence[int], *then: Tensor) -> Tensor:
        """Whiten rows that come type by type, ``counts`` of each, and multiply them by ``then``."""
        statistics = zip(values.to(self.mean.dtype).split(list(counts)), self.mean, self.matrix)
        return join([multi_dot([rows - mean, each, *then]) for rows, mean, each in statistics])

    def project(self, values: Tensor, counts: Sequence[int], weight: Tensor) -> Tensor:
        """Whiten rows, and apply a linear layer."""
        if weight.requires_grad:
            return self(values, counts, weight.T)
        values = values.to(weight.dtype)
        parts = values.split(list(counts)) if len(counts) > 1 else [values]
        return join([dense.linear(rows, *each) for rows, each in zip(parts, self._folded(weight))])

    def _folded(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Per type, whitening and a trained weight as one matrix and one bias."""
        key = weight.data_ptr(), weight._version, weight.dtype, weight.device
        if self._last_folded[0] != key:
            matrices = weight.double() @ self.matrix.double().mT  # Autocast leaves doubles alone.
            biases = -(matrices @ self.mean.double()[..., None])[..., 0]
            self._last_folded = key, list(zip(matrices.to(weight), biases.to(weight)))
        return self._last_folded[1]


class EdgeNetwork(nn.Module):
    """From an edge's ends, its example's context and its structure, to a hidden vector per unit.

    The first layer is applied per node, not per edge. A ``deep`` network has a second one,
    and a gate by the structure. ``head`` maps the result to the outputs.
    """

    def __init__(self, sizes: Sizes, width: int, outputs: int, deep: bool = True) -> None:
        super().__init__()
        self.nodes = Whiten(sizes.node_types, sizes.node)
        self.contexts = Whiten(sizes.node_types, sizes.context)
        self.ends = nn.Linear(sizes.node, 2 * width, bias=False)
        # A constant column joins the context, which may be empty.
        self.context = nn.Linear(sizes.context + 1, width, bias=False)
        self.structure = nn.Linear(sizes.structure, width, bias=False)
        self.deep = deep
        if deep:
            self.hidden = nn.Linear(width, width)
            narrow = nn.Linear(sizes.structure, 16)
            self.gate = nn.Sequential(narrow, nn.SiLU(), nn.Linear(16, width))
        self.head = nn.Linear(width, outputs, bias=False)

    def calibrate(self, course: Course) -> None:
        reached = [(view, view.chunk.examples.node_source >= 0) for view in course.sample]
        self.nodes.calibrate(
            join([view.nodes[rows] for view, rows in reached]),
            join([view.node_types[rows] for view, rows in reached]),
        )
        views = course.views
        types = [torch.full_like(v.chunk.examples.unit_counts, v.context_types[0]) for v in views]
        self.contexts.calibrate(join([view.context for view in views]), join(types))
        self._whiten_once(views)

    def _whiten_once(self, views: list[View]) -> None:
        """Save each step the whitening, unless the views read only a small part of their table."""
        readers = defaultdict(list)
        for view in views:
            readers[id(view.table)].append(view)
        for group in readers.values():
            if len(group[0].table) <= sum(len(view.node_owner) for view in group):
                table = self.nodes(group[0].table, group[0].table_counts)
                for view in group:
                    view.table, view.whitened = table, True

    def forward(self, view: View) -> Tensor:
        return view.per_unit(self._on_edges(view))

    def _on_nodes(self, view: View) -> Tensor:
        def projected(rows: Tensor, counts: Sequence[int]) -> Tensor:
            if view.whitened:
                return F.linear(rows, self.ends.weight)
            return self.nodes.project(rows, counts, self.ends.weight)

        if view.rows is not None and len(view.table) < len(view.rows):  # Neighbourhoods overlap.
            return projected(view.table, view.table_counts).index_select(0, view.rows)
        return projected(view.nodes, view.chunk.examples.graph.node_counts)

    def _on_edges(self, view: View) -> Tensor:
        # Layers are applied as functions, since calling a module outweighs a small graph's work.
        nodes, counts = self._on_nodes(view), view.chunk.examples.graph.node_counts
        weight = self.context.weight
        if view.context.shape[1] > 0:
            sizes = [len(view.context) * (t == view.context_types[0]) for t in range(len(counts))]
            context = self.contexts.project(view.context, sizes, weight[:, 1:])
            nodes = nodes + F.pad(context, (len(weight), 0)).index_select(0, view.node_owner)
        structure = view.structure.to(nodes.dtype)
        # In place, because fresh memory for each edge's vector costs more than the arithmetic.
        first = _from_few(structure, self.structure.weight, weight[:, 0]).add_(view.at_ends(nodes))
        if not self.deep:
            return first.relu_()
        hidden, (narrow, _, wide) = self.hidden, cast("list[nn.Linear]", self.gate)
        gate = F.silu(_from_few(structure, narrow.weight, narrow.bias))
        gate = F.linear(gate, wide.weight, wide.bias + 1)
        if view.flows is not None:
            gate *= view.flows.sum(1, keepdim=True).sqrt().to(gate.dtype)
        first.add_(dense.linear(first.relu(), hidden.weight, hidden.bias).relu_())
        return first * gate if first.requires_grad else first.mul_(gate)

    def outputs(self, view: View, columns: Tensor) -> Tensor:
        """``[K, units]``: of each unit's outputs, those in its example's K ``columns``."""
        weight = self.head.weight
        if len(weight) > weight.shape[1] // 2:
            return self.along(view, self(view), F.one_hot(columns, len(weight)))
        every = view.per_unit(F.linear(self._on_edges(view), weight))
        return every.T.gather(0, columns.index_select(1, view.unit_owner))

    def along(self, view: View, hidden: Tensor, directions: Tensor) -> Tensor:
        """``[K, units]``: each unit's outputs, projected on its example's K ``directions``."""
        weights = directions.to(hidden.dtype) @ self.head.weight
        if len(weights) <= view.chunk.size:
            owner = view.unit_owner
            return torch.stack([(hidden * each.index_select(0, owner)).sum(1) for each in weights])
        own_rows = hidden.split(view.chunk.examples.unit_counts.tolist())
        return torch.cat([each @ rows.T for each, rows in zip(weights.unbind(1), own_rows)], dim=1)


def _from_few(columns: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer on a few columns. In this layout, the weight's gradient is much quicker."""
    return torch.addmm(bias, columns, weight.T.contiguous() if weight.requires_grad else weight.T)


class EffectNetwork(EdgeNetwork):
    """Its outputs are what each unit does to the embedding, in a basis that whitens such effects.

    Most of an effect lies along a few directions, and a head may read any of the others.
    """

    unwhiten: Tensor

    def __init__(self, sizes: Sizes, width: int) -> None:
        super().__init__(sizes, width, sizes.context)
        self.register_buffer("unwhiten", torch.zeros(sizes.context, sizes.context))

    def choose_basis(self, changes: Tensor, ridge: float = RIDGE) -> Tensor:
        """The matrix into the outputs' basis, from some changes of the embedding.

        None counts for more than the median one: cutting an atom off can outweigh fifty others.
        """
        changes = changes.to(self.unwhiten)
        sizes = (changes / spread(changes)).norm(dim=1, keepdim=True)
        real = sizes[sizes > 1e-3 * sizes.mean()]  # The others are rounding.
        if len(real) > 0:
            usual = real.median()
            changes = changes * usual / sizes.clamp(min=usual)
        whiten, self.unwhiten = whitening(changes, ridge)
        return whiten

    def beside_the_data(self, view: View, outputs: Tensor) -> Tensor:
        """Outputs in units of the spread between examples."""
        return outputs @ (self.unwhiten @ self.contexts.matrix[view.context_types[0]])

    def directions(self, conditions: Tensor) -> Tensor:
        """Gradients with respect to the embedding, as ones with respect to the outputs."""
        return conditions.to(self.unwhiten.dtype) @ self.unwhiten.T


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
