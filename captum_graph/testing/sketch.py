"""A small graph that prints as the code which makes it, on no backend in particular."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captum_graph.backend import Backend, backend_called
from captum_graph.graph import EdgeType, union

FEATURES = 4
NODE_TYPES = ("a", "b")
EDGE_TYPES: tuple[EdgeType, ...] = (("a", "aa", "a"), ("a", "ab", "b"), ("b", "ba", "a"))


@dataclass(frozen=True)
class Sketch:
    """Nodes with 4 random features in float64, and edges between them.

    Args:
        seed: Of the features.
        typed: Even nodes have the type "a" and odd ones "b". An edge between two odd nodes has no
            relation, and is left out.

    Example:
        >>> Sketch(3, [(0, 1), (1, 2)]).on("pyg").edge_index.tolist()
        [[0, 1], [1, 2]]
    """

    nodes: int
    edges: Sequence[tuple[int, int]]
    seed: int = 0
    typed: bool = False

    @classmethod
    def random(cls, seed: int, typed: bool = False) -> Sketch:
        """A connected, undirected graph of 6 to 10 nodes."""
        generator, nodes = torch.Generator().manual_seed(seed), 6 + seed % 5
        earlier = (
            (torch.rand(2, nodes, generator=generator, dtype=torch.float32) * torch.arange(nodes))
            .long()
            .tolist()
        )
        pairs = {(earlier[0][n], n) for n in range(1, nodes)}
        pairs |= {(earlier[1][n], n) for n in range(3, nodes, 2)}
        return cls(
            nodes, [edge for a, b in sorted(pairs) for edge in ((a, b), (b, a))], seed, typed
        )

    @property
    def x(self) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randn(self.nodes, FEATURES, generator=generator, dtype=torch.float64)

    @property
    def edge_index(self) -> Tensor:
        return torch.tensor(self.edges, dtype=torch.long).view(-1, 2).T.contiguous()

    def on(self, backend: str | Backend = "pyg") -> Any:
        """The graph in a library's own class."""
        backend, index = backend_called(backend), self.edge_index
        if not self.typed:
            return backend.from_tensors(index, self.x)
        parity = {
            key: index.new_tensor([[NODE_TYPES.index(t)] for t in key[::2]]) for key in EDGE_TYPES
        }
        edges = {key: index[:, (index % 2 == own).all(0)] // 2 for key, own in parity.items()}
        return backend.from_typed_tensors(
            edges, {t: self.x[n::2] for n, t in enumerate(NODE_TYPES)}
        )


def batch_of(graphs: Sequence[Any], backend: Backend) -> Any:
    schema = backend.describe(graphs)
    return backend.build(union([backend.read(graph, schema) for graph in graphs]), None, None)
