"""What one watched pass tells about a model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._engine.adjacency import Reach
from captum_graph._engine.examples import Examples
from captum_graph._engine.neighbourhoods import Context
from captum_graph._engine.rounding import nearest
from captum_graph._engine.runner import Fusing, Route, RowPerNodeError, Runner, private_copy
from captum_graph._engine.stops import Gaps
from captum_graph._replay.deferred import FEATURE_WIDTH
from captum_graph._replay.tape import leaves
from captum_graph.errors import UnsupportedModelError
from captum_graph.graph import Field, Schema
from captum_graph.masking.primitives import METADATA

_ATTENTION = ("multi_head_attention_forward", "scaled_dot_product_attention")
"""They work on every pair of nodes, but return nothing of that shape."""


@dataclass(eq=False)
class Profile:
    """What is known about one model on graphs of one schema. The checks add to it."""

    schema: Schema
    """Without the graph-level attributes, if the model does not need them."""
    read: list[Field]
    """The fields that the model looks at."""
    weights: set[int]
    """The ``id`` of each parameter and buffer that it uses."""
    dtype: torch.dtype
    coarsest: torch.dtype
    """The least precise type that it computes in."""
    width: int
    """The widest row that it computes for a node or an edge."""
    mean_width: float
    """The values per node or edge in the average tensor that a pass makes."""
    bytes_per_row: float
    """What a pass allocates, per node or edge."""
    reads_only: bool
    """Whether it leaves its input features alone."""
    gaps: Gaps
    fusing: Fusing
    pair_width: int
    """The most values that it computes for every pair of nodes; 0 unless it is such a dense one."""
    pads: bool = False
    """Whether those pairs lie within each graph, padded to the largest, and not across them."""
    reach: dict[tuple[int, ...], Reach] = field(default_factory=dict)
    context: dict[tuple[int, ...], Context] = field(default_factory=dict)
    batchable: bool = True
    replayable: bool | None = None
    replays_delete: bool = True
    """Whether replays also hold for masks of exactly 0."""
    replaces_kernels: bool | None = None
    """Whether the library has kernels of its own, and the model gives the same without them."""
    local_from: float = 0
    """The variables per example from which computing only what each one reaches may pay."""
    passed: set[str] = field(default_factory=set)
    """The checks that need not run again."""
    checked_routes: set[Route] = field(default_factory=set)
    """Those on which masks were shown to equal deletion."""
    warned: set[str] = field(default_factory=set)
    codes: dict[Field, Tensor] | None = None
    stamp: Any = None
    """The state of the model that all this was found in."""
    witness: tuple[Examples, Tensor] | None = None
    """A small input, and the model's outputs on it."""

    @property
    def training_dtype(self) -> torch.dtype:
        """For what we optimise. In half precision, Adam's small steps and squares would vanish."""
        return torch.promote_types(self.dtype, torch.float32)


