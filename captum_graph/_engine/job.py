"""One call's worth of work: the model, the inputs, and the stream of checked examples."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import psutil
import torch
from torch import Tensor
from tqdm.auto import tqdm

from captum_graph._engine import checks
from captum_graph._engine.binding import bind
from captum_graph._engine.examples import Examples, consecutive, whole_graphs
from captum_graph._engine.focus import Focus, read_focus
from captum_graph._engine.guard import Guard, guarded
from captum_graph._engine.inputs import Inputs, captum_call, validated_union
from captum_graph._engine.neighbourhoods import Context, Neighbourhoods, Reach
from captum_graph._engine.reach import measure_reach, on_whole_graph
from captum_graph._engine.runner import Level, Masking, Runner, private_copy
from captum_graph._engine.survey import Profile, agree, survey
from captum_graph._engine.tasks import check_choice, check_positive
from captum_graph._engine.ties import find_partners, number_units
from captum_graph.errors import InputError, TooLargeError
from captum_graph.graph import Graph

_CPU_CHUNK_ELEMENTS = 2**21
"""Nodes and edges times the model's width. Beyond it, a layer's tensors fall out of the cache."""

_UNLIMITED = 2**62


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


@dataclass
class Subject:
    """A model to explain, and what the self-checks have learned about it so far."""

    model: Callable[..., Any]
    masking: Masking = "delete"
    undirected: bool | None = None
    every_edge: bool = False
    """Explain every stored edge, whether or not it is in reach."""
    profiles: dict[Hashable, Profile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("masking", self.masking, get_args(Masking))
        check_choice("undirected", self.undirected, (None, True, False))


@dataclass(frozen=True)
class Request:
    """The arguments that every method and metric shares."""

    inputs: Any
    index: Any = None
    links: Any = None
    additional_forward_args: Any = None
    internal_batch_size: int | None = None
    show_progress: bool | None = None

    def __post_init__(self) -> None:
        if self.internal_batch_size is not None:
            check_positive("internal_batch_size", self.internal_batch_size)

    @property
    def extra(self) -> tuple:
        extra = self.additional_forward_args
        return () if extra is None else extra if isinstance(extra, tuple) else (extra,)

    @property
    def level(self) -> Level:
        return "link" if self.links is not None else "graph" if self.index is None else "node"


@contextmanager
def open_job(
    subject: Subject, request: Request, level: Level | None = None, *, gradients: bool = True
) -> Iterator[Job | None]:
    """The job, or ``None`` if there are no graphs. The model is restored on any exit.

    ``level`` says what the model returns, where the request does not.
    """
    with guarded(gradients) as guard:
        binding, given = None, request.inputs
        if isinstance(given, Tensor):
            given, binding = captum_call(subject.model, given, request.extra)
        inputs = given if isinstance(given, Inputs) else Inputs(given)
        if not inputs.samples:
            yield None
            return
        backend, level = inputs.backend, level or request.level
        schema = backend.describe(inputs.samples)
        if binding is None:
            binding = bind(subject.model, backend, schema, request.extra, level == "link")
        elif level == "graph":
            level = "rows"
        guard.override_with(backend.overrides)
        guard.adopt(subject.model)
        runner = Runner(subject.model, backend, binding, level, guard)
        sample = max((backend.read(g, schema) for g in inputs.samples), key=lambda g: g.num_edges)
        _check_device(guard, sample)
        if level == "rows" and sample.num_graphs > 1:
            with torch.no_grad():
                rows = len(runner.outputs(on_whole_graph(sample, None, ())))
            runner.level = "graph" if rows == sample.num_graphs else "rows"
        yield Job(subject, request, inputs, runner, sample)


def _check_device(guard: Guard, graph: Graph) -> None:
    devices = {p.device for module in guard.modules for p in module.parameters(recurse=False)}
    for place in {graph.device, *(values.device for values in graph.fields.values())}:
        if devices and place not in devices:
            raise InputError(
                f"the graph is on device {place}, but the model is on {next(iter(devices))}: "
                "move one of them with .to()"
            )


class Job:
    def __init__(
        self, subject: Subject, request: Request, inputs: Inputs, runner: Runner, sample: Graph
    ) -> None:
        self.subject, self.request, self.inputs, self.runner = subject, request, inputs, runner
        self.focus: Focus | None = None
        self.viewer: Any = None
        """Kept here by the methods that read node embeddings."""
        self._whole_output: tuple[Graph, Any] | None = None
        if request.level != "graph" and not inputs.single:
            raise InputError("index= and links= refer to one graph or batch, not to several")
        position = [id(g) for g in inputs.samples].index(id(sample.origins[0][0]))
        features = [f for f in sample.fields if f.name in runner.backend.feature_names[f.side][:1]]
        validated_union([sample], features, position)
        if request.level != "graph":
            self.focus = read_focus(sample, request.index, request.links)
        self.profile = self._profile(sample)
        self.sample = sample.narrowed(self.profile.schema)
        """The input itself if it is ``single``, else one of its first items."""
        if self._whole_output is not None:
            self._whole_output = (self.sample, self._whole_output[1])
        validated_union(
            [self.sample], [f for f in self.profile.read if f not in features], position
        )

    def _profile(self, sample: Graph) -> Profile:
        runner = self.runner
        dtypes = tuple((value.dtype, value.shape[1:]) for value in sample.fields.values())
        empty = tuple(count == 0 for count in sample.node_counts + sample.edge_counts)
        key = (sample.schema, runner.level, sample.device, dtypes, empty)
        # Extra arguments may change what the model does, so nothing is remembered with them.
        profiles = {} if self.request.extra else self.subject.profiles
        if key in profiles:
            for module in profiles[key].modules:
                runner.guard.adopt(module)
        else:
            profiles[key], output = survey(runner, self._probe(sample))
            self._whole_output = (sample, output) if runner.level == "node" else None
        return profiles[key]

    def _probe(self, graph: Graph) -> Examples:
        if self.runner.level == "graph":
            examples = whole_graphs(graph, torch.zeros_like(graph.ends[0]))
            largest = examples.edge_owner.bincount(minlength=examples.size).argmax()
            return examples.select(largest.view(1))
        if self.runner.level == "rows":
            return on_whole_graph(graph, None, ())
        if self.focus is not None and self.focus.nodes.numel() > 0:
            return on_whole_graph(graph, self.focus.nodes[:, :2], self.focus.types)
        types = self.focus.types if self.focus else self.focus_choices(graph)[0]
        first = graph.ends.new_tensor([[graph.offsets("node")[t]] for t in types])
        return on_whole_graph(graph, first, types)

    def focus_choices(self, graph: Graph, links: bool = False) -> list[tuple[int, ...]]:
        """The types of node, or of link, that the model can be asked about."""
        schema, links = graph.schema, links or self.runner.level == "link"
        if len(schema.node_types) == 1:
            return [(0, 0) if links else (0,)]
        output = self.whole_output(graph) if self.runner.level == "node" else None
        if not isinstance(output, dict):
            raise InputError(
                "on a heterogeneous graph the model must return a dict by node type, or else be "
                "told what it scores: pass index=(node_type, nodes) or links=(edge_type, pairs)"
            )
        types = [t for t, name in enumerate(schema.node_types) if output.get(name) is not None]
        if links:
            return sorted({ends for ends in schema.end_types if set(ends) <= set(types)})
        return [(t,) for t in types if graph.node_counts[t] > 0]

    def whole_output(self, graph: Graph) -> Any:
        """A node-level model's output on the graph as it is."""
        if self._whole_output is None or self._whole_output[0] is not graph:
            with torch.no_grad():
                self._whole_output = (graph, self.runner.call(private_copy(graph)))
        return self._whole_output[1]

    @property
    def budget(self) -> int:
        """The nodes and edges in one pass."""
        if self.request.internal_batch_size is not None:
            return _UNLIMITED
        if self.sample.device.type == "cuda":
            return max(1, int(free_memory(self.sample.device) / 8 / self.profile.bytes_per_row))
        # Of a neighbourhood, most rows are only there as context, and replays leave them out.
        return (
            _CPU_CHUNK_ELEMENTS
            * (4 if self.runner.level in ("node", "link") else 1)
            // self.profile.width
        )

    @property
    def most(self) -> int:
        """The examples in one pass."""
        return self.request.internal_batch_size or _UNLIMITED

    def copies(self, examples: Examples, wanted: int) -> int:
        """How many copies of these examples should share a pass."""
        room = min(self.budget // max(examples.cost, 1), self.most // examples.size, wanted)
        if room < 2 or not checks.check_unions(self.runner, self.profile, examples):
            return 1
        passes = -(-wanted // room)
        return -(-wanted // passes)

    def reach(self, graph: Graph, focus_types: tuple[int, ...] = ()) -> Reach:
        profile = self.profile
        if focus_types not in profile.reach:
            measured = Reach(None), Context.WHOLE
            if not self.subject.every_edge and (focus_types or graph.schema.heterogeneous):
                measured = measure_reach(self.runner, graph, focus_types)
            profile.reach[focus_types], profile.context[focus_types] = measured
        return profile.reach[focus_types]

    def blocks(self, budget: int | None = None) -> Iterator[Graph]:
        """The input's graphs, in unions of about ``budget`` nodes and edges."""
        if self.inputs.single:
            return iter([self.sample])
        budget = 4 * min(self.budget, 2**20) if budget is None else budget
        return self.inputs.blocks(self.profile.schema, self.profile.read, budget)

    def count_examples(self) -> int | None:
        """Read and validate all the inputs, where that can be done twice."""
        if self.focus is not None:
            return self.focus.nodes.shape[1]
        if self.runner.level == "rows" or not self.inputs.rereadable:
            return None
        return sum(block.num_graphs for block in self.blocks())

    def examples(self) -> Iterator[Examples]:
        """All the examples in order, a pass's worth at a time."""
        if self.focus is not None:
            total: int | None = self.focus.nodes.shape[1]
            stream = self.crops(
                self.neighbourhoods(self.sample, self.focus.types), self.focus.nodes
            )
        else:
            total = self.sample.num_graphs if self.inputs.single else self.inputs.expected_graphs
            stream = (part for block in self.blocks() for part in self.passes(self.graphs(block)))
        with self.progress(total, "example") as bar:
            for examples in stream:
                yield examples
                bar.update(examples.size)

    def progress(self, total: int | None, unit: str) -> tqdm:
        shown = self.request.show_progress
        return tqdm(
            total=total,
            unit=unit,
            disable=None if shown is None else not shown,
            delay=0 if shown else 2,
            leave=bool(shown),
        )

    def graphs(self, block: Graph) -> Examples:
        """Each graph of a block as an example."""
        live = self.reach(block).live_edges(block)
        partner = find_partners(block, self.subject.undirected, live)
        as_one = self.runner.level == "rows"
        owner = block.node_graph[block.ends[0]] * (not as_one)
        return whole_graphs(block, number_units(partner, owner, block.num_graphs, live), as_one)

    def passes(self, examples: Examples) -> Iterator[Examples]:
        """Split examples into parts that the model can run at once."""
        most = self.most
        if min(examples.size, most) > 1 and not checks.check_unions(
            self.runner, self.profile, examples
        ):
            checks.warn_unbatchable(self.profile)
            most = 1
        for part in examples.split(self.budget, most):
            self._check_memory(part.cost)
            yield part

    def neighbourhoods(self, graph: Graph, focus_types: tuple[int, ...]) -> Neighbourhoods:
        reach = self.reach(graph, focus_types)
        return Neighbourhoods(graph, focus_types, reach, self.subject.undirected)

    def crops(self, index: Neighbourhoods, focus: Tensor) -> Iterator[Examples]:
        """The targets' neighbourhoods. Each is shown to reproduce the whole graph's output."""
        graph, types, profile = index.graph, index.focus_types, self.profile
        if focus.shape[1] == 0:
            return
        context, expected = profile.context[types], None
        if context is not Context.WHOLE:
            expected = self._expected(graph, focus, types)
        elif not self.subject.every_edge:
            checks.warn_once(profile, _NOT_CROPPED)
        costs = index.costs(focus, context)
        self._check_largest(index, focus, costs, context)
        several = context is not Context.WHOLE or graph.num_graphs == 1
        done = 0
        for chosen in consecutive(costs, self.budget, self.most if several else 1):
            for part in self.passes(index.crop(focus[:, chosen], context)):
                if expected is not None and not self._reproduces(part, expected, done):
                    self._widen(index)
                    yield from self.crops(index, focus[:, done:])
                    return
                done += part.size
                yield part

    def _expected(self, graph: Graph, focus: Tensor, types: tuple[int, ...]) -> Tensor:
        whole = on_whole_graph(graph, focus, types)
        if self.runner.level == "node":
            return self.runner.rows(self.whole_output(graph), whole)
        with torch.no_grad():
            return self.runner.outputs(whole)

    @torch.no_grad()
    def _reproduces(self, part: Examples, expected: Tensor, start: int) -> bool:
        try:
            actual = self.runner.outputs(part)
        except Exception:
            return False
        part.remember(actual)
        return agree(actual, expected[start : start + part.size], expected)

    def _widen(self, index: Neighbourhoods) -> None:
        types = index.focus_types
        self.profile.context[types] = Context(self.profile.context[types] + 1)
        if self.profile.context[types] is Context.WHOLE:
            index.reach = self.profile.reach[types] = replace(index.reach, hops=None)

    def _check_largest(
        self, index: Neighbourhoods, focus: Tensor, costs: Tensor, context: Context
    ) -> None:
        """Find a hub before the work starts, not when its turn comes."""
        worst = int(costs.argmax())
        if self._fits(int(costs[worst])):
            return
        cost = int(costs[worst]) if context is Context.WHOLE else index.size(focus[:, worst, None])
        self._check_memory(cost, f"the neighbourhood of target number {worst}")

    def _fits(self, cost: int) -> bool:
        needed = self._bytes(cost)
        return needed < 2**28 or needed < free_memory(self.sample.device)

    def _bytes(self, cost: int) -> float:
        return 3 * cost * self.profile.bytes_per_row  # Forward, masked copies and backward.

    def _check_memory(self, cost: int, what: str = "one pass") -> None:
        if not self._fits(cost):
            raise TooLargeError(
                f"{what} has {cost:,} nodes and edges and needs about "
                f"{self._bytes(cost) / 2**30:.1f} GiB, but "
                f"{free_memory(self.sample.device) / 2**30:.1f} GiB are free. Lower "
                "internal_batch_size if you set it; else leave this example out, or sample its "
                "neighbourhood first (NeighborLoader, dgl.sampling)"
            )


_NOT_CROPPED = (
    "the model's output on a neighbourhood differs from that on the whole graph, so every target "
    "runs on the whole graph. The usual causes are global attention, normalisation over the graph, "
    "and a parameter per node; to regain the speed for the last, look it up by a node field"
)
