"""The properties that an explainer should have. Each docstring is part of the failure message."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from captum_graph._engine.inputs import read_one
from captum_graph._engine.tasks import Goal, Task
from captum_graph.attr import PoolingAttention
from captum_graph.backend import Backend
from captum_graph.metrics import ground_truth
from captum_graph.testing._candidate import Candidate, NotApplicable, Specimen, where
from captum_graph.testing.models import planted
from captum_graph.testing.sketch import Sketch, batch_of
from captum_graph.testing.strategies import sketches


def require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def same(actual: Any, expected: Any, what: str) -> None:
    torch.testing.assert_close(
        _dense(actual),
        _dense(expected),
        atol=1e-6,
        rtol=1e-5,
        check_dtype=False,
        msg=lambda details: f"{what}: {details}",
    )


def _dense(scores: Any) -> Any:
    if isinstance(scores, Mapping):
        return {key: _dense(value) for key, value in scores.items()}
    if isinstance(scores, list):
        return [_dense(value) for value in scores]
    return scores.to_dense() if isinstance(scores, Tensor) else scores


def _scores(specimen: Specimen, sketch: Sketch, **options: Any) -> Any:
    """Of the graph, or of its first node."""
    return specimen(
        specimen.graph(sketch), **where(specimen.model.level, sketch.typed, 0), **options
    )


def _well_formed(scores: Any, *shape: int) -> None:
    require(isinstance(scores, Tensor), f"the scores are a {type(scores).__name__}, not a tensor")
    require(scores.shape == shape, f"the scores have shape {tuple(scores.shape)}, not {shape}")
    require(scores.is_floating_point() and not scores.requires_grad, "not detached real numbers")
    require(scores.to_dense().isfinite().all(), "the scores hold NaN or infinity")


def shape_and_finiteness(candidate: Candidate, backend: Backend) -> None:
    """There is one finite, detached score per edge, and a row of them per target node."""

    def holds(sketch: Sketch) -> None:
        for level in candidate.levels:
            specimen = candidate.specimen(backend, level)
            _well_formed(_scores(specimen, sketch), len(sketch.edges))
            if level == "node":
                scores = specimen(specimen.graph(sketch), index=[sketch.nodes - 1, 0])
                _well_formed(scores, 2, len(sketch.edges))

    candidate.for_all(sketches(), holds)


def heterogeneous_graphs(candidate: Candidate, backend: Backend) -> None:
    """A heterogeneous graph gets well-formed scores for each relation."""

    def holds(sketch: Sketch) -> None:
        specimen, graph = candidate.specimen(backend, typed=True), read_one(sketch.on(backend))[1]
        scores = _scores(specimen, sketch)
        require(set(scores) == set(graph.schema.edge_types), "the scores are no dict by edge type")
        for key, count in zip(graph.schema.edge_types, graph.edge_counts):
            _well_formed(scores[key], count)

    candidate.for_all(sketches(heterogeneous=True), holds)


def determinism(candidate: Candidate, backend: Backend) -> None:
    """A second call or a second explainer gives the same scores, whatever the global seed."""

    def holds(sketch: Sketch) -> None:
        results = []
        for seed, number in enumerate((0, 0, 1)):
            torch.default_generator.manual_seed(seed)
            results.append(_scores(candidate.specimen(backend, copy=number), sketch))
        same(results[1], results[0], "a second call differs")
        same(results[2], results[0], "a second explainer differs")

    candidate.for_all(sketches(), holds)


def batch_invariance(candidate: Candidate, backend: Backend) -> None:
    """In a list, a batch or a sequence of nodes, each example scores as it does alone."""

    def holds(several: list[Sketch]) -> None:
        graphs = [sketch.on(backend) for sketch in several]
        if "graph" in candidate.levels:
            specimen = candidate.specimen(backend, "graph")
            alone = [specimen(graph) for graph in graphs]
            same(list(specimen(graphs)), alone, "a list differs")
            same(specimen(batch_of(graphs, backend)), torch.cat(alone), "a batch differs")
        if "node" in candidate.levels:
            specimen, nodes = candidate.specimen(backend, "node"), [several[0].nodes - 1, 0]
            alone = [specimen(graphs[0], index=node) for node in nodes]
            same(specimen(graphs[0], index=nodes), torch.stack(alone), f"index={nodes} differs")

    candidate.for_all(st.lists(sketches(), min_size=2, max_size=3), holds)


def chunk_invariance(candidate: Candidate, backend: Backend) -> None:
    """``internal_batch_size`` does not change the scores."""

    def holds(several: list[Sketch]) -> None:
        specimen, graphs = candidate.specimen(backend), [s.on(backend) for s in several]
        explain = partial(specimen, graphs)
        if specimen.model.level == "node":
            explain = partial(specimen, graphs[0], index=list(range(several[0].nodes))[:3])
        same(explain(internal_batch_size=2), explain(), "internal_batch_size=2 differs")

    candidate.for_all(st.lists(sketches(max_nodes=5), min_size=3, max_size=3), holds)


def equivariance(candidate: Candidate, backend: Backend) -> None:
    """Relabelling the nodes and reordering the edges moves the scores along."""
    if hasattr(candidate.prototype, "seed"):
        raise NotApplicable("the method draws noise for each edge")

    def holds(sketch: Sketch) -> None:
        generator = torch.Generator().manual_seed(sketch.seed)
        nodes, edges = (
            torch.randperm(n, generator=generator) for n in (sketch.nodes, len(sketch.edges))
        )
        labels = nodes.argsort()
        moved = backend.from_tensors(labels[sketch.edge_index[:, edges]], sketch.x[nodes])
        for level in candidate.levels:
            specimen = candidate.specimen(backend, level)
            scores = specimen(moved, **where(level, False, int(labels[0])))
            what = f"with the nodes in order {nodes.tolist()} and the edges in {edges.tolist()}"
            same(scores, _scores(specimen, sketch)[edges], what)

    candidate.for_all(sketches(), holds)


def receptive_field(candidate: Candidate, backend: Backend) -> None:
    """An edge scores 0 if neither it nor its reverse can carry a message to the target node."""
    if "node" not in candidate.levels:
        raise NotApplicable("the explainer is not for nodes")

    def holds(sketch: Sketch) -> None:
        near = {0} | {source for source, target in sketch.edges if target == 0}  # Of two layers.
        for (source, target), score in zip(
            sketch.edges, _scores(candidate.specimen(backend, "node"), sketch)
        ):
            reaches = target in near or (source in near and (target, source) in sketch.edges)
            require(reaches or score == 0, f"for node 0, edge {source, target} scores {score:.3g}")

    candidate.for_all(sketches(), holds)


def _differ_somewhere(first: Any, second: Any, message: str) -> None:
    examples = [Sketch.random(seed) for seed in range(6)]
    differ = (not torch.allclose(first(sketch), second(sketch)) for sketch in examples)
    require(any(differ), f"{message}, on six graphs.\nSmallest input: {examples[0]!r}")


def dependence_on_weights(candidate: Candidate, backend: Backend) -> None:
    """A model with other weights gets other scores (Adebayo et al., 2018)."""
    first, second = (partial(_scores, candidate.specimen(backend, seed=seed)) for seed in (0, 1))
    _differ_somewhere(first, second, "two unrelated models get the same scores")


def dependence_on_target(candidate: Candidate, backend: Backend) -> None:
    """Another class gets other scores."""
    if candidate.is_binary or isinstance(candidate.prototype, PoolingAttention):
        raise NotApplicable("the scores are not meant to depend on the class")
    first, second = (partial(_scores, candidate.specimen(backend), target=t) for t in (0, 1))
    _differ_somewhere(first, second, "classes 0 and 1 get the same scores")


def completeness(candidate: Candidate, backend: Backend) -> None:
    """The scores add up to the target's change from the graph without edges."""
    prototype = candidate.prototype
    if not getattr(prototype, "complete", getattr(prototype, "has_convergence_delta", bool)()):
        raise NotApplicable("the method does not claim it")
    if "graph" not in candidate.levels:
        raise NotApplicable("it is checked on whole graphs")

    def holds(sketch: Sketch) -> None:
        specimen = candidate.specimen(backend, "graph")
        goal = Goal(getattr(prototype, "task", Task(None)), torch.tensor([specimen.target]))
        with torch.no_grad():
            ends = (sketch, Sketch(sketch.nodes, [], sketch.seed))
            whole, bare = (float(goal(specimen.model(specimen.graph(end)))) for end in ends)
        scores = _scores(specimen, sketch)
        require(
            abs(scores.sum() - (whole - bare)) <= 0.02 * scores.abs().sum() + 1e-6,
            f"they add up to {scores.sum():.4g}, but the change is {whole - bare:.4g}",
        )

    candidate.for_all(sketches(), holds)


