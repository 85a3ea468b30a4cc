"""KernelSHAP: Lundberg and Lee, A Unified Approach to Interpreting Model Predictions, 2017."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from captum.log import log_usage
from torch import Tensor

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.noise import Noise
from captum_graph._engine.request import Request
from captum_graph._engine.runner import Masking
from captum_graph._engine.tasks import Goal, TaskName, check_positive
from captum_graph.attr._base import PerturbationAttribution, WrtArgument


class ShapleyValues(PerturbationAttribution):
    """Each edge's Shapley value, in the game where absent edges are deleted.

    An example's scores add up to the target's change from the graph without those edges. They are
    exact when ``n_samples`` covers all its coalitions, and else a regression on pairs of
    complementary ones. The other arguments are those of :class:`GraphAttribution`.

    Example:
        >>> scores = ShapleyValues(model, task="multiclass").attribute(dataset, n_samples=200)
    """

    complete = True

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        task: TaskName | None = None,
        seed: int = 0,
        probabilities: bool = False,
        masking: Masking = "delete",
        undirected: bool | None = None,
    ) -> None:
        super().__init__(
            model, task=task, probabilities=probabilities, masking=masking, undirected=undirected
        )
        self.seed = seed

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        baselines: Any = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        n_samples: int = 1024,
        index: Any = None,
        links: Any = None,
        wrt: WrtArgument = None,
        internal_batch_size: int | None = None,
        show_progress: bool | None = None,
    ) -> Any:
        """Score ``inputs``, from at most ``n_samples`` coalitions per example."""
        check_positive("n_samples", n_samples)
        request = Request(
            inputs, index, links, additional_forward_args, internal_batch_size, show_progress
        )
        pairs = max(n_samples // 2, 1)
        estimate = partial(self._estimate, pairs=pairs)
        return self._attribute_by_size(baselines, estimate, request, target, wrt, pairs)

    def _estimate(self, chunk: Chunk, goals: list[Goal], baseline: Tensor, pairs: int) -> Tensor:
        owner, place = chunk.owner, chunk.variables.place
        players = owner.bincount(minlength=chunk.size)
        members, weights, ridge = _coalitions(players, pairs, self.seed)
        present = members[owner, :, place].T
        present = torch.cat([torch.zeros_like(present[:1]), present, ~present])
        batches = chunk.switches(baseline, len(present), present.__getitem__)
        values = torch.cat([chunk.values(goals, outputs) for outputs in batches], dim=1)
        values = values.permute(2, 1, 0).double()
        empty, (inside, outside) = values[:, :1], values[:, 1:].chunk(2, dim=1)
        full = chunk.values(goals, chunk.outputs).T[:, None]
        even = (full - empty) / players[:, None, None]
        # Regress on what departs from an even split. Centred rows keep the total exact.
        sizes = members.sum(2, keepdim=True).double()
        real = torch.arange(members.shape[2], device=place.device) < players[:, None, None]
        design = (members.double() - sizes / players[:, None, None]) * real
        response = (inside - outside + full - empty) / 2 - sizes * even
        root = weights.sqrt()[..., None]
        return (even + _ridge(design * root, response * root, ridge))[owner, place].T


def _coalitions(players: Tensor, pairs: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """``[examples, pairs, most players]`` coalitions, each pair's weight, and a penalty."""
    most, device = int(players.max()), players.device
    rows = torch.arange(min(pairs, 2 ** min(most - 1, 62)), device=device)
    places, n = torch.arange(most, device=device), players[:, None].double()
    exact = 2 ** (n - 1) <= pairs
    # Sampled: sizes at even quantiles of the Shapley kernel, members at random.
    kernel = torch.where((places > 0) & (places < n), 1 / (places * (n - places)), 0).cumsum(1)
    sizes = torch.searchsorted(kernel, kernel[:, -1:] * (rows + 0.5) / (2 * len(rows)))
    order = Noise(seed, places, n.dtype).uniform(range(len(rows))).argsort(dim=1, stable=True)
    among = order < players[:, None, None]
    chosen = among & (among.cumsum(2) <= sizes[..., None])
    sampled = torch.empty_like(chosen).scatter_(2, order.expand_as(chosen), chosen)
    # Listed: every subset of all players but the last, which the complements then hold.
    listed = (rows[:, None] >> places.clamp(max=62)) & 1 == 1
    k = listed.sum(1).double()
    log_subsets = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
    shapley = torch.where(
        (rows > 0) & (rows < 2 ** (n - 1)), 1 / (log_subsets.exp() * k * (n - k)), 0
    )
    listed = listed & (places < players[:, None, None])
    # With few pairs per player, plain least squares would fit the noise.
    ridge = torch.where(exact, 1e-11, (n / pairs).clamp(max=1) ** 2)
    return torch.where(exact[..., None], listed, sampled), torch.where(exact, shapley, 1), ridge


def _ridge(design: Tensor, response: Tensor, penalty: Tensor) -> Tensor:
    """Penalised least squares, through the smaller of the two Gram matrices."""
    tall = design.shape[1] >= design.shape[2]
    gram = design.mT @ design if tall else design @ design.mT
    gram.diagonal(dim1=1, dim2=2).add_(penalty)
    if not tall:
        return design.mT @ torch.linalg.solve(gram, response)
    real = design.any(1).double()[:, None]
    # The design cannot see a shift of all players, so that direction is pinned to 0.
    return torch.linalg.solve(gram + real.mT @ real, design.mT @ response)
