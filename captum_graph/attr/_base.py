"""What every method inherits: the walk from the user's arguments to chunks, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from captum.attr import Attribution
from captum.log import log_usage
from torch import Tensor, nn

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.examples import Examples
from captum_graph._engine.job import Job, open_job
from captum_graph._engine.request import Request, Subject
from captum_graph._engine.results import Results
from captum_graph._engine.runner import Level, Masking
from captum_graph._engine.tasks import Goal, Targets, Task, TaskName
from captum_graph._engine.variables import Variables, Wrt, check_wrt
from captum_graph._masked_model import MaskedModel
from captum_graph.errors import InputError, UnsupportedModelError
from captum_graph.masking.primitives import is_finite

Explain = Callable[[Chunk], Tensor]
"""Scores a chunk's variables: ``[goals, variables]``."""

WrtArgument = Wrt | tuple[Wrt, ...] | None


class GraphAttribution(Attribution):
    """Base of all methods. The arguments of ``attribute`` are described in docs/interface.md.

    Args:
        model: A module or any callable, of a graph or of its fields by name.
        task: ``"multiclass"``, ``"binary"``, ``"multilabel"`` or ``"regression"``. With a
            classification task the target's log-odds are explained; without one, its raw column.
        probabilities: Whether the outputs are probabilities, not logits or log-probabilities.
        masking: ``"delete"``, where mask 0 gives the output without that edge, or ``"message"``,
            which scales messages only, as PyG and DGL do.
        undirected: Whether an edge shares its mask with its reverse. By default it does in each
            graph where every edge has one.
    """

    additive: ClassVar[bool] = True
    """Whether tied edges split their score between them, or each get all of it."""

    complete: ClassVar[bool] = False
    """Whether an example's scores add up to the target's change from the baseline."""

    single_pass: ClassVar[bool] = False
    """Whether the work is so short that validating all inputs first would not pay."""

    one_gradient: ClassVar[bool] = False
    """Whether it starts with ``chunk.differentiable``, a pass that can then check a crop too."""

    attributable: ClassVar[tuple[Wrt, ...]] = ("edges", "nodes", "node_features", "edge_features")

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        task: TaskName | None = None,
        probabilities: bool = False,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        super().__init__(model)
        self.task = Task(task, probabilities)
        self._subject = Subject(model, masking, undirected, self.task)

    @classmethod
    def get_name(cls) -> str:
        return cls.__name__

    @property
    def multiplies_by_inputs(self) -> bool:
        return False

    def _attribute(
        self,
        explain: Explain,
        request: Request,
        target: Any,
        wrt: WrtArgument,
        task: Task | None = None,
        level: Level | None = None,
        rows: int | None = None,
    ) -> Any:
        """Run ``explain`` on every chunk. ``rows`` asks for a leading dimension, as "all" does."""
        targets, given = Targets(task or self.task, target), request.inputs
        if isinstance(given, tuple) and len(given) == 1 and isinstance(given[0], Tensor):
            alone = replace(request, inputs=given[0])
            return (self._attribute(explain, alone, target, wrt, task, level, rows),)
        if isinstance(self.forward_func, MaskedModel):
            return self._attribute_masks(explain, request, targets, wrt)
        default: Wrt = "node_features" if isinstance(given, Tensor) else "edges"
        kinds = tuple(wrt) if isinstance(wrt, (tuple, list)) else (wrt or default,)
        check_wrt(kinds)
        if not set(kinds) <= set(self.attributable):
            raise InputError(f"{self.get_name()} can only score {self.attributable}, not {kinds}")
        with open_job(self._subject, request, level) as job:
            finished: list[Any] = [[] for _ in kinds]
            if job is not None:
                quick = self.single_pass and not job.inputs.single
                count = job.inputs.expected_graphs if quick else job.count_examples()
                if count == 0:
                    raise InputError("index= or links= is empty")
                if count is not None and not quick:
                    targets.check_count(count)
                results = Results(job, kinds, targets.all or rows is not None, count)

                for variables, scores in self._scores(explain, job, kinds, targets, results):
                    results.add(variables, scores, self.additive)
                if job.runner.level != "rows":
                    targets.check_count(results.count)
                finished = results.finish()
        return tuple(finished) if isinstance(wrt, (tuple, list)) else finished[0]

    def _scores(
        self, explain: Explain, job: Job, wrt: Sequence[Wrt], targets: Targets, results: Results
    ) -> Iterator[tuple[Variables, Tensor]]:
        begun: list[Chunk] = []

        def chunk_of(examples: Examples) -> Chunk:
            if begun and (chunk := begun.pop()).examples is examples:
                return chunk
            chunk = Chunk(job, examples, wrt, targets, results.count)
            results.check_room(chunk.variables)
            return chunk

        def begin(examples: Examples) -> object:
            begun.append(chunk := chunk_of(examples))
            return chunk.differentiable

        def score(examples: Examples) -> tuple[Variables, Tensor]:
            chunk = chunk_of(examples)
            return chunk.variables, self._checked(explain(chunk))

        return job.map(score, begin if self.one_gradient else None)

    def _attribute_masks(
        self, explain: Explain, request: Request, targets: Targets, wrt: WrtArgument
    ) -> Tensor:
        """Captum's tensor contract: starting weights in, scores of the same shape out."""
        masked, masks = self.forward_func, request.inputs
        if not isinstance(masks, Tensor) or request.level != "graph" or wrt not in (None, "edges"):
            raise InputError("with a MaskedModel, inputs are masks [B, E], and no index or wrt")
        targets.check_count(len(masks))
        with torch.enable_grad(), masked.open(request.internal_batch_size, self.task) as job:
            chunks = masked.chunks(job, masks.detach().clone(), targets)
            scores = torch.cat([self._checked(explain(chunk)) for chunk in chunks], dim=1)
        scores = scores.view(len(scores), *masks.shape).to(masks.dtype)
        return scores if targets.all else scores[0]

    def _checked(self, scores: Tensor) -> Tensor:
        if not is_finite(scores):
            raise UnsupportedModelError(
                f"{self.get_name()} met NaN or infinity in the model's output or gradient. Look "
                "for a square root, a norm or a division at 0 in the model"
            )
        return scores.detach()


