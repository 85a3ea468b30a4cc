"""What an explainer's network sees of a chunk: embeddings at the ends of each edge."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.examples import Examples
from captum_graph._engine.job import Job
from captum_graph._engine.variables import feature_fields
from captum_graph._learning.layers import Tap, any_link, find_taps, pad, stack_types, tapping
from captum_graph._ragged import sum_by
from captum_graph._replay.product import Pattern, multiply
from captum_graph.graph import Graph, join

WALK_STEPS = 3

_WIDE = 16
"""Narrower rows are summed many times faster column by column."""

_MOST_FEATURES = 512
"""Wider input features are left out of a view, since whitening them would cost too much."""


@dataclass
class View:
    """The explained edges of a chunk, each direction on its own.

    Attributes:
        table: Node embeddings, of the chunk or of the graph that it was cropped from.
        rows: The row of each of the chunk's nodes.
        ends: ``[2, edges]``, as positions in ``rows``.
        context: Per example, the embedding of its graph, or of its target nodes side by side.
        structure: Per edge, facts that embeddings cannot tell: degrees, relation, and how much of
            a random walk from the target runs through it.
        flows: ``[edges, WALK_STEPS]``, that share at each step; ``None`` for whole graphs.
        whitened: Whether the network in training has whitened the table.
    """

    chunk: Chunk
    table: Tensor
    rows: Tensor | None
    ends: Tensor
    units: Tensor
    context: Tensor
    structure: Tensor
    flows: Tensor | None
    whitened: bool = False

    @property
    def table_counts(self) -> tuple[int, ...]:
        """The table's rows of each node type."""
        return (self.chunk.examples.whole or self.chunk.examples.graph).node_counts

    @property
    def nodes(self) -> Tensor:
        return self.table if self.rows is None else self.table.index_select(0, self.rows)

    @property
    def node_types(self) -> Tensor:
        return self.chunk.examples.graph.node_type

    @property
    def node_owner(self) -> Tensor:
        return self.chunk.examples.node_owner

    @property
    def unit_owner(self) -> Tensor:
        return self.chunk.examples.unit_owner

    @property
    def context_types(self) -> tuple[int, ...]:
        return self.chunk.examples.focus_types or (0,)

    def at_ends(self, nodes: Tensor) -> Tensor:
        """Per edge, the first half of its source's row plus the second half of its target's."""
        halves = nodes.view(-1, nodes.shape[1] // 2)
        # A view is trained on many times, so sorting its edges pays.
        if halves.requires_grad and not self._pattern.is_small:
            return multiply(self._pattern, halves, halves.new_ones(self._halves.numel()))
        return F.embedding_bag(self._halves, halves, mode="sum")

    @cached_property
    def _halves(self) -> Tensor:
        source, target = 2 * self.ends
        return torch.stack([source, target + 1], dim=1)

    @cached_property
    def _pattern(self) -> Pattern:
        edges = torch.arange(len(self._halves), device=self.ends.device).repeat_interleave(2)
        nodes = self.chunk.examples.graph.num_nodes
        return Pattern(edges, self._halves.flatten(), len(self._halves), 2 * nodes, 1)

    def per_unit(self, values: Tensor) -> Tensor:
        """Average a number or a row per edge over the directions of each unit."""
        sizes = self.chunk.examples.unit_sizes
        if values.dim() == 1 or values.shape[1] < _WIDE:
            return (sum_by(self.units, values.t(), len(sizes)) / sizes).t()
        total = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, self.units, values)
        return total / sizes[:, None]


