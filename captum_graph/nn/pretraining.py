"""Three ways to train an encoder without labels."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._engine.guard import seeded
from captum_graph._engine.tasks import check_positive, check_share
from captum_graph._training import minimise
from captum_graph.errors import InputError
from captum_graph.graph import Graph
from captum_graph.nn._contexts import draw_contexts
from captum_graph.nn._feed import Feed

Encoder = TypeVar("Encoder", bound=nn.Module)

_CONTRASTED = 512
"""The most nodes compared in one step of GRACE, whose cost grows with their square."""


def pretrain_context_prediction(
    encoder: Encoder,
    graphs: Any,
    *,
    hops: int | None = None,
    epochs: int | None = None,
    batch_size: int = 64,
    lr: float = 5e-4,
    seed: int = 0,
    show_progress: bool | None = None,
) -> Encoder:
    """Teach a node's embedding to recognise the ring of graph around it (Hu et al., 2020).

    The ring runs from ``hops`` to ``hops + 2`` steps away, and a second encoder reads it. By
    default ``hops`` is 3, or the encoder's ``num_layers`` if that is less. The paper has 5, and
    two million molecules to learn that harder task from. The other arguments are as in
    :func:`pretrain_autoencoder`.

    Example:
        >>> from captum_graph_pyg import GCNEncoder
        >>> pretrained = pretrain_context_prediction(GCNEncoder(13, 32, 2), dataset, epochs=2)
    """
    hops = min(int(getattr(encoder, "num_layers", 3)), 3) if hops is None else hops
    check_positive("hops", hops)
    with _Pretraining.of(encoder, graphs, seed) as run:
        reader, pairs = copy.deepcopy(encoder), 0

        def loss(graph: Graph) -> Tensor:
            nonlocal pairs
            z, contexts = run.nodes(encoder, graph), draw_contexts(graph, hops)
            if contexts is None:
                return 0 * z.sum()
            pairs += len(contexts.centres)
            around = contexts.pool(run.nodes(reader, contexts.graph))
            logits = z[contexts.centres] @ around.T / z.shape[1] ** 0.5
            return _balanced(logits.diagonal(), logits[~_diagonal(logits)])

        run.train(loss, [reader], epochs, 600, batch_size, lr, show_progress)
        if pairs == 0:
            raise InputError(f"no batch has two nodes with others {hops} steps away: lower hops=")
    return encoder


def pretrain_grace(
    encoder: Encoder,
    graphs: Any,
    *,
    edge_rate: float = 0.4,
    feature_rate: float = 0.3,
    temperature: float = 0.7,
    epochs: int | None = None,
    batch_size: int = 64,
    lr: float = 1e-3,
    seed: int = 0,
    show_progress: bool | None = None,
) -> Encoder:
    """Teach a node's embeddings in two damaged views to find each other (Zhu et al., 2020).

    Each view loses ``edge_rate`` of the edges, and ``feature_rate`` of the columns of real-valued
    node features. The other arguments are as in :func:`pretrain_autoencoder`.

    Example:
        >>> from captum_graph_pyg import GCNEncoder
        >>> pretrained = pretrain_grace(GCNEncoder(13, 32, 2), graph, epochs=5)
    """
    check_share("edge_rate", edge_rate)
    check_share("feature_rate", feature_rate)
    check_positive("temperature", temperature, float)

    def view(graph: Graph) -> Graph:
        fields = {
            field: values * (torch.rand_like(values[:1]) >= feature_rate)
            for field, values in graph.fields.items()
            if field.side == "node" and values.is_floating_point() and values.dim() > 1
        }
        kept = torch.rand(graph.num_edges, device=graph.device) >= edge_rate
        return replace(graph, fields=graph.fields | fields).keep_edges(kept)

    with _Pretraining.of(encoder, graphs, seed) as run:
        sample = run.sample()
        width = sample.shape[1]
        project = nn.Sequential(nn.Linear(width, width), nn.ELU(), nn.Linear(width, width))

        def loss(graph: Graph) -> Tensor:
            chosen = torch.randperm(graph.num_nodes, device=graph.device)[:_CONTRASTED]
            both = torch.cat([run.nodes(encoder, view(graph))[chosen] for _ in range(2)])
            return grace_loss(project(both), temperature)

        run.train(loss, [project.to(sample)], epochs, 400, batch_size, lr, show_progress)
    return encoder


def grace_loss(both: Tensor, temperature: float) -> Tensor:
    """``both`` holds one view's rows, then the other's. All but a row's twin are negatives."""
    unit = F.normalize(both, dim=1)
    similar = (unit / temperature) @ unit.T
    twin = torch.arange(len(both), device=both.device).roll(len(both) // 2)
    return F.cross_entropy(similar.fill_diagonal_(-torch.inf), twin)


def pretrain_autoencoder(
    encoder: Encoder,
    graphs: Any,
    *,
    epochs: int | None = None,
    batch_size: int = 64,
    lr: float = 1e-3,
    seed: int = 0,
    show_progress: bool | None = None,
) -> Encoder:
    """Teach dot products of embeddings to tell edges from random pairs (Kipf and Welling, 2016).

    Like the other pretrainings, it trains ``encoder`` in place, and returns it in eval mode.

    Args:
        encoder: Returns a row per node, or a dict of them by node type. One that pools needs a
            method ``embed_nodes`` that does.
        graphs: A graph, or a list, dataset or loader of them. Batches move to the encoder's device.
        epochs: By default as many as make 100 steps here, 400 for GRACE and 600 for context
            prediction, and at least one.
        batch_size: In graphs. A batch also stops at about 4,096 nodes, but holds at least one.

    Example:
        >>> from captum_graph_pyg import GCNEncoder
        >>> pretrained = pretrain_autoencoder(GCNEncoder(13, 32, 2), graph, epochs=5)
    """
    with _Pretraining.of(encoder, graphs, seed) as run:

        def loss(graph: Graph) -> Tensor:
            z, (source, target) = run.nodes(encoder, graph), graph.ends
            # A random pair keeps the edge's source, and the type of its destination.
            kind = graph.node_type[target]
            first, size = (
                kind.new_tensor(v)[kind] for v in (graph.offsets("node"), graph.node_counts)
            )
            other = first + torch.randint_like(target, 2**62) % size
            sources = z.index_select(0, source)
            return _balanced(
                *((sources * z.index_select(0, end)).sum(1) for end in (target, other))
            )

        run.train(loss, [], epochs, 100, batch_size, lr, show_progress)
    return encoder


def _balanced(positive: Tensor, negative: Tensor) -> Tensor:
    """The cross-entropy of logits, with equal weight on the two kinds."""
    first, second = (F.softplus(each).sum() / max(len(each), 1) for each in (-positive, negative))
    return first + second


def _diagonal(matrix: Tensor) -> Tensor:
    return torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)


