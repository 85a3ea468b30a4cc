"""Draws training examples from the user's graphs, and steps an optimiser through them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.cropping import crops
from captum_graph._engine.examples import Examples, consecutive
from captum_graph._engine.inputs import is_one_graph
from captum_graph._engine.job import Job
from captum_graph._engine.tasks import Targets
from captum_graph._learning.views import View, Viewer
from captum_graph._training import minimise
from captum_graph.errors import InputError
from captum_graph.graph import Graph

MOST_EXAMPLES = 16_384
_MOST_BYTES = 2**30
"""Examples are prepared once and kept, so their number and size are bounded."""


_EDGES_PER_EXAMPLE = 128
"""A larger example counts as several, so that a step costs about the same on any graph."""


_VISITS = 4
"""Preparing a batch costs several steps, so each is used at least this often."""


def shuffled(graphs: Any) -> Any:
    """A dataset in random order, so that a large or sorted one is sampled evenly."""
    indexable = isinstance(graphs, Sized) and hasattr(graphs, "__getitem__")
    if not indexable or is_one_graph(graphs) or isinstance(graphs, _NOT_DATASETS):
        return graphs
    return Subset(graphs, _random_order(len(graphs)).tolist())


_NOT_DATASETS = (DataLoader, IterableDataset, Tensor, str, dict)


class Course:
    """Batches of views. It draws from torch's generator, which ``fit`` has forked and seeded."""

    def __init__(
        self,
        job: Job,
        viewer: Viewer,
        links: bool,
        steps: int,
        batch_size: int,
        targets: Targets,
        distributed: bool,
    ) -> None:
        self.job, self.steps, self._distributed = job, steps, distributed
        self._links, self._batch_size = links, batch_size
        self._wanted = min(MOST_EXAMPLES, steps * batch_size)
        self.batches: list[list[View]] = [[]]
        count = size = 0
        job.runner.foresees_gradients = True
        for examples in self._examples():
            if examples.num_units == 0:
                continue
            shares = (
                max(v.chunk.size, len(v.units) / _EDGES_PER_EXAMPLE) for v in self.batches[-1]
            )
            if sum(shares) >= 0.6 * batch_size:
                self.batches.append([])
            view = viewer(Chunk(job, examples, targets=targets))
            self.batches[-1].append(view)
            count += examples.size
            size += sum(value.nbytes for value in examples.graph.fields.values())
            size += examples.cost * (100 + 2 * job.profile.width)
            if len(self.batches) > steps // _VISITS or count >= self._wanted or size >= _MOST_BYTES:
                break
        job.runner.foresees_gradients = False
        if count == 0:
            raise InputError("fit needs at least one example with an edge")
        self.visits = steps // len(self.batches)
        """How often each batch will be trained on."""

    @property
    def views(self) -> list[View]:
        return [view for batch in self.batches for view in batch]

    @property
    def sample(self) -> list[View]:
        """Enough views to take statistics from."""
        examples = sum(view.chunk.size for view in self.views)
        step = max(1, min(len(self.batches) // 16, examples // 64))
        return [view for batch in self.batches[::step] for view in batch]

    def check_gradients(self) -> None:
        """Raise if they would miss a part of the model on any of the examples."""
        for view in self.views:
            view.chunk.check_gradients()

    def _examples(self) -> Iterator[Examples]:
        job = self.job
        if job.runner.level == "graph":
            for block in job.blocks(passes=4):
                for batch in self._in_batches(job.graphs(block)):
                    yield from job.passes(batch)
            return
        # Each graph gives a few targets in turn, so that all are heard from before the limit.
        share = max(self._wanted // (job.inputs.expected_graphs or 1), 1)
        streams = []
        for graph in job.blocks(passes=0):
            streams += [self._crops(graph, *choice) for choice in self._targets(graph, share)]
            if len(streams) * share >= 4 * self._wanted:
                break
        while streams:
            turns = [(stream, next(stream, None)) for stream in streams]
            streams = [stream for stream, examples in turns if examples is not None]
            yield from (examples for _, examples in turns if examples is not None)

    def _in_batches(self, examples: Examples) -> Iterator[Examples]:
        order = _random_order(examples.size).to(examples.graph.device)
        explained = examples.edge_owner[examples.edge_place >= 0].bincount(minlength=examples.size)
        costs = explained[order].clamp(min=_EDGES_PER_EXAMPLE)
        for run in consecutive(costs, self._batch_size * _EDGES_PER_EXAMPLE, examples.size):
            yield examples.select(order[run])

    def _crops(self, graph: Graph, types: tuple[int, ...], focus: Tensor) -> Iterator[Examples]:
        for crop in crops(self.job, graph, types, focus):
            yield from self._in_batches(crop)

    def _targets(self, graph: Graph, count: int) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        focus = self.job.focus
        if focus is not None:
            yield focus.types, focus.nodes[:, _random_order(focus.nodes.shape[1])[:count]]
            return
        offsets = graph.offsets("node")
        for types in self.job.focus_choices(graph, self._links):
            if not self._links:
                nodes = _random_order(graph.node_counts[types[0]])[:count] + offsets[types[0]]
                yield types, nodes[None].to(graph.device)
                continue
            # Half are edges and half are random pairs, since users explain both.
            kinds = graph.type_of("node", graph.ends.contiguous())
            links = graph.ends[:, (kinds[0] == types[0]) & (kinds[1] == types[1])]
            links = links[:, _random_order(links.shape[1])[:count]]
            links[1, 1::2] = links[1, _random_order(links.shape[1])[1::2]]
            yield types, links

    def train(
        self, network: nn.Module, lr: float, loss: Callable[[list[View], float], Tensor]
    ) -> None:
        """Minimise ``loss(batch, progress)``, where progress runs from 0 to 1."""
        rounds = (_random_order(len(self.batches)).tolist() for _ in itertools.count())
        order = itertools.chain.from_iterable(rounds)
        minimise(
            network,
            lambda progress: loss(self.batches[next(order)], progress),
            self.steps,
            lr,
            self.job.request.show_progress,
            across_ranks=self._distributed,
        )


def _random_order(count: int) -> Tensor:
    return torch.randperm(count, device="cpu")


def random_like(values: Tensor, *shape: int) -> Tensor:
    """Uniform numbers in (0, 1), drawn on the CPU so that all devices train alike."""
    draws = torch.rand(shape or values.shape, dtype=torch.float32, device="cpu").clamp(min=1e-7)
    return draws.to(values.device, values.dtype, non_blocking=True)
