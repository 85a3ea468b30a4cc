"""Graphs with planted motifs, whose edges are the right explanation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_graph._engine.tasks import check_positive, check_share
from captum_graph.backend import Backend, backend_called

Pair = tuple[int, int]

_HOUSE = [(0, 1), (1, 2), (2, 3), (3, 0), (4, 0), (4, 1)]
_HOUSE_ROLES = [1, 1, 2, 2, 3]
"""Middle, bottom and top."""

_FEATURES = 10


class NodeTask(NamedTuple):
    graph: Any
    labels: Tensor
    """Per node. Class 0 is outside the motifs."""
    truth: Tensor
    """Per edge: whether it lies in a motif."""


class GraphTask(NamedTuple):
    graphs: list[Any]
    labels: Tensor
    truth: list[Tensor]


def ba_shapes(
    backend: str | Backend = "pyg",
    *,
    base_nodes: int = 300,
    motifs: int = 80,
    noise: float = 0.01,
    seed: int = 0,
) -> NodeTask:
    """Houses hung on a Barabási-Albert graph. A node's class is its place in a house, if any.

    All features are 1 (Ying et al., 2019).

    Args:
        noise: Random edges to add, as a share of the others.

    Example:
        >>> graph, labels, truth = ba_shapes()
        >>> labels.bincount().tolist()
        [300, 160, 160, 80]
    """
    check_positive("base_nodes", base_nodes)
    rng = np.random.default_rng(seed)
    base = _barabasi_albert(base_nodes, 5, rng)
    return _plant(backend, base, base_nodes, _HOUSE, _HOUSE_ROLES, motifs, noise, rng)


def tree_cycles(
    backend: str | Backend = "pyg",
    *,
    depth: int = 8,
    motifs: int = 60,
    noise: float = 0.01,
    seed: int = 0,
) -> NodeTask:
    """Cycles of six hung on a binary tree, whose nodes have class 0. See :func:`ba_shapes`."""
    check_positive("depth", depth)
    nodes = 2 ** (depth + 1) - 1
    tree = [((child - 1) // 2, child) for child in range(1, nodes)]
    return _plant(
        backend, tree, nodes, _cycle(6), [1] * 6, motifs, noise, np.random.default_rng(seed)
    )


def ba_2motifs(backend: str | Backend = "pyg", *, graphs: int = 1000, seed: int = 0) -> GraphTask:
    """Trees of 20 nodes, in turn with a cycle of five (class 0) and a house (Luo et al., 2020)."""
    check_positive("graphs", graphs)
    rng, labels = np.random.default_rng(seed), torch.arange(graphs) % 2
    made = [
        _plant(backend, _barabasi_albert(20, 1, rng), 20, motif, [1] * 5, 1, 0, rng)
        for motif in ((_cycle(5), _HOUSE)[label] for label in labels)
    ]
    return GraphTask([each.graph for each in made], labels, [each.truth for each in made])


def _cycle(size: int) -> list[Pair]:
    return [(node, (node + 1) % size) for node in range(size)]


def _barabasi_albert(nodes: int, links: int, rng: np.random.Generator) -> list[Pair]:
    """Each new node joins ``links`` earlier ones, chosen in proportion to their degree."""
    pairs = [(0, node) for node in range(1, min(links + 1, nodes))]
    for node in range(links + 1, nodes):
        chosen: set[int] = set()
        while len(chosen) < links:
            chosen.add(pairs[rng.integers(len(pairs))][rng.integers(2)])
        pairs += [(other, node) for other in sorted(chosen)]
    return pairs


def _plant(
    backend: str | Backend,
    base: list[Pair],
    base_nodes: int,
    motif: list[Pair],
    roles: list[int],
    copies: int,
    noise: float,
    rng: np.random.Generator,
) -> NodeTask:
    check_positive("motifs", copies)
    check_share("noise", noise)
    labels = torch.tensor([0] * base_nodes + roles * copies)
    in_motif = dict.fromkeys(base, False)
    anchors = rng.choice(base_nodes, copies, replace=copies > base_nodes).tolist()
    for anchor, first in zip(anchors, range(base_nodes, len(labels), len(roles))):
        in_motif |= {(first + min(pair), first + max(pair)): True for pair in motif}
        in_motif[anchor, first] = False
    for a, b in np.sort(rng.integers(len(labels), size=(int(noise * len(in_motif)), 2))).tolist():
        if a != b:
            in_motif.setdefault((a, b), False)
    index = torch.tensor(list(in_motif)).T
    x = torch.ones(len(labels), _FEATURES)
    graph = backend_called(backend).from_tensors(torch.cat([index, index.flip(0)], dim=1), x)
    return NodeTask(graph, labels, torch.tensor(list(in_motif.values())).repeat(2))