def planted_motif(candidate: Candidate, backend: Backend) -> None:
    """Where only the edges of one triangle move the output, they rank above the others."""
    specimen, aucs = candidate.specimen(backend, motif=True), []
    for sketch, x, truth in map(planted, range(5)):
        graph = backend.from_tensors(sketch.edge_index, x)
        if specimen.model.level == "node":
            truth = truth & (sketch.edge_index == 0).any(0)
        scores = specimen(graph, **where(specimen.model.level, False, 0))
        aucs.append(float(ground_truth(scores, truth).pooled_auc))
    auc = sum(aucs) / len(aucs)
    require(
        auc >= 0.8,
        f"the AUC of the triangle 0, 1, 2 is {auc:.2f}.\nSmallest input: {planted(0)[0]!r}",
    )


def no_side_effects(candidate: Candidate, backend: Backend) -> None:
    """The model, in train mode too, the graph and the global generator are left as they were."""

    def state(model: torch.nn.Module, graph: Any) -> dict[str, Any]:
        read = read_one(graph)[1]
        return {
            "the model's weights": [t.tolist() for t in model.state_dict().values()],
            "the model's gradients": [
                (p.grad is None, p.requires_grad) for p in model.parameters()
            ],
            "the model's mode": [module.training for module in model.modules()],
            "the model's attributes or hooks": [
                {name: len(v) if isinstance(v, dict) else 0 for name, v in vars(module).items()}
                for module in model.modules()
            ],
            "the graph": [read.schema, *(t.tolist() for t in (read.ends, *read.fields.values()))],
            "the global generator": torch.get_rng_state().tolist(),
        }

    def holds(sketch: Sketch) -> None:
        specimen, graph = candidate.specimen(backend, copy=2), sketch.on(backend)
        specimen.model.zero_grad()  # So that one example's damage does not hide the next one's.
        before = state(specimen.model.train(), graph)
        specimen(graph, **where(specimen.model.level, False, 0))
        after = state(specimen.model, graph)
        changed = [name for name in before if before[name] != after[name]]
        require(not changed, f"the call changed {' and '.join(changed)}")

    candidate.for_all(sketches(), holds)


