"""Measures which edges an output depends on, by experiment on a small graph of known shape.

The probe is a ladder: rungs of a few nodes of every type, with edges only between neighbouring
rungs. Targets sit on the middle rung. Edges enter it from the left and leave it to the right, so
the two sides tell which way messages flow. Nothing is assumed about the model's layers.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from captum_graph._engine.adjacency import Reach
from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.checks import chance, deletable
from captum_graph._engine.examples import Examples, whole_graphs
from captum_graph._engine.neighbourhoods import Context, Neighbourhoods
from captum_graph._engine.rounding import is_coarse, least_change
from captum_graph._engine.runner import Runner
from captum_graph.graph import Field, Graph
from captum_graph.masking.primitives import along

MAX_HOPS = 24
"""A model that looks further is taken to see the whole graph."""

_LANES = 5


class Ladder:
    """A probe graph with the schema of ``graph``, and features drawn from it.

    Args:
        same_size: Keep the node counts, for a model that holds a parameter per node.
    """

    def __init__(self, graph: Graph, same_size: bool = False, depth: int = MAX_HOPS + 1) -> None:
        generator, device = torch.Generator().manual_seed(0), graph.device
        self.depth = depth
        if same_size:
            self.depth = min(self.depth, (min(filter(None, graph.node_counts)) // _LANES - 1) // 2)
        self.used = (2 * self.depth + 1) * _LANES
        # Counts differ between types, so that a tensor's length tells its type.
        counts = tuple(
            count if same_size or count == 0 else self.used + t
            for t, count in enumerate(graph.node_counts)
        )
        indices = tuple(
            self._edges(generator)[:, : None if count else 0].to(device)
            for count in graph.edge_counts
        )
        sizes = {"node": counts, "edge": [index.shape[1] for index in indices]}
        fields = {}
        for field, values in graph.fields.items():
            size = sizes[field.side][field.type]
            rows = torch.randint(max(len(values), 1), (size,), generator=generator, device="cpu")
            fields[field] = drawn = values[rows.to(device)]
            if field.side == "node" and drawn.is_floating_point() and drawn.numel() > 0:
                # Constant features would hide who sent a message. Float codes keep their floor.
                spread = min(float(drawn.nan_to_num().abs().mean()) or 1.0, 0.4)
                drawn += spread * torch.rand(drawn.shape, generator=generator, device="cpu").to(
                    drawn
                )
        self.graph = Graph(graph.schema, counts, indices, fields, graph.origins[:1])

    def rung(self, nodes: Tensor) -> Tensor:
        """The middle rung has the first nodes, then come 1, -1, 2, -2 and so on."""
        number = nodes // _LANES
        return torch.where(number % 2 == 1, (number + 1) // 2, -(number // 2))

    def _node(self, rung: Tensor, lane: Tensor) -> Tensor:
        return torch.where(rung > 0, 2 * rung - 1, -2 * rung) * _LANES + lane % _LANES

    def _edges(self, generator: torch.Generator) -> Tensor:
        nodes = torch.arange(self.used, device="cpu")
        rung, lane, edges = self.rung(nodes), nodes % _LANES, []
        for step, turn, share in ((1, 0, 1.0), (1, 1, 0.5), (-1, 1, 1.0), (-1, 2, 0.5)):
            kept = (torch.rand(self.used, generator=generator, device="cpu") < share) & (
                (rung + step).abs() <= self.depth
            )
            if step < 0:
                kept &= (rung != 0) & (rung != 1)
            edges.append(torch.stack([nodes, self._node(rung + step, lane + turn)])[:, kept])
        joined = torch.cat(edges, dim=1)
        return joined[:, joined[1].argsort(stable=True)]  # Some aggregations need this order.

    def focus(self, focus_types: tuple[int, ...]) -> Tensor:
        lanes, offsets = torch.arange(_LANES, device=self.graph.device), self.graph.offsets("node")
        rows = [offsets[t] + (lanes + row) % _LANES for row, t in enumerate(focus_types)]
        return torch.stack(rows)

    def relabelled(self, side: int, hops: int) -> Graph:
        """The same shape, with other nodes and edge features beyond ``hops`` on one side."""

        def moved(nodes: Tensor) -> Tensor:
            rung = self.rung(nodes)
            return torch.where(rung * side > hops, self._node(rung, nodes + 1), nodes)

        graph, far = self.graph, self._beyond(side, hops)
        fields = dict(graph.fields)
        for field, values in fields.items():
            if field.side == "edge" and _is_sent(field, values):
                changed = along(far[field.type], 0, values.dim())
                fields[field] = torch.where(changed, values.roll(1, 0), values)
        indices = tuple(moved(index) for index in graph.edge_indices)
        return _sorted_by_target(replace(graph, edge_indices=indices, fields=fields))

    def cut(self, side: int, hops: int) -> Graph:
        """Without the edges beyond ``hops`` on one side."""
        return self.graph.keep_edges(~torch.cat(self._beyond(side, hops)))

    def _beyond(self, side: int, hops: int) -> list[Tensor]:
        return [(self.rung(index) * side > hops).any(0) for index in self.graph.edge_indices]


def _is_sent(field: Field, values: Tensor) -> bool:
    """Whether it can be a message. An edge's weight counts in a degree, like the edge itself."""
    return field.side == "node" or values.dim() > 1 or not values.is_floating_point()


