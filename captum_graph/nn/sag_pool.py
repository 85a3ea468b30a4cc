"""SAGPool: Lee, Lee and Kang, Self-Attention Graph Pooling, 2019."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor, nn

from captum_graph._engine.tasks import check_choice, check_positive
from captum_graph.masking.primitives import quiet_sparse
from captum_graph.nn.structure import GraphModule, Structure
from captum_graph.nn.top_k import TopK

Variant = Literal["plain", "augmented", "serial", "parallel"]
Architecture = Literal["hierarchical", "global"]
Scorer = Callable[[int, int], nn.Module]


class SAGPool(GraphModule):
    """Scores nodes by ``Z = tanh(GCN(X, A))``, keeps each graph's best, and scales them by ``Z``.

    Of nodes whose scores are equal up to rounding, the first is kept.

    Args:
        ratio: A float keeps ``ceil(ratio * N)`` of a graph's N nodes. An int keeps that many.
        scorer: Makes a layer of the same library from two widths, in place of the GCN.
        variant: ``"augmented"`` scores with two-hop neighbours joined too, ``"serial"`` with two
            layers in a row, and ``"parallel"`` by the mean score of ``heads`` layers.

    Example:
        >>> from captum_graph_pyg import SAGPool
        >>> x, edge_index, _, batch, nodes, scores = SAGPool(13)(graph.x, graph.edge_index)
    """

    def __init__(
        self,
        in_channels: int,
        ratio: float = 0.5,
        *,
        scorer: Scorer | None = None,
        variant: Variant = "plain",
        heads: int = 2,
    ) -> None:
        super().__init__()
        check_positive("in_channels", in_channels)
        check_choice("variant", variant, get_args(Variant))
        check_positive("heads", heads)
        self.variant, self.select = variant, TopK(ratio)
        widths = {"serial": [in_channels, 1], "parallel": [1] * heads}.get(variant, [1])
        make = scorer or self.structure.gcn
        self.scorers = nn.ModuleList(make(in_channels, width) for width in widths)
        for layer in self.scorers[variant == "serial" :] if scorer is None else ():
            # Scores that start near 0 would starve the layers behind them of signal.
            nn.init.ones_(layer.get_parameter("bias"))

    def pool(self, x: Tensor, graphs: Structure) -> tuple[Tensor, Tensor, Tensor]:
        """The kept nodes' new features, their numbers in the input, and their scores."""
        logits = self._logits(x, graphs)
        scores = logits.tanh().mean(1)
        keys = logits[:, 0] if logits.shape[1] == 1 else scores
        nodes = self.select(scores, keys, graphs.batch, graphs.num_graphs).nodes
        kept = scores.index_select(0, nodes)
        return x.index_select(0, nodes) * kept[:, None], nodes, kept

    def _logits(self, x: Tensor, graphs: Structure) -> Tensor:
        """``[nodes, heads]``."""
        if self.variant == "augmented":
            graphs = graphs.with_edges(_within_two_hops(graphs.edge_index, len(x)))
        if self.variant == "serial":
            hidden = graphs.convolve(self.scorers[0], x).flatten(1).tanh()
            return graphs.convolve(self.scorers[1], hidden).flatten(1)
        return torch.cat([graphs.convolve(layer, x).flatten(1) for layer in self.scorers], dim=1)


def _within_two_hops(edge_index: Tensor, size: int) -> Tensor:
    """Where ``A + A @ A`` is not 0, off the diagonal."""
    ones = torch.ones(edge_index.shape[1], device=edge_index.device)
    with quiet_sparse():
        matrix = torch.sparse_coo_tensor(edge_index, ones, (size, size)).coalesce()
        joined = (matrix + torch.sparse.mm(matrix, matrix)).coalesce().indices()
    return joined[:, joined[0] != joined[1]]


class SAGPoolNet(GraphModule):
    """The paper's graph classifier. It returns logits, which are ``head(encode(...))``.

    Args:
        architecture: ``"hierarchical"`` pools after each of three GCN layers, and sums their
            readouts. ``"global"`` joins the three layers' outputs, and pools once.
        ratio: As in :class:`SAGPool`, and so are ``scorer``, ``variant`` and ``heads``.
        dropout: In the head.

    Example:
        >>> from captum_graph_pyg import SAGPoolNet
        >>> net = SAGPoolNet(13, 32, 2)
        >>> net(graph.x, graph.edge_index).shape
        torch.Size([1, 2])
    """

    pooling: ClassVar[type[SAGPool]]

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        architecture: Architecture = "hierarchical",
        ratio: float = 0.5,
        *,
        scorer: Scorer | None = None,
        variant: Variant = "plain",
        heads: int = 2,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        check_choice("architecture", architecture, get_args(Architecture))
        check_positive("in_channels", in_channels)
        check_positive("hidden_channels", hidden_channels)
        check_positive("out_channels", out_channels)
        self.architecture, width, half = architecture, hidden_channels, -(-hidden_channels // 2)
        widths = [in_channels, width, width, width]
        self.convs = nn.ModuleList(self.structure.gcn(*pair) for pair in pairwise(widths))
        for conv in self.convs:  # Averaging and ReLU each halve the variance.
            nn.init.xavier_uniform_(conv.get_parameter("lin.weight"), gain=2)
        pooled = [width] * 3 if architecture == "hierarchical" else [3 * width]
        self.pools: Any = nn.ModuleList(
            self.pooling(each, ratio, scorer=scorer, variant=variant, heads=heads)
            for each in pooled
        )
        self.head = nn.Sequential(
            nn.Linear(2 * pooled[0], width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, half),
            nn.ReLU(),
            nn.Linear(half, out_channels),
        )

    def _encode(self, x: Tensor, graphs: Structure) -> Tensor:
        if self.architecture == "global":
            layers = [x := graphs.convolve(conv, x).relu() for conv in self.convs]
            x, nodes, _ = self.pools[0].pool(torch.cat(layers, dim=1), graphs)
            return _read_out(x, graphs.subgraph(nodes))
        readouts = []
        for conv, pool in zip(self.convs, self.pools):
            x, nodes, _ = pool.pool(graphs.convolve(conv, x).relu(), graphs)
            graphs = graphs.subgraph(nodes)
            readouts.append(_read_out(x, graphs))
        return torch.stack(readouts).sum(0)


def _read_out(x: Tensor, graphs: Structure) -> Tensor:
    return torch.cat([graphs.read_out(x, "max"), graphs.read_out(x, "mean")], dim=1)
