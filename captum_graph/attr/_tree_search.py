"""SubgraphX's Monte Carlo tree search. A set of nodes is an int, with a bit per node."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

Search = Generator[list[int], list[float], list[int]]
"""Asks for the values of subgraphs, and returns the prunings that lead to the best one."""

_ONE_AT_A_TIME = 24
"""From a larger subgraph, a pruning takes a share of the nodes, or the tree would be too deep."""

_DECIMALS = 9
"""Symmetric subgraphs tie, and rounding must not pick between them."""


@dataclass(eq=False)
class _State:
    nodes: int
    value: float = 0.0
    reward: float = 0.0
    visits: int = 0
    children: list[_State] = field(default_factory=list)


@dataclass(frozen=True)
class TreeSearch:
    max_nodes: int
    rollouts: int
    children: int
    exploration: float

    def run(self, neighbours: list[int], targets: int) -> Search:
        root = _State((1 << len(neighbours)) - 1)
        states, leaves = {root.nodes: root}, []
        for _ in range(self.rollouts):
            path = [root]
            while (state := path[-1]).nodes.bit_count() > max(self.max_nodes, targets.bit_count()):
                if not state.children:
                    pruned = list(dict.fromkeys(self._prunings(state.nodes, neighbours, targets)))
                    new = [nodes for nodes in pruned if nodes not in states]
                    for nodes, value in zip(new, (yield new) if new else ()):
                        states[nodes] = _State(nodes, round(value, _DECIMALS))
                    state.children = [states[nodes] for nodes in pruned]
                path.append(self._choose(state.children))
            leaves.append(path)
            for state in path:
                state.visits += 1
                state.reward += path[-1].value
        return [state.nodes for state in max(leaves, key=lambda path: path[-1].value)]

    def _choose(self, children: list[_State]) -> _State:
        lowest = min(child.value for child in children)
        pull = self.exploration * math.sqrt(1 + sum(child.visits for child in children))

        def promise(child: _State) -> float:
            mean = child.reward / child.visits if child.visits else child.value
            return mean + pull * (child.value - lowest) / (1 + child.visits)

        return max(children, key=promise)

    def _prunings(self, nodes: int, neighbours: list[int], targets: int) -> Iterator[int]:
        """Drop the least connected nodes, and whatever that cuts off from the rest."""
        free = sorted(_bits(nodes & ~targets), key=lambda n: (neighbours[n] & nodes).bit_count())
        size = 1 if len(free) <= _ONE_AT_A_TIME else len(free) // max(self.children, 2)
        for first in range(0, min(len(free), size * self.children), size):
            rest = nodes & ~sum(1 << node for node in free[first : first + size])
            yield _reached(targets, rest, neighbours) if targets else _largest(rest, neighbours)


def _bits(nodes: int) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def _reached(start: int, within: int, neighbours: list[int]) -> int:
    reached = frontier = start
    while frontier:
        found = 0
        for node in _bits(frontier):
            found |= neighbours[node]
        frontier = found & within & ~reached
        reached |= frontier
    return reached


def _largest(nodes: int, neighbours: list[int]) -> int:
    best = 0
    while nodes.bit_count() > best.bit_count():
        component = _reached(nodes & -nodes, nodes, neighbours)
        best, nodes = max(best, component, key=int.bit_count), nodes & ~component
    return best
