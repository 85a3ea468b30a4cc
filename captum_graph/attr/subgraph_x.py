"""SubgraphX: Yuan et al., On Explainability of GNNs via Subgraph Explorations, 2021."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.noise import Noise
from captum_graph._engine.runner import Masking
from captum_graph._engine.tasks import Goal, TaskName, check_positive
from captum_graph._ragged import rank_within
from captum_graph.attr._base import PlainAttribution
from captum_graph.attr._tree_search import Search, TreeSearch


class SubgraphX(PlainAttribution):
    """Searches, by pruning nodes, for the small connected subgraph of the highest Shapley value.

    The subgraph's edges score 1. The others score less, the earlier the search pruned them. An
    absent node loses its edges. The other arguments are those of :class:`GraphAttribution`.

    Args:
        max_nodes: The size of subgraph to look for.
        rollouts: Descents of the search tree.
        children: The prunings tried from each subgraph.
        n_samples: The coalitions of other nodes behind each Shapley value.
        exploration: How much the search favours subgraphs that it has seldom visited.

    Example:
        >>> in_subgraph = SubgraphX(model, task="multiclass").attribute(graph) == 1
    """

    additive = False
    attributable = ("edges",)

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        task: TaskName | None = None,
        max_nodes: int = 4,
        rollouts: int = 4,
        children: int = 8,
        n_samples: int = 3,
        exploration: float = 10.0,
        seed: int = 0,
        probabilities: bool = False,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        super().__init__(
            model, task=task, probabilities=probabilities, masking=masking, undirected=undirected
        )
        counts = {"max_nodes": max_nodes, "rollouts": rollouts, "children": children}
        for name, value in (counts | {"n_samples": n_samples}).items():
            check_positive(name, value)
        self.search = TreeSearch(**counts, exploration=exploration)
        self.n_samples, self.seed = n_samples, seed

    def _explain(self, chunk: Chunk) -> Tensor:
        scores = chunk.inputs.new_zeros(len(chunk.goals()), len(chunk.inputs))
        for part, variables, goals in chunk.by_size():
            game = _Game(part, self.n_samples, self.seed)
            scores[:, variables] = torch.stack([self._search(game, goal) for goal in goals])
        return scores

    def _search(self, game: _Game, goal: Goal) -> Tensor:
        """Run every example's search in step, so that they share the passes."""
        searches: dict[int, Search] = {
            example: self.search.run(*graph) for example, graph in enumerate(game.graphs())
        }
        answers: dict[int, Any] = dict.fromkeys(searches)
        paths: list[list[int]] = [[] for _ in searches]
        while searches:
            asked: list[list[int]] = [[] for _ in paths]
            for example, search in list(searches.items()):
                try:
                    asked[example] = search.send(answers[example])
                except StopIteration as finished:
                    paths[example] = finished.value
                    del searches[example]
            if searches:
                values = game.shapley(goal, game.members(asked, self.search.children))
                answers = dict(enumerate(values.T.tolist()))
        lengths = game.chunk.inputs.new_tensor([len(path) for path in paths])
        survived = game.edges_within(game.members(paths, max(map(len, paths)))).sum(0)
        return (survived + 1) / (lengths + 1)[game.chunk.owner]


class _Game:
    """Sets of nodes in every example at once. The search holds a set as the bits of an int."""

    def __init__(self, chunk: Chunk, n_samples: int, seed: int) -> None:
        examples = chunk.examples
        self.chunk = chunk
        ends = examples.graph.ends[:, examples.unit_edge]
        focus = ends.new_zeros(0) if examples.focus is None else examples.focus.flatten()
        nodes, positions = torch.cat([ends.flatten(), focus]).unique(return_inverse=True)
        self.ends, self.focus = positions[: ends.numel()].view(2, -1), positions[ends.numel() :]
        self.owner = examples.node_owner[nodes]
        self.place = rank_within(self.owner, chunk.size)
        # Owen's sampling: each coalition takes nodes at its own rate. All subgraphs share them.
        rates = (torch.arange(n_samples, device=nodes.device) + 0.5) / n_samples
        self.coalitions = (
            Noise(seed, self.place, rates.dtype).uniform(range(n_samples)) < rates[:, None]
        )

    def graphs(self) -> list[tuple[list[int], int]]:
        """Per example: each node's neighbours, and the target nodes."""
        neighbours = [[0] * count for count in self.owner.bincount().tolist()]
        targets = [0] * len(neighbours)
        for example, a, b in zip(
            self.owner[self.ends[0]].tolist(), *self.place[self.ends].tolist()
        ):
            neighbours[example][a] |= 1 << b
            neighbours[example][b] |= 1 << a
        for example, node in zip(self.owner[self.focus].tolist(), self.place[self.focus].tolist()):
            targets[example] |= 1 << node
        return list(zip(neighbours, targets))

    def members(self, sets: list[list[int]], rows: int) -> Tensor:
        """``[rows, nodes]``: row r holds every example's set number r."""
        width = int(self.place.max()) // 8 + 1
        raw = b"".join(
            s.to_bytes(width, "little") for own in sets for s in (own + [0] * rows)[:rows]
        )
        bits = np.unpackbits(np.frombuffer(raw, np.uint8), bitorder="little").view(bool)
        table = torch.from_numpy(bits).view(len(sets), rows, -1).to(self.owner.device)
        return table[self.owner, :, self.place].T

    def edges_within(self, members: Tensor) -> Tensor:
        return members[:, self.ends[0]] & members[:, self.ends[1]]

    def shapley(self, goal: Goal, subgraphs: Tensor) -> Tensor:
        """``[subgraphs, examples]``: what each adds to the coalitions, on average."""
        chunk, others = self.chunk, self.coalitions[:, None]
        members = torch.stack([others | subgraphs, others & ~subgraphs]).flatten(0, 2)
        members[:, self.focus] = True
        kept = self.edges_within(members)
        batches = chunk.switches(0 * chunk.inputs, len(kept), kept.__getitem__, rounds=100)
        values = torch.cat([chunk.values([goal], outputs)[0] for outputs in batches])
        joined, left = values.view(2, len(others), len(subgraphs), -1).mean(1)
        return joined - left