class _Pretraining:
    def __init__(self, encoder: nn.Module, graphs: Any) -> None:
        self.encoder = encoder
        self.feed = Feed(graphs, next(encoder.parameters()).device, ordered=False)
        self.nodes = self.feed.nodes

    @classmethod
    @contextmanager
    def of(cls, encoder: nn.Module, graphs: Any, seed: int) -> Iterator[_Pretraining]:
        """Seeded apart from the global generator. After an error the encoder is as it was."""
        if not isinstance(encoder, nn.Module) or not any(
            p.requires_grad for p in encoder.parameters()
        ):
            raise InputError("the encoder must be a module with parameters that are not frozen")
        state = copy.deepcopy(encoder.state_dict())
        modes = [(module, module.training) for module in encoder.modules()]
        with seeded(seed):
            try:
                yield cls(encoder, graphs)
            except Exception:
                encoder.load_state_dict(state)
                for module, training in modes:
                    module.training = training
                raise
        encoder.eval()

    @torch.no_grad()
    def sample(self) -> Tensor:
        """Some nodes' embeddings."""
        return self.nodes(self.encoder.eval(), self.feed.batch(self.feed.epoch(1)[0]))

    def train(
        self,
        loss: Callable[[Graph], Tensor],
        helpers: list[nn.Module],
        epochs: int | None,
        default_steps: int,
        batch_size: int,
        lr: float,
        show_progress: bool | None,
    ) -> None:
        check_positive("batch_size", batch_size)
        check_positive("lr", lr, float)
        per_epoch = len(self.feed.epoch(batch_size))
        epochs = max(1, round(default_steps / per_epoch)) if epochs is None else epochs
        check_positive("epochs", epochs)
        batches = chain.from_iterable(self.feed.epoch(batch_size) for _ in count())
        trained = nn.ModuleList([self.encoder, *helpers]).train()
        minimise(
            trained,
            lambda _: loss(self.feed.batch(next(batches))),
            epochs * per_epoch,
            lr,
            show_progress,
        )
