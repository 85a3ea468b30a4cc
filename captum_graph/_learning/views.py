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
from captum_graph._learning.embeddings import Embeddings, Sources, embeddings_of
from captum_graph._learning.layers import find_taps, pad, stack_types, tapping
from captum_graph._ragged import sum_by
from captum_graph._replay.product import Pattern, multiply
from captum_graph.graph import Graph, join

WALK_STEPS = 3

_WIDE = 16
"""Narrower rows are summed many times faster column by column."""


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
    """Makes views for one job."""

    def __init__(self, job: Job, sources: Sources) -> None:
        self.job, self.sources = job, sources
        self._whole: tuple[Graph, Embeddings] | None = None

    @classmethod
    def of(
        cls, job: Job, layer: nn.Module | None, most: int = 1, reads_output: bool = False
    ) -> Viewer:
        """The job's viewer, which reads ``layer``, or else the last ``most`` layers.

        One that reads several layers reads the input features too.
        """
        if job.viewer is None:
            profile, taps = job.subject.taps.get((layer, most), (None, []))
            if profile is not job.profile and (most or layer):
                taps = find_taps(job, layer, most, reads_output and job.runner.level == "node")
                job.subject.taps[layer, most] = job.profile, taps
            job.viewer = cls(job, Sources(taps, reads_output, most > 1 and layer is None))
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
            taps = self.sources.taps
            with tapping(self.job.runner, taps, graph) as tapped:
                examples.remember(self.job.runner.outputs(examples))
            table = stack_types(graph, [(tap.node_type, tapped[tap]) for tap in taps])
            context = chunk.outputs if self.sources.output else chunk.outputs[:, :0]
            degrees = graph.in_degrees
        else:
            # Embeddings at a crop's rim are wrong, so they come from the whole graph.
            table, width, _ = self.embeddings(whole)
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

    def embeddings(self, graph: Graph) -> Embeddings:
        if self._whole is None or self._whole[0] is not graph:
            self._whole = graph, embeddings_of(self.job, graph, self.sources)
        return self._whole[1]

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
        assert examples.whole is not None
        return [self.embeddings(examples.whole).output_widths[t] for t in examples.focus_types]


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