def _sorted_by_target(graph: Graph) -> Graph:
    order = (graph.edge_type * graph.num_nodes + graph.ends[1]).argsort(stable=True)
    nodes = torch.arange(graph.num_nodes, device=graph.device)
    return graph.take(nodes, order, graph.ends[:, order], None, graph.origins)


def on_whole_graph(graph: Graph, focus: Tensor | None, focus_types: tuple[int, ...]) -> Examples:
    """All the targets on one copy of the graph: good for outputs, not for masks."""
    whole = whole_graphs(graph, graph.ends.new_zeros(1).expand(graph.num_edges), as_one=True)
    if focus is None:
        return whole
    return replace(whole, size=focus.shape[1], focus=focus, focus_types=focus_types)


@torch.no_grad()
def measure_reach(
    runner: Runner, graph: Graph, focus_types: tuple[int, ...]
) -> tuple[Reach, Context]:
    """The model's reach, and the least context in which a crop reproduces its output."""
    for same_size in (False, True):
        with suppress(Exception), checked_indices(graph.device):  # It may be tied to its own graph.
            ladder = Ladder(graph, same_size)
            if ladder.depth >= 2:
                return _measure(runner, ladder, focus_types)
    return Reach(None), Context.WHOLE


def _measure(runner: Runner, ladder: Ladder, focus_types: tuple[int, ...]) -> tuple[Reach, Context]:
    graph = ladder.graph
    focus = ladder.focus(focus_types) if focus_types else None

    def outputs(variant: Graph) -> Tensor:
        return runner.outputs(on_whole_graph(variant, focus, focus_types))

    expected = outputs(graph)
    rounding = least_change(expected, lambda: outputs(graph))

    def matters(variant: Graph) -> bool:
        return bool(((outputs(variant) - expected).abs() > rounding).any())

    def hops_on(side: int, vary: Callable[[int, int], Graph]) -> int:
        unchanged = (hops for hops in range(ladder.depth) if not matters(vary(side, hops)))
        return next(unchanged, ladder.depth)

    dead = tuple(
        t
        for t, count in enumerate(graph.edge_counts)
        if graph.schema.heterogeneous
        and count
        and not matters(graph.keep_edges(graph.edge_type != t))
    )
    if len(dead) == sum(map(bool, graph.edge_counts)):  # More likely, the output is saturated here.
        dead = ()
    if focus is None:
        return Reach(None, dead_relations=dead), Context.WHOLE
    inward, outward = (hops_on(side, ladder.relabelled) for side in (-1, 1))
    if inward == outward == 0:  # The model reads structure alone.
        inward, outward = (hops_on(side, ladder.cut) for side in (-1, 1))
    hops = max(inward, outward, 1)
    receivers = (1,) if outward == 0 else (0,) if inward == 0 else (0, 1)
    if hops >= ladder.depth:
        return Reach(None, dead_relations=dead), Context.WHOLE
    reach = Reach(hops, receivers, dead)
    neighbourhoods = Neighbourhoods(graph, focus_types, reach)
    contexts = [Context.STAND_INS, Context.RIM]
    if not is_coarse(expected, runner.coarsest):  # Which would hide wrong degrees at the rim.
        contexts.insert(0, Context.NONE)
    for context in contexts:
        if _reproduces(runner, neighbourhoods, focus, context, expected):
            return reach, context
    # Normalising over the whole graph lets every edge matter; a parameter per node does not.
    if matters(ladder.cut(-1, ladder.depth - 1)):
        reach = Reach(None, dead_relations=dead)
    return reach, Context.WHOLE


def _reproduces(
    runner: Runner, neighbourhoods: Neighbourhoods, focus: Tensor, context: Context, whole: Tensor
) -> bool:
    """Compare two targets' crops with the whole graph, as they are and with edges deleted."""
    graph, types = neighbourhoods.graph, neighbourhoods.focus_types
    try:
        for lane in (0, 1):
            target = focus[:, lane : lane + 1]
            crop = neighbourhoods.crop(target, context)
            expected = whole[lane : lane + 1]
            if lane == 1:
                deleted = deletable(crop, 0.2, 0)
                kept = torch.ones(graph.num_edges, dtype=torch.bool, device=graph.device)
                kept[crop.edge_source[deleted]] = False
                crop = crop.without(deleted)
                expected = runner.outputs(on_whole_graph(graph.keep_edges(kept), target, types))
            if not runner.agree(runner.outputs(crop), expected, whole):
                return False
    except Exception:
        return False
    return True


@torch.no_grad()
def reach_holds(runner: Runner, examples: Examples, reach: Reach) -> bool:
    """Whether the outputs stay as they are when what lies out of reach is changed.

    A threshold or a saturated output can hide from the ladder what matters on real graphs.
    """
    graph, fields = examples.graph, dict(examples.graph.fields)
    for field, values in fields.items():
        if examples.whole is not None and _is_sent(field, values) and len(values) > 0:
            others = examples.whole.fields[field]
            source = examples.node_source if field.side == "node" else examples.edge_source
            rows = (graph.of_type(field.side, field.type, source) < 0).nonzero()[:, 0]
            drawn = (chance(len(rows), 0, graph.device).double() * len(others)).long()
            fields[field] = values.index_copy(0, rows, others[drawn])
    changed = replace(examples, graph=replace(graph, fields=fields))
    if (live := reach.live_edges(graph)) is not None:
        changed = changed.without(~live)
    try:
        return runner.agree(runner.outputs(changed), runner.unchanged(examples))
    except Exception:  # If the fault is the model's own, the next pass raises it.
        return True
