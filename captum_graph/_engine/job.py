"""One call's worth of work: the model, the inputs, and the stream of checked examples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from captum_graph._engine import checks, unions
from captum_graph._engine.adjacency import Reach
from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.cropping import Begin, crops
from captum_graph._engine.examples import Examples, whole_graphs
from captum_graph._engine.focus import Focus, read_focus
from captum_graph._engine.guard import Guard, guarded
from captum_graph._engine.inputs import Inputs, captum_call, read_detached, usual_features
from captum_graph._engine.memory import check_pass, keep_freed_blocks
from captum_graph._engine.neighbourhoods import Context
from captum_graph._engine.reach import measure_reach, on_whole_graph, reach_holds
from captum_graph._engine.recall import profile_of
from captum_graph._engine.request import Request, Subject
from captum_graph._engine.routes import Routes
from captum_graph._engine.runner import Level, Runner
from captum_graph._engine.sizing import Sizing
from captum_graph._engine.stops import without_hidden_stops
from captum_graph._engine.survey import survey
from captum_graph._engine.ties import find_partners, number_units
from captum_graph._engine.training_aids import without_checkpoints
from captum_graph._engine.validation import validated_union
from captum_graph._progress import progress
from captum_graph.errors import BindingError, InputError
from captum_graph.graph import Graph, Schema

Result = TypeVar("Result")

_LARGEST_BLOCK = 2**22


@contextmanager
def open_job(
    subject: Subject, request: Request, level: Level | None = None, *, gradients: bool = True
) -> Iterator[Job | None]:
    """The job, or ``None`` if there are no graphs. The model is restored on any exit.

    ``level`` says what the model returns, where the request does not.
    """
    keep_freed_blocks()
    with guarded(gradients) as guard, without_checkpoints(), without_hidden_stops():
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
            binding = subject.binding(backend, schema, request.extra, level == "link")
        elif level == "graph":
            level = "rows"
        guard.override_with(backend.overrides)
        guard.adopt(subject.model)
        runner = Runner(subject.model, backend, binding, level, guard, subject.task)
        samples = (read_detached(backend, native, schema) for native in inputs.samples)
        sample = max(samples, key=_worth_as_sample)
        _check_device(guard, sample)
        if level == "rows" and sample.num_graphs > 1:
            with torch.no_grad():
                rows = len(runner.outputs(on_whole_graph(sample, None, ())))
            runner.level = "graph" if rows == sample.num_graphs else "rows"
        yield (job := Job(subject, request, inputs, runner, sample))
        job.routes.check()


def _worth_as_sample(graph: Graph) -> tuple[int, ...]:
    """The best shows the most of the model, at the least cost."""
    relations = sum(map(bool, graph.edge_counts))
    return relations, min(graph.num_edges, checks.MANY_EDGES), -graph.num_edges


def _check_device(guard: Guard, graph: Graph) -> None:
    own = (p for module in guard.modules for p in module._parameters.values())
    devices = {parameter.device for parameter in own if parameter is not None}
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
        features = usual_features(runner.backend, sample)
        validated_union([sample], features, position)
        if request.level != "graph":
            self.focus = read_focus(sample, request.index, request.links)
        self.profile, output = profile_of(subject, runner, sample, lambda: self._probe(sample))
        self.sample = sample.narrowed(self.profile.schema)
        """The input itself if it is ``single``, else one of its first items."""
        whole = runner.level == "node" or (runner.level == "graph" and sample.num_graphs == 1)
        if whole and output is not None:
            self._whole_output = (self.sample, output)
        if others := [field for field in self.profile.read if field not in features]:
            validated_union([self.sample], others, position)

        self.sizing = Sizing(
            self.profile,
            sample.device,
            request.internal_batch_size,
            runner.level in ("node", "link"),
        )
        runner.reads_only, runner.fusing = self.profile.reads_only, self.profile.fusing
        runner.coarsest, runner.gaps = self.profile.coarsest, self.profile.gaps
        self.routes = Routes(runner, self.profile, subject.masking)

    @property
    def weights(self) -> list[Tensor]:
        """The parameters and buffers that the model uses, without what it has written to them."""
        used, guard = self.profile.weights, self.runner.guard
        return [guard.snapshot.original(t) for t in dict.fromkeys(guard.tensors()) if id(t) in used]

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
                self._whole_output = (graph, self.runner.on_copy(graph))
        return self._whole_output[1]

    def map(
        self, work: Callable[[Examples], Result], begin: Begin | None = None
    ) -> Iterator[Result]:
        """``work`` on all the examples in order.

        A part is done again in smaller ones if it runs out of memory or fails its spot check, and
        without masks if they fail on it.
        """
        for part in self.examples(begin):
            pending = [part]
            while pending:
                examples = pending.pop()
                result = self._attempt(work, examples)
                if result is not None:
                    yield result
                else:
                    pending += reversed(list(self.passes(examples)))

    def _attempt(self, work: Callable[[Examples], Result], examples: Examples) -> Result | None:
        with suppress(torch.cuda.OutOfMemoryError):
            result = work(examples)
            batchable = unions.spot_check_union(self.runner, self.profile, examples)
            return result if self.routes.hold() and batchable else None
        self.sizing.shrink(examples)
        return None

    def copies(self, examples: Examples, wanted: int, budget: int | None = None) -> int:
        """How many copies of these examples should share a pass."""
        room = min(
            (self.sizing.budget_of_copies if budget is None else budget) // max(examples.cost, 1),
            self.sizing.most // examples.size,
            wanted,
        )
        if room < 2 or not unions.check_unions(self.runner, self.profile, examples):
            return 1
        passes = -(-wanted // min(room, self.sizing.most_copies(examples)))
        return -(-wanted // passes)

    def reach(self, graph: Graph, focus_types: tuple[int, ...] = ()) -> Reach:
        profile = self.profile
        if focus_types not in profile.reach:
            measured = Reach(None), Context.WHOLE
            if not self.subject.every_edge and (focus_types or graph.schema.heterogeneous):
                measured = measure_reach(self.runner, graph, focus_types)
            profile.reach[focus_types], profile.context[focus_types] = measured
        return profile.reach[focus_types]

    def blocks(self, passes: int = 1) -> Iterator[Graph]:
        """The input's graphs, in unions for about so many passes. With 0, they come one by one."""
        if self.inputs.single:
            return iter([self.sample])
        budget = min(passes * self.sizing.budget, _LARGEST_BLOCK)
        return self.inputs.blocks(self.profile.schema, self.profile.read, budget, self._needed)

    def _needed(self, native: Any, schema: Schema) -> list[str]:
        """The attributes that the model uses of a graph that is unlike the first."""
        runner, binding = self.runner, self.runner.binding
        with suppress(BindingError):  # A further field may leave it open which one to pass.
            links = runner.level == "link"
            binding = self.subject.binding(runner.backend, schema, self.request.extra, links)
        probe = self._probe(read_detached(runner.backend, native, schema))
        with checked_indices(probe.graph.device):
            profile, _ = survey(replace(runner, binding=replace(binding, passes_graph=True)), probe)
        return [name for *_, name in profile.read] + [name for _, name in profile.schema.others]

    def count_examples(self) -> int | None:
        """Read and validate all the inputs, where that can be done twice."""
        if self.focus is not None:
            return self.focus.nodes.shape[1]
        if self.runner.level == "rows" or not self.inputs.rereadable:
            return None
        return sum(block.num_graphs for block in self.blocks())

    def examples(self, begin: Begin | None = None) -> Iterator[Examples]:
        """All the examples in order, a pass's worth at a time."""
        if self.focus is not None:
            total: int | None = self.focus.nodes.shape[1]
            stream = crops(self, self.sample, self.focus.types, self.focus.nodes, begin)
        else:
            total = self.sample.num_graphs if self.inputs.single else self.inputs.expected_graphs
            stream = (part for block in self.blocks() for part in self.passes(self.graphs(block)))
        if total == 1 and not self.request.show_progress:  # A bar would only ever be empty or full.
            yield from stream
            return
        with progress(total, "example", self.request.show_progress) as bar:
            for examples in stream:
                yield examples
                bar.update(examples.size)

    def graphs(self, block: Graph) -> Examples:
        """Each graph of a block as an example."""
        live = (reach := self.reach(block)).live_edges(block)
        partner = find_partners(block, self.subject.undirected, live)
        as_one = self.runner.level == "rows"
        place = number_units(partner, block.edge_graph, 1 if as_one else block.num_graphs, live)
        examples = whole_graphs(block, place, as_one, has_context=live is not None)
        if self._whole_output is not None and self._whole_output[0] is block:
            examples.remember(self.runner.rows(self._whole_output[1], examples))
        parts = () if live is None else self.passes(examples)
        if not all(reach_holds(self.runner, part, reach) for part in parts):
            self.profile.reach[()] = Reach(None)
            return self.graphs(block)
        return examples

    def passes(self, examples: Examples) -> Iterator[Examples]:
        """Split examples into parts that the model can run at once."""
        most = self.sizing.most
        if min(examples.size, most) > 1 and not unions.check_unions(
            self.runner, self.profile, examples
        ):
            checks.warn_once(self.profile, unions.NOT_BATCHED)
            most = 1
        for part in self.sizing.split(examples, most):
            check_pass(self.profile, part.cost, part.graph.device)
            yield part
