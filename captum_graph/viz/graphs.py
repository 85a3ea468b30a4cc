"""Graphs and neighbourhoods with their edges and nodes coloured by score."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_graph._engine.focus import read_focus
from captum_graph._engine.inputs import read_one
from captum_graph._engine.tasks import check_positive
from captum_graph.errors import InputError
from captum_graph.graph import Graph, Side
from captum_graph.viz._style import MARKERS, OUTLINE, ColourScale, add_key, axes_or_new

_MOST_EDGES = 1000
"""The layout's time grows with the square of the nodes, and more could not be read anyway."""

_LABELLED_UP_TO = 60


def draw_graph(
    graph: Any,
    scores: Any = None,
    *,
    node_scores: Any = None,
    labels: Any = None,
    max_edges: int = 300,
    title: str | None = None,
    ax: Any = None,
) -> Any:
    """Draw a PyG or DGL graph, with a colour bar, and return the Matplotlib axes.

    An edge and its reverse are one line, with their mean score. Other edges are arrows. The node
    types of a heterogeneous graph differ in shape.

    Args:
        scores: One per edge, as ``attribute`` returns them, and ``node_scores`` one per node.
        labels: A text per node, or a dict of them by node type. The default is its number.
        max_edges: Of a larger graph only this many are drawn, those with the largest scores.

    Example:
        >>> ax = draw_graph(graph, torch.rand(graph.num_edges))
    """
    return _draw(read_one(graph)[1], scores, node_scores, None, labels, max_edges, title, ax)


def draw_neighbourhood(
    graph: Any,
    scores: Any,
    index: Any = None,
    *,
    links: Any = None,
    node_scores: Any = None,
    labels: Any = None,
    max_edges: int = 40,
    title: str | None = None,
    ax: Any = None,
) -> Any:
    """Draw the edges that matter most to one node or link, which is ringed.

    ``scores`` are that target's: ``[E]``, or a row of a sparse result. ``index`` and ``links`` are
    as in ``attribute``, and the rest is as in :func:`draw_graph`.
    """
    read = read_one(graph)[1]
    if index is None and links is None:
        raise InputError("say whose neighbourhood this is, with index= or links=")
    focus = read_focus(read, index, links).nodes
    if focus.shape[1] != 1:
        raise InputError(f"one picture shows one node or link, not {focus.shape[1]}")
    return _draw(read, scores, node_scores, focus[:, 0].tolist(), labels, max_edges, title, ax)


def _flat(graph: Graph, side: Side, scores: Any) -> Tensor:
    types, counts = graph.schema.types(side), graph.counts(side)
    if scores is None:
        return torch.zeros(sum(counts), dtype=torch.float64)
    if isinstance(scores, Mapping):
        parts = [scores.get(key, torch.zeros(count)) for key, count in zip(types, counts)]
    else:
        parts = [scores]
    parts = [torch.from_numpy(part) if isinstance(part, np.ndarray) else part for part in parts]
    shapes = [
        tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts
    ]
    if shapes not in ([(count,) for count in counts], [(1, count) for count in counts]):
        raise InputError(
            f"the graph has {list(counts)} {side}s, but the scores have shapes {shapes}: "
            "pass those of one graph and one target"
        )
    flat = torch.cat([part.detach().to_dense().flatten().double().cpu() for part in parts])
    if not flat.isfinite().all():
        raise InputError("scores hold NaN or infinity")
    return flat