class PlainAttribution(GraphAttribution):
    """A method whose ``attribute`` has no arguments of its own. It implements ``_explain``."""

    def _explain(self, chunk: Chunk) -> Tensor:
        raise NotImplementedError

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        internal_batch_size: int | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score the edges, nodes or features of ``inputs``."""
        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        return self._attribute(self._explain, request, target, wrt)


class LayerAttribution(PlainAttribution):
    """A method that reads a score per node off one of the model's layers, in one pass."""

    additive = False
    single_pass = True
    attributable = ("edges", "nodes")

    def __init__(
        self,
        model: Callable[..., Any],
        layer: nn.Module | None = None,
        *,
        task: TaskName | None = None,
        probabilities: bool = False,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        super().__init__(
            model, task=task, probabilities=probabilities, masking=masking, undirected=undirected
        )
        self.layer = layer


class PathAttribution(GraphAttribution):
    """A method whose scores add up to the target's change from a baseline."""

    complete = True

    @property
    def multiplies_by_inputs(self) -> bool:
        return True

    def has_convergence_delta(self) -> bool:
        return True

    def _attribute_from(
        self,
        baselines: Any,
        share_out: Callable[[Chunk, list[Goal], Tensor], Tensor],
        request: Request,
        target: Any,
        wrt: WrtArgument,
        return_delta: bool,
    ) -> Any:
        deltas: dict[int, Tensor] = {}  # By first example, since a chunk may be done again.

        def explain(chunk: Chunk) -> Tensor:
            baseline, goals = chunk.read(baselines, "baselines"), chunk.goals()
            scores = share_out(chunk, goals, baseline)
            if return_delta:
                with torch.no_grad():
                    start = chunk.model(sanitise=True)(baseline)
                change = chunk.values(goals, chunk.outputs) - chunk.values(goals, start)
                deltas[chunk.start] = chunk.total(scores) - change
            return scores

        scores = self._attribute(explain, request, target, wrt)
        if not return_delta:
            return scores
        delta = torch.cat(list(deltas.values()), dim=1) if deltas else torch.zeros(1, 0)
        return scores, delta if isinstance(target, str) else delta[0]


class PerturbationAttribution(GraphAttribution):
    """A method that switches variables to a baseline, in more passes the more of them there are."""

    def _attribute_by_size(
        self,
        baselines: Any,
        score: Callable[[Chunk, list[Goal], Tensor], Tensor],
        request: Request,
        target: Any,
        wrt: WrtArgument,
        level_from: int | None = None,
        shortcut: Callable[[Chunk, Tensor], Tensor | None] | None = None,
    ) -> Any:
        def explain(chunk: Chunk) -> Tensor:
            baseline = chunk.read(baselines, "baselines")
            if shortcut is not None and (scores := shortcut(chunk, baseline)) is not None:
                return scores
            scores = baseline.new_zeros(len(chunk.goals()), len(baseline))
            for part, variables, goals in chunk.by_size(level_from):
                scores[:, variables] = score(part, goals, baseline[variables]).to(scores)
            return scores

        return self._attribute(explain, request, target, wrt)