class _Watcher(TorchFunctionMode):
    def __init__(self, row_counts: set[int], *node_counts: int) -> None:
        super().__init__()
        self.row_counts = row_counts
        self.pair_widths = {count: 0 for count in node_counts if count > 1}
        self.used: set[int] = set()
        self.widths: set[int] = set()
        self.bytes = self.tensors = 0
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in METADATA:
            return result
        if isinstance(result, (Tensor, tuple)) and func.__name__ not in ("__get__", "size"):
            self.used.update(map(id, leaves((args, kwargs))))
        dense = isinstance(result, Tensor) and result.layout == torch.strided
        if dense and result._base is None and not any(result is value for value in args):
            self.bytes += result.nbytes
            self.tensors += 1
            self.dtypes.add(result.dtype)
            if result.dim() > 1 and len(result) in self.row_counts and len(result) > 0:
                self.widths.add(result.numel() // len(result))
        queries = leaves((args, kwargs))[0].shape[:-1] if func.__name__ in _ATTENTION else ()
        for count, width in self.pair_widths.items():
            if dense and result.shape.count(count) > 1:
                self.pair_widths[count] = max(width, result.numel() // count**2)
            elif count in queries:
                self.pair_widths[count] = max(width, 1)
        return result


def survey(runner: Runner, sample: Examples) -> tuple[Profile, Any]:
    """Run the model on ``sample``. Returns its profile, and its output."""
    try:
        return _survey(runner, sample)
    except Exception:
        schema = sample.graph.schema
        if schema.others:  # A model that has only seen batches expects a list of names, not a name.
            with suppress(Exception):
                graph = sample.graph.narrowed(replace(schema, collated=True))
                return _survey(runner, replace(sample, graph=graph))
        raise


@torch.no_grad()
def _survey(runner: Runner, sample: Examples) -> tuple[Profile, Any]:
    graph = private_copy(sample.graph)
    watcher = _Watcher(set(graph.node_counts + graph.edge_counts), graph.num_nodes)
    with watcher, Gaps(runner.backend) as gaps:
        output = runner.call(graph, runner.links(sample))
    rows = runner.rows(output, sample)
    if runner.level == "graph":
        _refuse_row_per_node(runner, sample, output)
    modules, owned = runner.guard.modules, set(map(id, runner.guard.tensors()))
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
    read = [f for f, value in graph.fields.items() if id(value) in watcher.used]
    if scripted or not read:  # The model works out of sight.
        read = [f for f in graph.fields if f.name in runner.backend.feature_names[f.side]]
    features = [graph.fields[f][0].numel() for f in read if len(graph.fields[f])]
    widths = watcher.widths | set(features)
    # Wide input features are projected once, so they count for little.
    width = max([*(w // 16 if w > FEATURE_WIDTH and w in features else w for w in widths), 16])
    fusing = runner.fusing = Fusing(width)
    halves = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in watcher.dtypes]
    runner.coarsest = [*halves, rows.dtype][0]
    bytes_per_row = watcher.bytes / max(sample.cost, 1)
    profile = Profile(
        schema=_least_schema(runner, sample, rows),
        read=read,
        weights=owned if scripted else owned & watcher.used,
        dtype=rows.dtype,
        coarsest=runner.coarsest,
        width=width,
        gaps=gaps,
        fusing=fusing,
        pair_width=watcher.pair_widths.get(graph.num_nodes, 0),
        mean_width=bytes_per_row / rows.itemsize / max(watcher.tensors, 1),
        bytes_per_row=bytes_per_row,
        reads_only=all(
            value._version == 0 and torch.equal(value, sample.graph.fields[field])
            for field, value in graph.fields.items()
            if field in read
        ),
    )
    return profile, output


def survey_pairs(runner: Runner, profile: Profile, union: Examples) -> None:
    """A square on one graph may be a layer as wide as the graph is large. A union settles it."""
    total, largest = union.graph.num_nodes, int(union.node_owner.bincount().max())
    with _Watcher(set(), total, largest) as watcher:
        runner.outputs(union)
    profile.pads = not watcher.pair_widths.get(total)
    if profile.pads and not watcher.pair_widths.get(largest, 1):
        profile.pair_width = 0


def _least_schema(runner: Runner, sample: Examples, expected: Tensor) -> Schema:
    """Labels and names are slow to batch, so they are left out unless they change the output."""
    schema = sample.graph.schema
    lean = replace(schema, others=())
    narrowed = replace(sample, graph=sample.graph.narrowed(lean))
    agrees = partial(runner.agree, expected=expected)

    def repeats(examples: Examples) -> bool:
        return agrees(nearest(partial(runner.outputs, examples), expected, agrees))

    try:
        same = repeats(narrowed)
        if not same:
            runner.fusing = None  # Its rounding may have tipped a choice of the model's.
            same = repeats(narrowed)
        if same and schema.others and runner.binding.passes_graph:
            # The model may read one with a default that this graph happens to have.
            unusable = replace(sample, graph=sample.graph.ownerless())
            same = repeats(unusable)
        if same:
            return lean
    except Exception:
        if not schema.others:
            raise
    if not schema.others or not repeats(sample):
        raise UnsupportedModelError(
            "the model gives different outputs for the same graph, even in eval mode. "
            "Look for sampling, or for F.dropout without training=self.training"
        )
    return schema


def _refuse_row_per_node(runner: Runner, sample: Examples, output: Tensor) -> None:
    """A vector as long as there are nodes may be a graph's classes. One more node settles it."""
    graph = sample.graph
    if output.dim() == 0 or len(output) != graph.num_nodes or graph.schema.heterogeneous:
        return
    nodes = torch.arange(graph.num_nodes + 1, device=graph.device).clamp(max=graph.num_nodes - 1)
    larger = graph.take(
        nodes, torch.arange(graph.num_edges, device=graph.device), graph.ends, None, graph.origins
    )
    try:
        grew = len(runner.call(larger)) == len(nodes)
    except Exception:  # A model for one size of graph.
        return
    if grew:
        raise RowPerNodeError.of(tuple(output.shape))