def _lines(graph: Graph, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per pair of nodes that edges join: its ends, its mean score, and whether it is one-way."""
    ends = graph.ends.cpu()
    low, high = ends.sort(0).values
    keys, line = (low * graph.num_nodes + high).unique(return_inverse=True)
    sizes, upwards = line.bincount(), line[ends[0] < ends[1]].bincount(minlength=len(keys))
    pairs = torch.stack([keys // graph.num_nodes, keys % graph.num_nodes])
    pairs = torch.where(upwards == 0, pairs.flip(0), pairs)
    return pairs, line.bincount(scores) / sizes, (upwards == 0) | (upwards == sizes)


def _draw(
    graph: Graph,
    scores: Any,
    node_scores: Any,
    focus: list[int] | None,
    labels: Any,
    max_edges: int,
    title: str | None,
    ax: Any,
) -> Any:
    check_positive("max_edges", max_edges)
    if max_edges > _MOST_EDGES:
        raise InputError(f"max_edges can be at most {_MOST_EDGES}, not {max_edges}")
    on_nodes, names = _flat(graph, "node", node_scores), _names(graph, labels)
    pairs, values, one_way = _lines(graph, _flat(graph, "edge", scores))
    size = values.abs() if scores is not None else on_nodes.abs()[pairs].amin(0)
    candidates = int((size > 0).sum()) if focus else len(values)
    shown = size.argsort(descending=True, stable=True)[: min(max_edges, candidates)].flip(0)
    pairs, values, one_way = pairs[:, shown], values[shown], one_way[shown]
    nodes = sorted({*pairs.flatten().tolist(), *(focus or ())})
    if not focus and len(shown) == candidates and graph.num_nodes <= _MOST_EDGES:
        nodes = list(range(graph.num_nodes))
    scale = ColourScale([0.0, *values.tolist(), *on_nodes[nodes].tolist()])
    places, ax = _layout(nodes, pairs.T.tolist()), axes_or_new(ax, title)
    area = min(260, 12_000 / max(len(nodes), 1))
    _draw_edges(ax, places, pairs.T.tolist(), values, one_way.tolist(), scale, area)
    keys = {}
    for (t, kind), marker in zip(enumerate(graph.schema.node_types), cycle(MARKERS)):
        first, stop = graph.offsets("node")[t : t + 2]
        if own := [node for node in nodes if first <= node < stop]:
            x, y = np.array([places[node] for node in own]).T
            colours = scale(on_nodes[own].numpy())
            keys[kind] = ax.scatter(
                x, y, area, colours, marker=marker, edgecolors=OUTLINE, zorder=3
            )
            for node in own if len(nodes) <= _LABELLED_UP_TO else ():
                text = names[t][node - first] if names[t] is not None else node - first
                style = {"ha": "center", "va": "center", "size": 7, "parse_math": False}
                ax.text(*places[node], str(text), zorder=4, **style)
    for node in focus or ():
        ax.scatter(*places[node], 2.6 * area, facecolors="none", edgecolors="black", lw=2, zorder=3)
    if graph.schema.heterogeneous:
        add_key(ax, list(keys.values()), list(keys), markerscale=0.6)
    if len(shown) < candidates:
        note = f"the strongest {len(shown):,} of {candidates:,} connections"
        ax.text(0.5, 0, note, transform=ax.transAxes, ha="center", va="top", size=8)
    ax.margins(0.08)
    ax.set_axis_off()
    if scores is not None or node_scores is not None:
        scale.add_legend(ax)
    return ax


def _names(graph: Graph, labels: Any) -> list[Any]:
    types = graph.schema.node_types
    parts: list[Any] = (
        [labels.get(t) for t in types] if isinstance(labels, Mapping) else [labels] * len(types)
    )
    for part, count in zip(parts, graph.node_counts):
        if part is not None and len(part) != count:
            raise InputError(f"there are {len(part)} labels for {count} nodes")
    return [part.tolist() if hasattr(part, "tolist") else part for part in parts]


def _layout(nodes: list[int], pairs: list[list[int]]) -> dict[int, Any]:
    """Distances follow the paths. Pieces that no path joins lie a little further apart."""
    import networkx

    network = networkx.Graph(map(tuple, pairs))
    network.add_nodes_from(nodes)
    paths = dict(networkx.shortest_path_length(network))
    far = 1 + max((max(own.values()) for own in paths.values()), default=0) / 2
    distances = {a: {b: paths[a].get(b, far + 1) for b in nodes} for a in nodes}
    return networkx.kamada_kawai_layout(network, distances, networkx.spring_layout(network, seed=0))


def _draw_edges(
    ax: Any,
    places: dict[int, Any],
    pairs: Sequence[Sequence[int]],
    values: Tensor,
    one_way: Sequence[bool],
    scale: ColourScale,
    area: float,
) -> None:
    from matplotlib.patches import FancyArrowPatch
    from matplotlib.patheffects import withStroke

    largest, radius = max(values.abs().tolist(), default=0) or 1, area**0.5 / 2
    for (source, target), value, directed in zip(pairs, values.tolist(), one_way):
        width = 1 + 3.5 * abs(value) / largest
        # The outline keeps an edge of score 0 visible.
        outline = [withStroke(linewidth=width + 0.8, foreground=OUTLINE)]
        style = {"linewidth": width, "path_effects": outline, "zorder": 2}
        if source == target:
            ax.scatter(
                *places[source], 1.9 * area, facecolors="none", edgecolors=[scale(value)], **style
            )
            continue
        arrow = {
            "arrowstyle": "-|>" if directed else "-",
            "connectionstyle": "arc3,rad=0.12",  # A straight line may run under another node.
            "mutation_scale": 10,
            "shrinkB": radius + 1,
        }
        ax.add_patch(
            FancyArrowPatch(places[source], places[target], color=scale(value), **arrow, **style)
        )