class Viewer:
    """Makes views for one job.

    Args:
        taps: The layers to read.
        reads_output: Whether the model is an encoder, whose output is an embedding too.
        reads_features: Whether the nodes' input features join the embeddings, around a target.
    """

    def __init__(self, job: Job, taps: list[Tap], reads_output: bool, reads_features: bool) -> None:
        self.job, self.taps = job, taps
        self.reads_output, self.reads_features = reads_output, reads_features
        self._whole: tuple[Graph, Tensor, int] | None = None

    @classmethod
    def of(
        cls, job: Job, layer: nn.Module | None, most: int = 1, reads_output: bool = False
    ) -> Viewer:
        """The job's viewer, which reads ``layer``, or else the last ``most`` layers.

        One that reads several layers reads the input features too.
        """
        if job.viewer is None:
            taps = job.profile.taps
            if (layer, most) not in taps:
                optional = reads_output and job.runner.level == "node"
                taps[layer, most] = find_taps(job, layer, most, optional) if most or layer else []
            job.viewer = cls(job, taps[layer, most], reads_output, most > 1 and layer is None)
        return job.viewer

    @torch.no_grad()
    def __call__(self, chunk: Chunk) -> View:
        examples = chunk.examples
        graph, whole = examples.graph, examples.whole or examples.graph
        edges = (examples.edge_place >= 0).nonzero().squeeze(1) if examples.has_context else None

        def explained(values: Tensor) -> Tensor:
            return values if edges is None else values[..., edges]

        ends, rows, flows = explained(graph.ends), None, None
        if examples.focus is None:
            with tapping(self.job.runner, self.taps, graph) as tapped:
                examples.remember(self.job.runner.outputs(examples))
            table = stack_types(graph, [(tap.node_type, tapped[tap]) for tap in self.taps])
            context = chunk.outputs if self.reads_output else chunk.outputs[:, :0]
            degrees = graph.in_degrees
        else:
            # Embeddings at a crop's rim are wrong, so they come from the whole graph.
            table, width = self.whole_table(whole)
            rows = examples.node_source.clamp(min=0)
            context = join([table[rows[focus], :width] for focus in examples.focus], dim=1)
            degrees = whole.in_degrees[rows]
            flows = _walk(examples, ends, degrees.to(table.dtype))
        structure = [degrees.to(table.dtype).log1p().take(ends).T]
        if examples.focus is None:  # A mean over the nodes makes every effect shrink with size.
            sizes = examples.node_owner.bincount().to(table.dtype).log_().sub_(3)
            structure.append(sizes.take(explained(examples.edge_owner)).unsqueeze(1))
        if graph.schema.heterogeneous:
            structure.append(F.one_hot(explained(graph.edge_type), len(graph.edge_counts)))
        if flows is not None and examples.focus is not None:
            structure += [flows.sqrt(), flows > 0, torch.isin(ends, examples.focus).T]
        return View(
            chunk,
            table,
            rows,
            ends,
            explained(examples.edge_unit),
            context,
            torch.cat(structure, dim=1),
            flows,
        )

    @torch.no_grad()
    def whole_table(self, graph: Graph) -> tuple[Tensor, int]:
        """All the nodes' embeddings, and how many leading columns make a target's context."""
        if self._whole is None or self._whole[0] is not graph:
            job, tables = self.job, []
            if self.reads_output:
                output = job.whole_output(graph)
                parts = [
                    (t, job.runner.node_table(output, graph, t))
                    for (t,) in job.focus_choices(graph)
                ]
                tables.append(stack_types(graph, parts))
            if self.taps:
                with tapping(self.job.runner, self.taps, graph) as tapped:
                    job.runner.on_copy(graph, any_link(job, graph))
                tables.append(stack_types(graph, [(t.node_type, tapped[t]) for t in self.taps]))
            if self.reads_features and (features := self._features(graph)):
                tables.append(stack_types(graph, features).to(tables[0].dtype))
            self._whole = (graph, join(tables, dim=1), tables[0].shape[1])
        return self._whole[1:]

    def _features(self, graph: Graph) -> list[tuple[int, Tensor]]:
        """What a node sends in the first layer is lost among its neighbours in any embedding."""
        found = []
        for node_type in range(len(graph.node_counts)):
            for field in feature_fields(self.job, "node", node_type):
                values = graph.fields[field]
                width = values.shape[1:].numel()
                if values.is_floating_point() and 0 < width <= _MOST_FEATURES:
                    found.append((node_type, values.reshape(len(values), width)))
        return found

    def like_context(self, view: View, values: Tensor) -> Tensor:
        """Pad ``[..., output columns]`` to the layout of the view's context."""
        examples = view.chunk.examples
        if examples.whole is None or values.shape[-1] == view.context.shape[-1]:
            return values
        parts = values.split(self.output_widths(examples), dim=-1)
        return join([pad(part, view.context.shape[-1] // len(parts)) for part in parts], dim=-1)

    def like_output(self, view: View, values: Tensor) -> Tensor:
        """The reverse of ``like_context``."""
        if values.shape[-1] == view.chunk.outputs.shape[-1]:
            return values
        widths = self.output_widths(view.chunk.examples)
        parts = values.chunk(len(widths), dim=-1)
        return join([part[..., :width] for part, width in zip(parts, widths)], dim=-1)

    def output_widths(self, examples: Examples) -> list[int]:
        """The width of the embedding of each end of the target."""
        graph = examples.whole
        assert graph is not None
        output = self.job.whole_output(graph)
        return [self.job.runner.node_table(output, graph, t).shape[1] for t in examples.focus_types]


def _walk(examples: Examples, ends: Tensor, degrees: Tensor) -> Tensor:
    """A walk from the target against the messages: the share that takes each edge, step by step."""
    assert examples.focus is not None
    source, target = ends
    mass = torch.zeros_like(degrees).index_fill(0, examples.focus.flatten(), 1.0)
    flows = []
    for _ in range(WALK_STEPS):
        mass = mass / (degrees + 1)  # One share stays, as with a self-loop.
        flows.append(mass[target])
        mass = mass.index_add(0, source, flows[-1])
    return torch.stack(flows, dim=1)