def backend_agreement(candidate: Candidate, backend: Backend) -> None:
    """The same weights on the same graph get the same scores on every backend."""
    first = candidate.backends[0]
    if backend is first:
        raise NotApplicable("the other backends are compared with this one")

    def holds(sketch: Sketch) -> None:
        for level in candidate.levels:
            ours, theirs = (_scores(candidate.specimen(b, level), sketch) for b in (backend, first))
            same(ours, theirs, f"{type(first).__name__} differs")

    candidate.for_all(sketches(), holds)


def saving_and_loading(candidate: Candidate, backend: Backend) -> None:
    """``type(explainer).load(path, model)`` after ``save(path)`` gives the same scores."""
    if not hasattr(candidate.prototype, "save"):
        raise NotApplicable("the explainer has no save()")
    specimen = candidate.specimen(backend)
    with tempfile.TemporaryDirectory() as folder:
        specimen.explainer.save(path := Path(folder) / "explainer")
        loaded = type(specimen.explainer).load(path, specimen.model)
    other = Specimen(loaded, specimen.model, specimen.target)

    def holds(sketch: Sketch) -> None:
        same(_scores(other, sketch), _scores(specimen, sketch), "the loaded explainer differs")

    candidate.for_all(sketches(), holds)


ALL = (
    shape_and_finiteness,
    no_side_effects,
    determinism,
    batch_invariance,
    chunk_invariance,
    equivariance,
    receptive_field,
    heterogeneous_graphs,
    dependence_on_weights,
    dependence_on_target,
    completeness,
    planted_motif,
    backend_agreement,
    saving_and_loading,
)
